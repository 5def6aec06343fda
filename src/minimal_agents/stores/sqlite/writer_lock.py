"""Tells whether the writer that holds a lease is still alive.

Each writer keeps a small file locked. The system drops the lock however the process ends, so
after `kill -9` the next process takes over at once. SQLite does the locking, on every platform.
"""

import contextlib
import sqlite3
import uuid
import weakref
from pathlib import Path


class Presence:
    def __init__(self, database: Path) -> None:
        self._folder = database.with_name(database.name + "-writers")
        self.name = uuid.uuid4().hex
        self._announced = False

    def announce(self) -> None:
        if not self._announced:
            self._folder.mkdir(exist_ok=True)
            path = self._folder / self.name
            weakref.finalize(self, _leave, _lock(path), path)
            self._announced = True

    def is_alive(self, name: str) -> bool:
        path = self._folder / Path(name).name
        if not path.exists():
            return False
        try:
            _leave(_lock(path), path)
        except sqlite3.OperationalError:
            return True
        return False


def _lock(path: Path) -> sqlite3.Connection:
    lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error:
        lock.close()
        raise
    return lock


def _leave(lock: sqlite3.Connection, path: Path) -> None:
    lock.close()
    with contextlib.suppress(OSError):
        path.unlink()
