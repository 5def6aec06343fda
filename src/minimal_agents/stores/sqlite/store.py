"""The log in SQLite: in a file, or in memory."""

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

from ...contracts.errors import StoreError
from ...contracts.events import Event
from ...contracts.store import SessionInfo
from ...paths import resolved
from ..codec import FORMAT_VERSION, decode_log, encode, summary_of
from ..errors import check_format, held_elsewhere, taken_over
from .records import SQLiteRecords
from .writer_lock import Presence

_APPLICATION_ID = 0x4D414754  # "MAGT": tells our file from a database given by mistake
_BUSY_SECONDS = 10
_SCHEMA = (
    """CREATE TABLE sessions (id TEXT PRIMARY KEY, writer TEXT, seq INTEGER NOT NULL DEFAULT 0,
       status TEXT NOT NULL DEFAULT '', title TEXT, updated REAL NOT NULL DEFAULT 0)""",
    "CREATE TABLE events (session TEXT, seq INTEGER, event TEXT, PRIMARY KEY (session, seq))",
    "CREATE TABLE artifacts (session TEXT, name TEXT, text TEXT, PRIMARY KEY (session, name))",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_ADVANCE = """UPDATE sessions SET seq = ?, updated = ?, status = coalesce(?, status),
    title = coalesce(title, ?) WHERE id = ? AND writer = ? AND seq = ?"""
_REMEDIES = {
    "SQLITE_FULL": "Free some disk space, then resume the session.",
    "SQLITE_IOERR": "Check that the disk works and has space, then resume the session.",
    "SQLITE_BUSY": "Another program is holding it locked; close that program.",
    "SQLITE_CORRUPT": "The file is damaged; restore it from a backup, or choose another store.",
    "SQLITE_NOTADB": "The file is damaged or is not a store; choose another path.",
}


class SQLiteStore:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path in (None, ":memory:") else resolved(path or "")
        self.on_disk = self.path is not None
        self._presence = Presence(self.path) if self.path else None
        self._writer = self._presence.name if self._presence else "this process"
        self._held: set[str] = set()
        self._lock, self._syncing = threading.RLock(), threading.Lock()
        self._appends = self._synced = 0
        with self._explained():
            if self.path and not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)  # conversations are private
            self._check_writable()
            self._db = sqlite3.connect(
                self.path or ":memory:",
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            weakref.finalize(self, self._db.close)
            self._prepare()

    @property
    def records(self) -> SQLiteRecords:
        return SQLiteRecords(self._transaction)

    def _check_writable(self) -> None:
        """Opening a read-only store would leave read-only companion files behind."""
        for path in (f"{self.path}{end}" for end in ("", "-wal", "-shm") if self.path):
            if os.path.exists(path) and not os.access(path, os.W_OK):
                raise StoreError(f"Cannot write to {path}; make it writable, or use another store.")

    def _prepare(self) -> None:
        with self._transaction("BEGIN"):
            new = self._is_new()
        if new:
            with self._transaction():
                for statement in _SCHEMA if self._is_new() else ():
                    self._db.execute(statement)
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # this pragma ignores the busy timeout
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._db.execute("PRAGMA synchronous = NORMAL")

    def _is_new(self) -> bool:
        """Whether the file is empty. Anything but that or a store that we can read is refused."""
        owner, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner != _APPLICATION_ID:
            raise StoreError(
                f"{self.path} is some other database; choose a new path for the store."
            )
        check_format(version, self.path)
        return not tables

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> StoreError:
        code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        remedy = _REMEDIES.get(code, "Choose a store path in a folder that you can write to.")
        cause = getattr(error, "strerror", None) or error
        return StoreError(f"Cannot use the store {self.path or 'in memory'}: {cause}. {remedy}")

    @contextlib.contextmanager
    def _transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._db:
            self._db.execute(begin)
            yield self._db

    def _is_live(self, session: str, writer: str | None) -> bool:
        if writer == self._writer:
            return session in self._held
        return bool(writer and self._presence and self._presence.is_alive(writer))

    def acquire(self, session: str) -> None:
        with self._lock:
            with self._transaction() as db:
                row = db.execute("SELECT writer FROM sessions WHERE id = ?", (session,)).fetchone()
                if row and self._is_live(session, row[0]):
                    raise held_elsewhere(session)
                if self._presence:
                    self._presence.announce()
                db.execute(
                    "INSERT INTO sessions (id, writer) VALUES (?, ?)"
                    " ON CONFLICT (id) DO UPDATE SET writer = excluded.writer",
                    (session, self._writer),
                )
            self._held.add(session)

    def release(self, session: str) -> None:
        # On a full disk this write fails too, and must not hide the first error. The lease
        # still lapses: at once for this process, and for others when this process ends.
        with contextlib.suppress(StoreError), self._lock:
            self._held.discard(session)
            with self._transaction() as db:
                mine = (session, self._writer)
                db.execute("DELETE FROM sessions WHERE id = ? AND writer = ? AND seq = 0", mine)
                db.execute("UPDATE sessions SET writer = NULL WHERE id = ? AND writer = ?", mine)

    def append(self, session: str, events: Sequence[Event]) -> None:
        status, title = summary_of(events)
        rows = [(session, event.seq, encode(event)) for event in events]
        first, last = events[0], events[-1]
        head = (last.seq, last.time, status, title, session, self._writer, first.seq - 1)
        with self._lock:
            try:  # `_transaction` spelt out, since this runs four times a step
                with self._db as db:
                    db.execute("BEGIN IMMEDIATE")
                    if not db.execute(_ADVANCE, head).rowcount:
                        raise taken_over(session)
                    db.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
            except sqlite3.Error as error:
                raise self._explain(error) from error
            self._appends += 1

    def sync(self) -> None:
        # What `synchronous = FULL` would do, but outside the lock, so other runs go on meanwhile.
        needed = self._appends
        with self._syncing:
            if self._synced < needed:  # else another run's sync has covered this one
                covered = self._appends
                with self._explained(), open(f"{self.path}-wal", "rb+", buffering=0) as log:
                    getattr(os, "fdatasync", os.fsync)(log.fileno())
                self._synced = covered

    def read(self, session: str, after: int = 0) -> list[Event]:
        with self._transaction("BEGIN") as db:
            query = "SELECT event FROM events WHERE session = ? AND seq > ? ORDER BY seq"
            rows = [row for (row,) in db.execute(query, (session, after))]
            head = db.execute("SELECT seq FROM sessions WHERE id = ?", (session,)).fetchone()
        return decode_log(session, rows, after, head[0] if head else 0)

    def sessions(self) -> list[SessionInfo]:
        with self._transaction("BEGIN") as db:
            rows = db.execute(
                "SELECT id, writer, status, title, updated FROM sessions"
                " WHERE seq > 0 ORDER BY updated DESC"
            ).fetchall()
        found = []
        for session, writer, status, title, updated in rows:
            died = status == "running" and not self._is_live(session, writer)
            found.append(SessionInfo(session, "interrupted" if died else status, title, updated))
        return found

    def put_artifact(self, session: str, name: str, text: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?)", (session, name, text))

    def get_artifact(self, session: str, name: str) -> str | None:
        with self._transaction("BEGIN") as db:
            query = "SELECT text FROM artifacts WHERE session = ? AND name = ?"
            row = db.execute(query, (session, name)).fetchone()
        return row[0] if row else None

    def delete(self, session: str) -> None:
        self.acquire(session)
        try:
            with self._transaction() as db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("DELETE FROM events WHERE session = ?", (session,))
                db.execute("DELETE FROM artifacts WHERE session = ?", (session,))
                db.execute("DELETE FROM sessions WHERE id = ?", (session,))
            with self._lock, self._explained():
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # it holds copies of the rows
        finally:
            self.release(session)
