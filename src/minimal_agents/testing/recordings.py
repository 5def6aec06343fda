"""A session's log as a file beside your tests."""

import codecs
import os
from pathlib import Path

from ..contracts.errors import ConfigError, LogMismatch
from ..core import AgentBase, Session
from ..stores.codec import decode_log, encode
from ..stores.sqlite.store import SQLiteStore
from ..threads import block_on


def save_recording(session: Session, path: str | os.PathLike[str]) -> None:
    """Write the log as JSON Lines, as `minimal-agents show ID --json` prints it."""
    Path(path).write_text("".join(f"{encode(e)}\n" for e in session.events()), "utf-8")


def assert_replays(agent: AgentBase, recording: str | os.PathLike[str]) -> None:
    """Fail at the first step where the agent differs. No model is called and no tool runs."""
    __tracebackhide__ = True
    name, store = str(recording), SQLiteStore()
    try:
        data = Path(recording).read_bytes()
        # PowerShell's `>` writes UTF-16.
        text = data.decode("utf-16" if data.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the recording {name}: {error}.") from error
    events = decode_log(name, [line for line in text.split("\n") if line.strip()], 0, 1)
    store.acquire(name)
    store.append(name, events)
    try:
        block_on(Session(agent, name, store).replay())
    except LogMismatch as mismatch:
        raise AssertionError(str(mismatch)) from None
