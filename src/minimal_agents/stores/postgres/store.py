"""The log in PostgreSQL, for writers on many machines.

A writer holds a session until its connection ends or its lease runs out. Each write names the
writer and the next number, so one that has been replaced can write nothing.
"""

import contextlib
import os
import re
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from ...contracts.errors import StoreError
from ...contracts.events import Event
from ...contracts.store import SessionInfo
from ..codec import FORMAT_VERSION, decode_log, encode, summary_of
from ..errors import check_format, held_elsewhere, taken_over
from .connection import Link
from .records import RECORDS_SCHEMA, PostgresRecords

_LEASE = re.compile(r"(?<=[?&])lease=([1-9]\d{0,4})(?:&|$)")
_LEASE_SECONDS = 30
_SCHEMA = f"""DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('minimal_agents'));
    CREATE SCHEMA IF NOT EXISTS minimal_agents;
    CREATE TABLE IF NOT EXISTS minimal_agents.sessions (id text PRIMARY KEY, writer bigint,
        lease timestamptz, seq bigint NOT NULL DEFAULT 0, status text NOT NULL DEFAULT '',
        title text, updated float8 NOT NULL DEFAULT 0);
    CREATE INDEX IF NOT EXISTS sessions_by_writer ON minimal_agents.sessions (writer);
    CREATE TABLE IF NOT EXISTS minimal_agents.events (
        session text REFERENCES minimal_agents.sessions ON DELETE CASCADE,
        seq bigint, event text, PRIMARY KEY (session, seq));
    CREATE TABLE IF NOT EXISTS minimal_agents.artifacts (
        session text, name bytea, text bytea, PRIMARY KEY (session, name));
    {RECORDS_SCHEMA}
    CREATE TABLE IF NOT EXISTS minimal_agents.format AS SELECT {FORMAT_VERSION} AS version;
END $$"""
_HELD_ELSEWHERE = """(s.writer IS NOT NULL AND s.writer <> %(me)s AND s.lease > now() AND EXISTS (
    SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted
    AND (classid::bigint << 32 | objid::bigint) = s.writer))"""
_ACQUIRE = f"""INSERT INTO minimal_agents.sessions AS s (id, writer, lease)
    VALUES (%(id)s, %(me)s, now() + make_interval(secs => %(lease)s))
    ON CONFLICT (id) DO UPDATE SET writer = excluded.writer, lease = excluded.lease
    WHERE NOT {_HELD_ELSEWHERE} RETURNING 1"""
_RENEW = """UPDATE minimal_agents.sessions SET lease = now() + make_interval(secs => %(lease)s)
    WHERE writer = %(me)s AND id = ANY(%(held)s)"""
_RELEASE = """WITH unused AS (
        DELETE FROM minimal_agents.sessions WHERE id = %(id)s AND writer = %(me)s AND seq = 0)
    UPDATE minimal_agents.sessions SET writer = NULL
    WHERE id = %(id)s AND writer = %(me)s AND seq > 0"""
_APPEND = """WITH advanced AS (
        UPDATE minimal_agents.sessions SET seq = %(last)s, updated = %(time)s,
            status = coalesce(%(status)s, status), title = coalesce(title, %(title)s)
        WHERE id = %(id)s AND writer = %(me)s AND seq = %(before)s RETURNING id)
    INSERT INTO minimal_agents.events SELECT id, %(before)s + n, event
    FROM advanced, unnest(%(events)s::text[]) WITH ORDINALITY AS given (event, n) RETURNING 1"""
_READ = """SELECT seq, ARRAY(SELECT event FROM minimal_agents.events
        WHERE session = s.id AND seq > %(after)s ORDER BY seq)
    FROM minimal_agents.sessions s WHERE id = %(id)s"""
_PUT_ARTIFACT = """INSERT INTO minimal_agents.artifacts SELECT %(id)s, %(name)s, %(text)s
    WHERE NOT %(held)s OR EXISTS (
        SELECT FROM minimal_agents.sessions WHERE id = %(id)s AND writer = %(me)s)
    ON CONFLICT (session, name) DO UPDATE SET text = excluded.text RETURNING 1"""

_stores: "weakref.WeakSet[PostgresStore]" = weakref.WeakSet()


class PostgresStore:
    on_disk = False  # each append is already durable when it returns

    def __init__(self, url: str) -> None:
        given = _LEASE.search(url)
        self._link = Link(_LEASE.sub("", url).rstrip("?&"))
        self.records = PostgresRecords(self._link)
        self._lease = int(given[1]) if given else _LEASE_SECONDS
        self._begin()
        self._prepare()
        _stores.add(self)

    def _begin(self) -> None:
        self._held: set[str] = set()
        self._lock = threading.Lock()
        self._renewing = False

    def _prepare(self) -> None:
        if not self._link.run("SELECT to_regclass('minimal_agents.format')")[0][0]:
            self._link.run(_SCHEMA)
        version = self._run("SELECT version FROM minimal_agents.format")[0][0]
        check_format(version, self._link.where)

    def _run(self, statement: str, **values: object) -> list[Any]:
        return self._link.run(statement, {"me": self._link.number, "lease": self._lease, **values})

    def acquire(self, session: str) -> None:
        with self._lock:
            if session in self._held or not self._run(_ACQUIRE, id=session):
                raise held_elsewhere(session)
            self._held.add(session)
            if not self._renewing:
                renewal = weakref.ref(self), self._lease / 3
                threading.Thread(target=_keep_leases, args=renewal, daemon=True).start()
                self._renewing = True

    def release(self, session: str) -> None:
        with self._lock, contextlib.suppress(StoreError):  # the lease then runs out by itself
            self._held.discard(session)
            self._run(_RELEASE, id=session)

    def append(self, session: str, events: Sequence[Event]) -> None:
        status, title = summary_of(events)
        rows, before, last = [encode(event) for event in events], events[0].seq - 1, events[-1]
        about = {"status": status, "title": title and title.replace("\0", " "), "time": last.time}
        connection = self._link.connection
        if self._run(_APPEND, id=session, events=rows, before=before, last=last.seq, **about):
            return
        sent_twice = connection is not self._link.connection  # and the first may have arrived
        if not (sent_twice and self._run(_READ, id=session, after=before) == [(last.seq, rows)]):
            raise taken_over(session)

    def sync(self) -> None:
        pass

    def read(self, session: str, after: int = 0) -> list[Event]:
        last, rows = next(iter(self._run(_READ, id=session, after=after)), (0, []))
        return decode_log(session, rows, after, last)

    def sessions(self) -> list[SessionInfo]:
        rows = self._run(
            f"SELECT id, status, title, updated, status = 'running' AND NOT {_HELD_ELSEWHERE}"
            " FROM minimal_agents.sessions s WHERE seq > 0 ORDER BY updated DESC"
        )
        return [
            SessionInfo(
                id, "interrupted" if idle and id not in self._held else status, title, updated
            )
            for id, status, title, updated, idle in rows
        ]

    def put_artifact(self, session: str, name: str, text: str) -> None:
        artifact = {"name": name.encode(), "text": text.encode()}
        if not self._run(_PUT_ARTIFACT, id=session, held=session in self._held, **artifact):
            raise taken_over(session)

    def get_artifact(self, session: str, name: str) -> str | None:
        query = "SELECT text FROM minimal_agents.artifacts WHERE session = %s AND name = %s"
        rows = self._link.run(query, [session, name.encode()])
        return rows[0][0].decode() if rows else None

    def delete(self, session: str) -> None:
        self.acquire(session)
        try:
            self._run(
                "WITH gone AS (DELETE FROM minimal_agents.artifacts WHERE session = %(id)s)"
                " DELETE FROM minimal_agents.sessions WHERE id = %(id)s",
                id=session,
            )
        finally:
            self.release(session)


def _keep_leases(reference: "weakref.ref[PostgresStore]", pause: float) -> None:
    while store := reference():
        with contextlib.suppress(StoreError):
            if held := list(store._held):
                store._run(_RENEW, held=held)
        del store  # so that it can be collected meanwhile
        time.sleep(pause)


def _part_from_parent() -> None:
    """A forked child, such as a web server's worker, is another writer with its own connection."""
    for store in _stores:
        store._link.begin()
        store._begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_part_from_parent)
