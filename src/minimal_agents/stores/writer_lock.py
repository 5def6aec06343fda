"""Tells whether a writer on this machine is still alive.

Each writer keeps an empty file locked. The system drops the lock however the process ends, so
after `kill -9` the next process takes over at once.
"""

import contextlib
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from .file_locks import lock_file

_STALE_SECONDS = 24 * 3600  # after this, the file of a dead writer is removed

_writers: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()
_no_fork = threading.RLock()  # a child must know of every lock that it inherits


class WriterLock:
    """A writer's id and its lock file. In a forked child it becomes a new writer."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder, self._prefix = folder, prefix
        self._unlock: Callable[[], None] | None = None
        self._reset()
        with _no_fork:
            _writers.add(self)

    def _reset(self) -> None:
        self.close(remove=False)
        self.id = secrets.randbits(62)

    def _path(self, writer: int | str) -> Path:
        return self._folder / Path(f"{self._prefix}{writer}").name

    def hold(self) -> None:
        """Create and lock the file. Call this before the id is written to the store."""
        with _no_fork:
            if not self._unlock:
                self._folder.mkdir(exist_ok=True)
                self._remove_stale_files()
                self._path(self.id).touch()
                self._unlock = lock_file(self._path(self.id), exclusive=True)

    def close(self, *, remove: bool = True) -> None:
        if unlock := self._unlock:
            self._unlock = None
            unlock()
            if remove:
                with contextlib.suppress(OSError):
                    self._path(self.id).unlink()

    def is_alive(self, writer: int | str) -> bool:
        """Whether this writer's file is locked, or may be for all that we can see."""
        try:
            if self._path(writer).exists():
                lock_file(self._path(writer), exclusive=False)()
        except (BlockingIOError, PermissionError):
            return True
        except FileNotFoundError:  # the writer has just ended
            pass
        return False

    def has_died(self, writer: int) -> bool:
        """Whether this writer ran on this machine as this user, and has ended."""
        try:
            if self._path(writer).lstat().st_uid != (0 if sys.platform == "win32" else os.getuid()):
                return False
            return not self.is_alive(writer) and self._path(writer).exists()
        except OSError:
            return False

    def _remove_stale_files(self) -> None:
        for path in self._folder.glob(f"{self._prefix}*"):
            with contextlib.suppress(OSError):
                stale = path.stat().st_mtime < time.time() - _STALE_SECONDS
                if stale and not self.is_alive(path.name.removeprefix(self._prefix)):
                    path.unlink()


def _after_fork_in_child() -> None:
    """Close the inherited files, so that the parent's locks end when the parent does."""
    for writer in _writers:
        writer._reset()
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire,
        after_in_parent=_no_fork.release,
        after_in_child=_after_fork_in_child,
    )
