"""Keeps a SQLite database safe when this process loses SQLite's own locks.

SQLite uses POSIX locks, which are lost when any code in the process closes one of the database's
files. Another process could then delete the write-ahead log (WAL), or write at the same time.
So on Linux each of those locks is backed by one that cannot be lost. The offsets are part of
SQLite's file format: https://sqlite.org/walformat.html
"""

import os
import sys
from pathlib import Path

from .. import file_locks


class Guard:
    """The guard that does nothing: for a database in memory, and on other systems than Linux.

    A method that locks raises `BlockingIOError` if the lock is taken.
    """

    def begin_opening(self) -> None:
        """Keep other stores from opening or closing the database."""

    def protect_wal(self) -> None:
        """Keep every program from deleting the WAL or resetting its index."""

    def end_opening(self) -> None: ...

    def begin_closing(self) -> None:
        """Like `begin_opening`, and let the last connection merge and delete the WAL."""

    def begin_transaction(self, write: bool) -> None:
        """Keep out other stores' writes during a write, and WAL checkpoints during a read."""

    def end_transaction(self, write: bool) -> None: ...

    def close(self) -> None: ...


if sys.platform == "linux":
    # Bytes of the database file. SQLite locks the first range, and never the two bytes after it.
    _CONNECTED = 0x40000002, 510
    _OPENING, _WRITING = 0x40000200, 0x40000201
    # Bytes of the WAL's index, the -shm file.
    _FIRST_READ_LOCK, _INDEX_IN_USE = 123, 128

    class _LinuxGuard(Guard):
        def __init__(self, path: Path) -> None:
            self._path = path
            self._database, self._index = os.open(path, os.O_RDWR), -1

        def begin_opening(self) -> None:
            file_locks.lock_range(self._database, file_locks.EXCLUSIVE, _OPENING)

        def protect_wal(self) -> None:
            file_locks.lock_range(self._database, file_locks.SHARED, *_CONNECTED)
            self._index = os.open(f"{self._path}-shm", os.O_RDONLY)
            file_locks.lock_range(self._index, file_locks.SHARED, _INDEX_IN_USE)

        def end_opening(self) -> None:
            file_locks.lock_range(self._database, file_locks.UNLOCKED, _OPENING)

        def begin_closing(self) -> None:
            self.begin_opening()
            file_locks.lock_range(self._database, file_locks.UNLOCKED, *_CONNECTED)

        def begin_transaction(self, write: bool) -> None:
            if write:
                file_locks.lock_range(self._database, file_locks.EXCLUSIVE, _WRITING)
            else:
                file_locks.lock_range(self._index, file_locks.SHARED, _FIRST_READ_LOCK)

        def end_transaction(self, write: bool) -> None:
            if write:
                file_locks.lock_range(self._database, file_locks.UNLOCKED, _WRITING)
            else:
                file_locks.lock_range(self._index, file_locks.UNLOCKED, _FIRST_READ_LOCK)

        def close(self) -> None:
            if self._index >= 0:
                os.close(self._index)
            os.close(self._database)


def guard_for(path: Path | None) -> Guard:
    if sys.platform == "linux" and path:
        return _LinuxGuard(path)
    return Guard()
