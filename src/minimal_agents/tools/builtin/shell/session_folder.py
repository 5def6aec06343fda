"""A session's folder under MINIMAL_AGENTS_HOME: its sandbox's home and `/tmp`, and its jobs.

It is named after the idempotency key of the call that made it, because a session's id is unique
only within one store.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from ....contracts.tools import ToolContext
from ....paths import home

_NOTE = "commands:folder"
_KEPT_SECONDS = 30 * 86_400


def session_folder(context: ToolContext, fallback: Path | None = None) -> Path:
    """Return the session's folder, and make it if need be. A fork gets one of its own."""
    session, name = context.noted(_NOTE) or (None, "")
    if session != context.session:
        name = fallback.name if fallback else context.idempotency_key
        context.note(_NOTE, [context.session, name])
        _remove_unused()
    folder = _folder(name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.touch()
    return folder


def made_by(keys: Iterable[str]) -> list[Path]:
    """Return the folders that these calls made."""
    return [folder for key in keys if key and (folder := _folder(key)).exists()]


def _folder(name: str) -> Path:
    return home() / "commands" / quote(name, safe="")


def _remove_unused() -> None:
    for folder in (home() / "commands").glob("*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                remove(folder)


def remove(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):  # Go's module cache, for one, is read-only
        for inner in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
