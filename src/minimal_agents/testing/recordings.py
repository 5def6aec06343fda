"""A session's log as a file beside your tests."""

import os
from pathlib import Path

from ..contracts.errors import ConfigError, LogMismatch
from ..core import AgentBase, Session
from ..decoding import decode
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
        decoded = decode(Path(recording).read_bytes())  # PowerShell's `>` writes UTF-16
    except OSError as error:
        raise ConfigError(f"Cannot read the recording {name}: {error}.") from error
    if decoded is None:
        raise ConfigError(f"Cannot read the recording {name}: it is not text.")
    events = decode_log(name, [line for line in decoded.text.split("\n") if line.strip()], 0, 1)
    store.acquire(name)
    store.append(name, events)
    try:
        block_on(Session(agent, name, store).replay())
    except LogMismatch as mismatch:
        raise AssertionError(str(mismatch)) from None
