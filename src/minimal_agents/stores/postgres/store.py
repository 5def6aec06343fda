"""The log in PostgreSQL, for writers on many machines.

A lease lasts until it is released, runs out, or its writer is proved dead. It does not depend on
any connection. Each lease has its own fencing token, which every write names. So neither a writer
that has been replaced nor a statement that arrives late can change a later holder's session.
"""

import contextlib
import itertools
import json
import os
import re
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...contracts.errors import StoreError
from ...contracts.events import Event
from ...contracts.store import Entry, SessionInfo
from ..codec import decode_inbox, decode_log, encode, metadata_of, summary_of, tags_of
from ..errors import held_elsewhere, taken_over
from ..nonblocking import DEADLINE_SECONDS, Deadline
from ..releases import RELEASE_SECONDS, ReleaseQueue
from ..writer_lock import WriterLock
from .pool import NoReply, Pool
from .records import PostgresRecords
from .schema import migrate

_LEASE = re.compile(r"(?<=[?&])lease=([1-9]\d{0,4})(?:&|$)")
_LEASE_SECONDS = 30

_LEASED = "(s.writer IS NOT NULL AND s.lease > now() AND s.writer <> ALL(%(dead)s::bigint[]))"
_HELD = f"({_LEASED} AND (s.writer <> %(me)s OR s.token = ANY(%(tokens)s::text[])))"
_OTHER_WRITERS = """SELECT DISTINCT writer FROM minimal_agents.sessions
    WHERE writer IS NOT NULL AND writer <> %(me)s AND lease > now()"""
_ACQUIRE = f"""INSERT INTO minimal_agents.sessions AS s (id, writer, token, lease)
    VALUES (%(id)s, %(me)s, %(token)s, now() + make_interval(secs => %(lease)s))
    ON CONFLICT (id) DO UPDATE
    SET writer = excluded.writer, token = excluded.token, lease = excluded.lease
    WHERE NOT {_LEASED} OR (s.writer = excluded.writer AND s.token <= excluded.token)
    RETURNING 1"""
_RENEW = """UPDATE minimal_agents.sessions SET lease = now() + make_interval(secs => %(lease)s)
    WHERE id IN (SELECT id FROM minimal_agents.sessions
        WHERE writer = %(me)s AND token = ANY(%(tokens)s::text[]) FOR NO KEY UPDATE SKIP LOCKED)"""
# The row is locked first, so that both branches see an append that commits meanwhile.
_RELEASE = """WITH mine AS (SELECT id, seq FROM minimal_agents.sessions
        WHERE id = %(id)s AND token = %(token)s FOR UPDATE),
    unused AS (DELETE FROM minimal_agents.sessions WHERE id IN (SELECT id FROM mine WHERE seq = 0))
    UPDATE minimal_agents.sessions SET writer = NULL, token = NULL
    WHERE id IN (SELECT id FROM mine WHERE seq > 0)"""
_APPEND = """WITH advanced AS (
        UPDATE minimal_agents.sessions SET seq = %(last)s, updated = %(time)s,
            status = coalesce(%(status)s, status), title = coalesce(title, %(title)s),
            metadata = coalesce(%(metadata)s, metadata), tags = coalesce(%(tags)s::text[], tags)
        WHERE id = %(id)s AND token = %(token)s AND seq = %(before)s RETURNING id)
    INSERT INTO minimal_agents.events SELECT id, %(before)s + n, event
    FROM advanced, unnest(%(events)s::text[]) WITH ORDINALITY AS given (event, n)
    RETURNING EXISTS (SELECT FROM minimal_agents.inbox WHERE session = %(id)s AND due = 0)"""
_READ = """SELECT seq, ARRAY(SELECT event FROM minimal_agents.events
        WHERE session = s.id AND seq > %(after)s ORDER BY seq)
    FROM minimal_agents.sessions s WHERE id = %(id)s"""
_LIST = f"""SELECT id, CASE WHEN status = 'running' AND NOT {_HELD} THEN 'interrupted'
        ELSE status END, title, updated, metadata
    FROM minimal_agents.sessions s WHERE seq > 0 AND tags @> %(tags)s::text[] AND {{}}
    ORDER BY updated DESC, id DESC LIMIT %(limit)s"""
_FILTERS = {
    None: "true",
    "running": f"status = 'running' AND {_HELD}",
    "interrupted": f"status = 'running' AND NOT {_HELD}",
}
_PUT_ARTIFACT = """INSERT INTO minimal_agents.artifacts SELECT %(id)s, %(name)s, %(text)s
    WHERE %(token)s::text IS NULL OR EXISTS (SELECT FROM minimal_agents.sessions WHERE id = %(id)s)
    ON CONFLICT (session, name) DO UPDATE SET text = excluded.text RETURNING 1"""
_PUT_CHECKPOINT = """INSERT INTO minimal_agents.checkpoints
    SELECT id, %(data)s FROM minimal_agents.sessions
    WHERE id = %(id)s AND token = %(token)s FOR SHARE
    ON CONFLICT (session) DO UPDATE SET data = excluded.data RETURNING 1"""
_DELETE = """WITH gone AS (
        DELETE FROM minimal_agents.sessions WHERE id = %(id)s AND token = %(token)s RETURNING id),
    artifacts AS (DELETE FROM minimal_agents.artifacts WHERE session IN (SELECT id FROM gone)),
    inbox AS (DELETE FROM minimal_agents.inbox WHERE session IN (SELECT id FROM gone))
    SELECT FROM gone"""
# Senders to one session take turns, from before an entry gets its number until it is committed.
# Otherwise an entry could appear in front of one that a reader has already seen as the first.
_POST = """WITH turn AS MATERIALIZED (
        SELECT pg_advisory_xact_lock(hashtext('minimal_agents.inbox'), hashtext(%(id)s)))
    INSERT INTO minimal_agents.inbox (session, key, agent, due, entry)
    SELECT %(id)s, %(key)s, %(agent)s, %(due)s::float8, %(entry)s FROM turn
    ON CONFLICT DO NOTHING"""
_UPDATE_INBOX = """WITH removed AS (
        DELETE FROM minimal_agents.inbox WHERE session = %(id)s AND key = ANY(%(remove)s::bytea[]))
    UPDATE minimal_agents.inbox SET due = CASE WHEN key = ANY(%(wake)s::bytea[]) THEN 0 END
    WHERE session = %(id)s AND key = ANY(%(park)s::bytea[] || %(wake)s::bytea[])"""
_REPLACE_ENTRY = """UPDATE minimal_agents.inbox SET due = %(due)s, entry = %(new)s
    WHERE session = %(id)s AND key = %(key)s AND entry = %(old)s RETURNING 1"""
_DUE = """SELECT DISTINCT session FROM minimal_agents.inbox
    WHERE agent = %(agent)s AND due <= %(now)s AND {} LIMIT %(limit)s"""
_NOT_HELD = f"NOT EXISTS (SELECT FROM minimal_agents.sessions s WHERE id = session AND {_HELD})"

_stores: "weakref.WeakSet[PostgresStore]" = weakref.WeakSet()


class PostgresStore:
    on_disk = False  # each append is already durable when it returns
    files: tuple[Path, ...] = ()

    def __init__(self, url: str) -> None:
        given = _LEASE.search(url)
        self._lease = int(given[1]) if given else _LEASE_SECONDS
        self._pool = Pool(_LEASE.sub("", url).rstrip("?&"))
        self.records = PostgresRecords(self._pool)
        try:
            folder = Path(tempfile.gettempdir())
        except OSError:  # a read-only machine: nobody can then prove that this writer has died
            folder = Path(os.devnull)
        self._writer = WriterLock(folder, "minimal-agents-writer-")
        self._tokens: dict[str, str] = {}  # of the leases that are held or being acquired
        self._numbers = itertools.count()
        self._releases = ReleaseQueue(self._release)
        weakref.finalize(self, _close, self._pool, self._writer, self._tokens, self._releases)
        self._reset()
        _stores.add(self)
        migrate(self._pool)

    def _reset(self) -> None:
        """Start with no leases and no connections, as a new store and a forked child do."""
        self._pool.reset()
        self._tokens.clear()
        self._releases.reset()
        self._lock, self._renewing = threading.Lock(), False

    def _dead_writers(self, deadline: Deadline) -> list[int]:
        """The writers on this machine that have died with a lease that has not yet run out."""
        writers = self._pool.run(_OTHER_WRITERS, deadline, me=self._writer.id)
        return [writer for (writer,) in writers if self._writer.has_died(writer)]

    def _holders(self, deadline: Deadline) -> dict[str, object]:
        """The values that `_HELD` needs."""
        dead = self._dead_writers(deadline)
        return {"me": self._writer.id, "dead": dead, "tokens": list(self._tokens.values())}

    def is_held(self, session: str) -> bool:
        deadline = Deadline()
        query = f"SELECT FROM minimal_agents.sessions s WHERE id = %(id)s AND {_HELD}"
        return bool(self._pool.run(query, deadline, id=session, **self._holders(deadline)))

    def acquire(self, session: str) -> None:
        deadline = Deadline()
        with contextlib.suppress(OSError):  # without the file, others wait for the lease to end
            self._writer.hold()
        with self._lock:
            if session in self._tokens:
                raise held_elsewhere(session)
            token = self._tokens[session] = f"{self._writer.id}:{next(self._numbers):020}"
            if not self._renewing:
                renewal = weakref.ref(self), self._lease / 3
                threading.Thread(target=_renew_leases, args=renewal, daemon=True).start()
                self._renewing = True
        lease = {"id": session, "me": self._writer.id, "token": token, "lease": self._lease}
        try:
            if not self._pool.run(_ACQUIRE, deadline, dead=[], **lease):
                dead = self._dead_writers(deadline)
                if not self._pool.run(_ACQUIRE, deadline, dead=dead, **lease):
                    raise held_elsewhere(session)
        except BaseException as error:
            self._tokens.pop(session, None)
            if isinstance(error, NoReply | KeyboardInterrupt):
                self._releases.add(session, token)  # it may have been granted all the same
            raise

    def release(self, session: str) -> None:
        deadline = Deadline(RELEASE_SECONDS)
        if token := self._tokens.pop(session, None):
            try:
                self._pool.run(_RELEASE, deadline, id=session, token=token)
            except StoreError:  # raising it would hide the error that ended the run
                self._releases.add(session, token)

    def _release(self, session: str, token: str) -> None:
        self._pool.run(_RELEASE, Deadline(RELEASE_SECONDS), id=session, token=token)

    def append(self, session: str, events: Sequence[Event]) -> bool:
        deadline, metadata = Deadline(), metadata_of(events)
        status, title = summary_of(events)
        rows, before, last = [encode(event) for event in events], events[0].seq - 1, events[-1]
        written = self._pool.run(
            _APPEND,
            deadline,
            id=session,
            token=self._tokens.get(session),
            events=rows,
            before=before,
            last=last.seq,
            time=last.time,
            status=status,
            title=title and title.replace("\0", " "),
            metadata=json.dumps(metadata) if metadata else None,
            tags=tags_of(metadata) or None,
        )
        if not written and not (
            written.uncertain
            and self._pool.run(_READ, deadline, id=session, after=before) == [(last.seq, rows)]
        ):
            raise taken_over(session)
        return not written or bool(written[0][0])

    def sync(self) -> None:
        pass

    def read(self, session: str, after: int = 0) -> list[Event]:
        last, rows = next(iter(self._pool.run(_READ, id=session, after=after)), (0, []))
        return decode_log(session, rows, after, last)

    def sessions(
        self,
        limit: int | None = None,
        status: str | None = None,
        metadata: Mapping[str, Any] = {},
        before: tuple[float, str] | None = None,
    ) -> list[SessionInfo]:
        deadline = Deadline()
        earlier = " AND (updated, id) < (%(updated)s, %(id)s)" if before else ""
        query = _LIST.format(_FILTERS.get(status, "status = %(status)s") + earlier)
        updated, id = before or (0, "")
        values = {
            "limit": limit,
            "status": status,
            "tags": tags_of(metadata),
            "updated": updated,
            "id": id,
        }
        rows = self._pool.run(query, deadline, **values, **self._holders(deadline))
        return [SessionInfo(*(*row[:4], json.loads(row[4] or "{}"))) for row in rows]

    def post(self, session: str, agent: str, entry: Entry) -> None:
        names = {"id": session, "key": entry.key.encode(), "agent": agent.encode()}
        self._pool.run(_POST, None, due=entry.due, entry=encode(entry), **names)

    def inbox(self, session: str) -> list[Entry]:
        query = "SELECT entry, due FROM minimal_agents.inbox WHERE session = %(id)s ORDER BY number"
        return decode_inbox(self._pool.run(query, id=session))

    def update_inbox(
        self, session: str, remove: Sequence[str], park: Sequence[str], wake: Sequence[str]
    ) -> None:
        lists = {"remove": remove, "park": park, "wake": wake}
        keys = {name: [key.encode() for key in some] for name, some in lists.items()}
        self._pool.run(_UPDATE_INBOX, None, id=session, **keys)

    def replace_entry(self, session: str, old: Entry, new: Entry) -> bool:
        values = {"key": old.key.encode(), "old": encode(old), "new": encode(new), "due": new.due}
        return bool(self._pool.run(_REPLACE_ENTRY, None, id=session, **values))

    def due(self, agent: str, now: float, limit: int, skip_held: bool = False) -> list[str]:
        deadline, values = Deadline(), {"agent": agent.encode(), "now": now, "limit": limit}
        rows = self._pool.run(_DUE.format("true"), deadline, **values)
        if rows and skip_held:  # only then, so that an idle worker sends one statement
            query = _DUE.format(_NOT_HELD)
            rows = self._pool.run(query, deadline, **values, **self._holders(deadline))
        return [id for (id,) in rows]

    def put_artifact(self, session: str, name: str, text: str) -> None:
        # A writer that has been replaced must leave nothing in a session that was then deleted.
        values = {"token": self._tokens.get(session), "name": name.encode(), "text": text.encode()}
        if not self._pool.run(_PUT_ARTIFACT, None, id=session, **values):
            raise taken_over(session)

    def get_artifact(self, session: str, name: str) -> str | None:
        query = (
            "SELECT text FROM minimal_agents.artifacts WHERE (session, name) = (%(id)s, %(name)s)"
        )
        rows = self._pool.run(query, id=session, name=name.encode())
        return rows[0][0].decode() if rows else None

    def put_checkpoint(self, session: str, data: bytes) -> None:
        token = self._tokens.get(session)
        if not self._pool.run(_PUT_CHECKPOINT, id=session, token=token, data=data):
            raise taken_over(session)

    def get_checkpoint(self, session: str) -> bytes | None:
        query = "SELECT data FROM minimal_agents.checkpoints WHERE session = %(id)s"
        rows = self._pool.run(query, id=session)
        return rows[0][0] if rows else None

    def delete(self, session: str) -> None:
        deadline = Deadline()
        self.acquire(session)
        try:
            gone = self._pool.run(_DELETE, deadline, id=session, token=self._tokens[session])
            if not gone and not gone.uncertain:
                raise taken_over(session)
        finally:
            self.release(session)


def _renew_leases(reference: "weakref.ref[PostgresStore]", interval: float) -> None:
    while store := reference():
        pause = interval
        try:
            if tokens := list(store._tokens.values()):
                values = {"me": store._writer.id, "lease": store._lease, "tokens": tokens}
                store._pool.run(_RENEW, Deadline(min(interval, DEADLINE_SECONDS)), **values)
        except StoreError:
            pause = 0.1
        del store  # so that it can be collected meanwhile
        time.sleep(pause)


def _close(pool: Pool, writer: WriterLock, tokens: dict[str, str], releases: ReleaseQueue) -> None:
    pool.close()
    # If leases remain in the store, the unlocked file is the proof that they are free.
    writer.close(remove=not tokens and not releases.pending)


def _after_fork_in_child() -> None:
    for store in _stores:
        store._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
