"""One SQLite connection that threads share: opening it, its transactions, its locks, and `fork`.

Nobody waits for another process while holding the connection. A transaction that cannot begin
lets go and tries again, so reads go on while a write waits.
"""

import contextlib
import os
import sqlite3
import sys
import threading
from pathlib import Path

from ...contracts.errors import StoreError
from .. import file_locks, nonblocking
from ..codec import FORMAT_VERSION
from ..nonblocking import Deadline
from .schema import format_of, migrate

_REMEDIES = {
    "SQLITE_FULL": "Free some disk space, then resume the session.",
    "SQLITE_IOERR": "Check that the disk works and has space, then resume the session.",
    "SQLITE_CORRUPT": "The file is damaged; restore it from a backup, or choose another store.",
    "SQLITE_NOTADB": "The file is damaged or is not a store; choose another path.",
}

_databases: set["Database"] = set()
_no_fork = threading.RLock()  # held from before a fork until after it
_paused: list["Database"] = []  # the databases that are locked for a fork


class Database:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.files = tuple(
            Path(f"{path}{end}") for end in ("", "-wal", "-shm", "-journal", "-writers") if path
        )
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None  # opened by the next transaction
        self._guard = Guard()
        self._forked_in_use = False
        with _no_fork:
            _databases.add(self)

    def begin(self, write: bool, seconds: float | None) -> sqlite3.Connection:
        """Lock the connection and begin a transaction, waiting for other writers if need be."""
        deadline: Deadline | None = None
        while True:
            if self._lock.acquire(True, deadline.remaining() if deadline else 0):
                try:
                    return self._begin(write)
                except BaseException as error:
                    self._lock.release()
                    if not isinstance(error, sqlite3.Error | OSError):
                        raise
                    if not isinstance(error, BlockingIOError) and _code(error) != "SQLITE_BUSY":
                        raise self.explain(error) from error
            deadline = deadline or Deadline(seconds)
            if not deadline.pause():
                raise self.timed_out(deadline)

    def _begin(self, write: bool) -> sqlite3.Connection:
        if self._forked_in_use:
            raise StoreError(
                f"This process was forked in the middle of a transaction on {self._name}, so it "
                "cannot use that store. Start a new process."
            )
        db = self._connection or self._connect()
        self._guard.begin_transaction(write)
        try:
            if write:
                db.execute("BEGIN IMMEDIATE")
            else:
                db.execute("BEGIN")
                db.execute("PRAGMA schema_version")  # only the first read can find it locked
        except BaseException:
            db.rollback()
            self._guard.end_transaction(write)
            raise
        return db

    def end(self, write: bool, error: BaseException | None) -> None:
        """Commit, or roll back after an error, and unlock the connection."""
        assert self._connection
        try:
            self._connection.__exit__(type(error) if error else None, error, None)
        except sqlite3.Error as failure:
            error = failure
        finally:
            self._guard.end_transaction(write)
            self._lock.release()
        if isinstance(error, sqlite3.Error | OSError):
            raise self.explain(error) from error

    def _connect(self) -> sqlite3.Connection:
        if self.path and not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600)  # conversations are private
        for file in self.files[:3]:  # a read-only store would leave read-only files behind
            # It is looked for twice, since a process that is closing may delete it meanwhile.
            if file.exists() and not os.access(file, os.W_OK) and file.exists():
                raise StoreError(f"Cannot write to {file}; make it writable, or use another store.")
        self._guard = guard = guard_for(self.path)
        try:
            guard.begin_opening()
            self._connection = db = sqlite3.connect(
                self.path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
            )
            format_of(db, self.path)  # before anything is changed
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA fullfsync = ON")  # only macOS tells this from a plain sync
            db.execute("PRAGMA secure_delete = ON").fetchall()
            version = format_of(db, self.path)  # a read creates the WAL's index
            guard.protect_wal()
            if version < FORMAT_VERSION:
                guard.begin_transaction(write=True)
                migrate(db, self.path)
                guard.end_transaction(write=True)
            guard.end_opening()
        except BaseException:
            self._disconnect()
            raise
        return db

    def _disconnect(self) -> None:
        with contextlib.suppress(BlockingIOError):  # the WAL then stays, which is safe
            self._guard.begin_closing()
        if self._connection:
            self._connection.close()
        self._guard.close()
        self._connection, self._guard = None, Guard()

    def close(self) -> None:
        if not self._forked_in_use and self._lock.acquire(timeout=nonblocking.DEADLINE_SECONDS):
            try:
                self._disconnect()
                _databases.discard(self)
            finally:
                self._lock.release()

    @property
    def _name(self) -> str:
        return f"the store {self.path or 'in memory'}"

    def explain(self, error: Exception) -> StoreError:
        remedy = _REMEDIES.get(
            _code(error), "Choose a store path in a folder that you can write to."
        )
        cause = getattr(error, "strerror", None) or error
        return StoreError(f"Cannot use {self._name}: {cause}. {remedy}")

    def timed_out(self, deadline: Deadline) -> StoreError:
        return StoreError(
            f"Cannot use {self._name}: it was locked for {deadline.seconds:g} seconds. "
            "Close the program that is holding it locked, then resume the session."
        )


class Transaction:
    """A transaction as a `with` block. It is a class because a generator would cost more."""

    def __init__(self, database: Database, write: bool, seconds: float | None) -> None:
        self._database, self._write, self._seconds = database, write, seconds

    def __enter__(self) -> sqlite3.Connection:
        return self._database.begin(self._write, self._seconds)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._database.end(self._write, error)


class Guard:
    """Keeps the database safe when this process loses SQLite's own locks.

    SQLite uses POSIX locks, which are lost when any code in the process closes one of the
    database's files. Another process could then delete the write-ahead log (WAL), or write at the
    same time. So on Linux each of those locks is backed by one that cannot be lost. The offsets are
    part of SQLite's file format: https://sqlite.org/walformat.html

    This base class does nothing. It serves a database in memory, and other systems than Linux.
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


def open_files() -> list[Path]:
    """The files and folders of every SQLite store that is open in this process."""
    return [file for database in _databases.copy() for file in database.files]


def _code(error: Exception) -> str:
    return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])


def _before_fork() -> None:
    """Let transactions end, and close each file: a connection to one must not cross a fork."""
    _no_fork.acquire()
    for database in _databases.copy():
        if database._lock.acquire(timeout=nonblocking.DEADLINE_SECONDS):
            if database._connection and database._connection.in_transaction:  # on this thread
                database._lock.release()
                continue
            _paused.append(database)
            if database.path:
                database._disconnect()


def _after_fork_in_parent() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _no_fork.release()


def _after_fork_in_child() -> None:
    for database in _databases.copy():
        database._lock = threading.RLock()
        if database not in _paused:
            database._forked_in_use = True
            database._guard.close()
            database._guard = Guard()
    _paused.clear()
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
