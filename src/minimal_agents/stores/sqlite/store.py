"""The log in SQLite: in a file, or in memory."""

import contextlib
import functools
import itertools
import json
import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ...contracts.errors import StoreError
from ...contracts.events import Event
from ...contracts.store import Entry, SessionInfo
from ...paths import resolved
from ..codec import decode_inbox, decode_log, encode, metadata_of, summary_of, tags_of
from ..errors import held_elsewhere, taken_over
from ..nonblocking import Deadline
from ..releases import RELEASE_SECONDS, ReleaseQueue
from ..writer_lock import WriterLock
from .database import Database, Transaction
from .records import SQLiteRecords

_ADVANCE = """UPDATE sessions SET seq = ?, updated = ?, status = coalesce(?, status),
    title = coalesce(title, ?) WHERE id = ? AND writer = ? AND seq = ?"""
_INSERT = "INSERT INTO events VALUES (?, ?, ?)"
_LIST = "SELECT id, writer, status, title, updated, metadata FROM sessions WHERE seq > 0"
_HAS_MAIL = "SELECT 1 FROM inbox WHERE session = ? AND due = 0 LIMIT 1"
_DUE = """SELECT DISTINCT session, writer FROM inbox LEFT JOIN sessions ON id = session
    WHERE agent = ? AND due <= ?"""
_PUT_CHECKPOINT = """INSERT OR REPLACE INTO checkpoints
    SELECT id, ? FROM sessions WHERE id = ? AND writer = ?"""

_stores: "weakref.WeakSet[SQLiteStore]" = weakref.WeakSet()


class SQLiteStore:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path in (None, ":memory:") else resolved(path or "")
        self.on_disk = self.path is not None
        self._database = Database(self.path)
        weakref.finalize(self, self._database.close)
        self.files = self._database.files
        self._writing = self._transaction()  # reused, since a step appends four times
        self._writer_lock = WriterLock(self.files[-1]) if self.path else None
        if self._writer_lock:
            weakref.finalize(self, self._writer_lock.close)
        self._reset()
        _stores.add(self)
        self._open()

    def _reset(self) -> None:
        """Start with no leases, as a new store and a forked child do."""
        self._writer = str(self._writer_lock.id) if self._writer_lock else "this process"
        self._held: set[str] = set()
        self._releases = ReleaseQueue(self._release_again)
        self._syncing = threading.Lock()
        self._appends = self._synced = 0

    def _open(self) -> None:
        with self._transaction(write=False):
            pass

    def _transaction(self, write: bool = True, seconds: float | None = None) -> Transaction:
        return Transaction(self._database, write, seconds)

    @property
    def records(self) -> SQLiteRecords:
        return SQLiteRecords(self._transaction)

    def _is_live(self, session: str, writer: str | None) -> bool:
        if writer == self._writer:
            return session in self._held
        return bool(writer and self._writer_lock and self._writer_lock.is_alive(writer))

    def _is_held(self, db: sqlite3.Connection, session: str) -> bool:
        row = db.execute("SELECT writer FROM sessions WHERE id = ?", (session,)).fetchone()
        return bool(row) and self._is_live(session, row[0])

    def is_held(self, session: str) -> bool:
        with self._transaction(write=False) as db:
            return self._is_held(db, session)

    def acquire(self, session: str) -> None:
        try:
            if self._writer_lock:
                self._writer_lock.hold()
        except OSError as error:
            raise self._database.explain(error) from error
        with self._transaction() as db:
            if self._is_held(db, session):
                raise held_elsewhere(session)
            db.execute(
                "INSERT INTO sessions (id, writer) VALUES (?, ?)"
                " ON CONFLICT (id) DO UPDATE SET writer = excluded.writer",
                (session, self._writer),
            )
            db.commit()  # so that `_held` changes only after a commit, and under the lock
            self._held.add(session)

    def release(self, session: str) -> None:
        if session not in self._held:
            return
        try:
            with self._transaction(seconds=RELEASE_SECONDS) as db:
                self._clear_writer(db, session)
                db.commit()
                self._held.discard(session)
        except StoreError:  # raising it would hide the error that ended the run
            self._held.discard(session)
            self._releases.add(session)

    def _release_again(self, session: str) -> None:
        with self._transaction(seconds=RELEASE_SECONDS) as db:
            if session not in self._held:  # else it has been acquired again
                self._clear_writer(db, session)

    def _clear_writer(self, db: sqlite3.Connection, session: str) -> None:
        mine = (session, self._writer)
        db.execute("DELETE FROM sessions WHERE id = ? AND writer = ? AND seq = 0", mine)
        db.execute("UPDATE sessions SET writer = NULL WHERE id = ? AND writer = ?", mine)

    @property
    def shares_commits(self) -> bool:
        """Whether an append should wait a moment for those of other sessions."""
        return len(self._held) > 1

    def append(self, session: str, events: Sequence[Event]) -> bool:
        return self.append_all({session: events})[session]

    def append_all(self, appends: Mapping[str, Sequence[Event]]) -> dict[str, bool]:
        """Like `append` for each session, in one transaction. If one fails, none is written."""
        with self._writing as db:
            have_mail = {id: self._insert(db, id, events) for id, events in appends.items()}
            db.commit()  # before it is counted, or a sync could miss it
            self._appends += 1
        return have_mail

    def _insert(self, db: sqlite3.Connection, session: str, events: Sequence[Event]) -> bool:
        status, title = summary_of(events)
        first, last = events[0], events[-1]
        head = (last.seq, last.time, status, title, session, self._writer, first.seq - 1)
        if session not in self._held or not db.execute(_ADVANCE, head).rowcount:
            raise taken_over(session)
        db.executemany(_INSERT, [(session, event.seq, encode(event)) for event in events])
        if metadata := metadata_of(events):
            values = json.dumps(metadata), " ".join(tags_of(metadata)), session
            db.execute("UPDATE sessions SET metadata = ?, tags = ? WHERE id = ?", values)
        return bool(db.execute(_HAS_MAIL, (session,)).fetchall())

    def sync(self) -> None:
        # What `synchronous = FULL` would do, but outside the lock, so other runs go on meanwhile.
        needed = self._appends
        if not self._syncing.acquire(blocking=False):
            deadline = Deadline()
            if not self._syncing.acquire(timeout=deadline.remaining()):
                raise self._database.timed_out(deadline)
        try:
            if self._synced < needed:  # else another run's sync has covered this one
                covered = self._appends
                try:
                    self._sync_wal()
                except FileNotFoundError:  # the database was closed for a fork
                    self._open()
                    self._sync_wal()
                self._synced = covered
        except OSError as error:
            raise self._database.explain(error) from error
        finally:
            self._syncing.release()

    def _sync_wal(self) -> None:
        # Closing this file drops no lock, because SQLite takes none on it.
        wal = os.open(f"{self.path}-wal", os.O_RDWR)
        try:
            getattr(os, "fdatasync", os.fsync)(wal)
            if sys.platform == "darwin":  # where `fsync` leaves the data in the drive's cache
                import fcntl

                with contextlib.suppress(OSError):  # a network drive does not have this call
                    fcntl.fcntl(wal, fcntl.F_FULLFSYNC)
        finally:
            os.close(wal)

    def read(self, session: str, after: int = 0) -> list[Event]:
        with self._transaction(write=False) as db:
            query = "SELECT event FROM events WHERE session = ? AND seq > ? ORDER BY seq"
            rows = [row for (row,) in db.execute(query, (session, after))]
            head = db.execute("SELECT seq FROM sessions WHERE id = ?", (session,)).fetchone()
        return decode_log(session, rows, after, head[0] if head else 0)

    def sessions(
        self,
        limit: int | None = None,
        status: str | None = None,
        metadata: Mapping[str, Any] = {},
        before: tuple[float, str] | None = None,
    ) -> list[SessionInfo]:
        tags = tags_of(metadata)
        query = (
            _LIST + " AND instr(tags, ?)" * len(tags) + " AND (updated, id) < (?, ?)" * bool(before)
        )
        values: list[object] = [*tags, *(before or ())]
        unleased = (
            f"{query} AND writer IS NULL {'AND status = ?' * bool(status)}"
            " ORDER BY updated DESC, id DESC LIMIT ?"
        )
        wanted = ["running" if status == "interrupted" else status] if status else []
        found = []
        with self._transaction(write=False) as db:
            rows = db.execute(f"{query} AND writer IS NOT NULL", values).fetchall()
            if status != "running":
                rows += db.execute(unleased, [*values, *wanted, -1 if limit is None else limit])
            for session, writer, stored, title, updated, logged in rows:
                died = stored == "running" and not self._is_live(session, writer)
                shown = "interrupted" if died else stored
                if status in (None, shown):
                    found.append(
                        SessionInfo(session, shown, title, updated, json.loads(logged or "{}"))
                    )
        return sorted(found, key=lambda info: (info.updated, info.id), reverse=True)[:limit]

    def post(self, session: str, agent: str, entry: Entry) -> None:
        with self._transaction() as db:
            row = session, entry.key, agent, entry.due, encode(entry)
            db.execute("INSERT OR IGNORE INTO inbox VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def inbox(self, session: str) -> list[Entry]:
        with self._transaction(write=False) as db:
            query = "SELECT entry, due FROM inbox WHERE session = ? ORDER BY number"
            return decode_inbox(db.execute(query, (session,)).fetchall())

    def update_inbox(
        self, session: str, remove: Sequence[str], park: Sequence[str], wake: Sequence[str]
    ) -> None:
        with self._transaction() as db:
            for change, keys in (
                ("DELETE FROM inbox", remove),
                ("UPDATE inbox SET due = NULL", park),
                ("UPDATE inbox SET due = 0", wake),
            ):
                rows = [(session, key) for key in keys]
                db.executemany(f"{change} WHERE session = ? AND key = ?", rows)

    def replace_entry(self, session: str, old: Entry, new: Entry) -> bool:
        query = "UPDATE inbox SET due = ?, entry = ? WHERE session = ? AND key = ? AND entry = ?"
        values = new.due, encode(new), session, old.key, encode(old)
        with self._transaction() as db:
            return bool(db.execute(query, values).rowcount)

    def due(self, agent: str, now: float, limit: int, skip_held: bool = False) -> list[str]:
        @functools.cache  # it tests a file lock, and one writer may hold hundreds of sessions
        def is_other_live_writer(writer: str | None) -> bool:
            return writer != self._writer and self._is_live("", writer)

        with (
            self._transaction(write=False) as db,
            contextlib.closing(db.execute(_DUE, (agent, now))) as rows,
        ):
            found = (
                id
                for id, writer in rows
                if not (skip_held and (id in self._held or is_other_live_writer(writer)))
            )
            return list(itertools.islice(found, limit))

    def put_artifact(self, session: str, name: str, text: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO artifacts VALUES (?, ?, ?)", (session, name, text))

    def get_artifact(self, session: str, name: str) -> str | None:
        with self._transaction(write=False) as db:
            query = "SELECT text FROM artifacts WHERE session = ? AND name = ?"
            row = db.execute(query, (session, name)).fetchone()
        return row[0] if row else None

    def put_checkpoint(self, session: str, data: bytes) -> None:
        values = data, session, self._writer
        with self._transaction() as db:
            if session not in self._held or not db.execute(_PUT_CHECKPOINT, values).rowcount:
                raise taken_over(session)

    def get_checkpoint(self, session: str) -> bytes | None:
        with self._transaction(write=False) as db:
            query = "SELECT data FROM checkpoints WHERE session = ?"
            row = db.execute(query, (session,)).fetchone()
        return row[0] if row else None

    def delete(self, session: str) -> None:
        deadline = Deadline()
        with self._transaction() as db:
            if self._is_held(db, session):
                raise held_elsewhere(session)
            db.execute("DELETE FROM events WHERE session = ?", (session,))
            db.execute("DELETE FROM artifacts WHERE session = ?", (session,))
            db.execute("DELETE FROM inbox WHERE session = ?", (session,))
            db.execute("DELETE FROM sessions WHERE id = ?", (session,))
        with contextlib.suppress(StoreError):  # the session is gone, whatever happens here
            while not self._truncate_wal(deadline) and deadline.pause():
                pass

    def _truncate_wal(self, deadline: Deadline) -> bool:
        """Empty the WAL, which holds copies of deleted rows. A reader can prevent that."""
        with self._transaction(seconds=deadline.remaining()) as db:
            db.commit()
            return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def _after_fork_in_child() -> None:
    # `WriterLock` registered its handler first, so each store already has a new writer id.
    for store in _stores:
        store._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
