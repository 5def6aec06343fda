"""A small pool of connections to PostgreSQL, which runs single statements with a deadline.

Each statement is its own transaction and leaves no state on its connection. So a process that
freezes holds no lock on a row, and a pooler in transaction mode works.
"""

import contextlib
import functools
import re
import selectors
import threading
from concurrent.futures import Future
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from ...contracts.errors import ConfigError, StoreError
from ..nonblocking import Deadline

Connection = psycopg.Connection[Any]

_SIZE = 8
_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 20_000, "client_encoding": "utf8"}
# With these, an idle connection to a host that has vanished is found broken before it is used.
_DEFAULTS |= {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 2}
# The wait for a lock is short and is retried, so that locked rows cannot use up the pool.
_SETTINGS = b"""SELECT set_config('statement_timeout', $1, true),
    set_config('lock_timeout', '250ms', true),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
_PARAMETER = re.compile(r"%\((\w+)\)s")
# For one socket, `poll` is one system call, where `epoll` takes four. Windows has only `select`.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_inherited: list[Connection] = []  # the parent's connections, which a child must not close


class NoReply(StoreError):
    """A statement got no reply, so it may or may not have been committed."""


class Rows(list[Any]):
    uncertain = False  # an earlier attempt got no reply, so it may have been committed


class Pool:
    def __init__(self, url: str) -> None:
        try:
            self._settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # its message quotes the URL
            raise ConfigError(
                "That is no PostgreSQL URL. Write postgresql://user:password@host:5432/database."
            ) from None
        self.where = f"{self._settings.get('host', '')}/{self._settings.get('dbname', '')}"
        if "@" in self.where:  # the rest of a password, which errors would show
            raise ConfigError("In a PostgreSQL URL's password, write @ as %40 and / as %2F.")
        self._has_connected = False  # until then, a failure is not retried: the URL may be wrong
        self._idle: list[Connection] = []
        self.reset()

    def reset(self) -> None:
        """Start with no connections, as a new pool and a forked child do."""
        _inherited.extend(self._idle)
        self._idle, self._slots = [], threading.Semaphore(_SIZE)

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def run(self, statement: str, deadline: Deadline | None = None, /, **values: object) -> Rows:
        """Return a statement's rows. It is sent again if the connection breaks before the reply."""
        deadline, rows = deadline or Deadline(), Rows()
        cause = f"no answer in {deadline.seconds:g} seconds"
        while self._slots.acquire(timeout=deadline.remaining()):
            try:
                rows += self._attempt(statement, values, deadline)
                return rows
            except TimeoutError:
                rows.uncertain = True
                break
            except psycopg.Error as error:
                cause = " ".join(str(error).split()[:40])
                # An error with no SQLSTATE, or with one of these, is about the connection.
                broken = (error.sqlstate or "08").startswith(("08", "57P"))
                if broken and isinstance(error, psycopg.OperationalError) and self._has_connected:
                    rows.uncertain = True
                elif not isinstance(error, psycopg.errors.LockNotAvailable):
                    break
            finally:
                self._slots.release()
            if not deadline.pause():
                break
        raise (NoReply if rows.uncertain else StoreError)(
            f"Cannot use the PostgreSQL store {self.where}: {cause}. Check the server and the "
            "URL, then resume the session."
        )

    def _attempt(self, statement: str, values: dict[str, object], deadline: Deadline) -> list[Any]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(deadline)
        try:
            adapter = Transformer(connection)
            _send(connection.pgconn, adapter, statement, values, deadline)
            results = _receive(connection.pgconn, deadline)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        adapter.set_pgresult(results[-1])
        return adapter.load_rows(0, results[-1].ntuples, tuple)

    def _connect(self, deadline: Deadline) -> Connection:
        """Connect on a thread, because looking up a host's name has no timeout."""
        outcome: Future[Connection] = Future()

        def connect() -> None:
            try:
                outcome.set_result(psycopg.connect(autocommit=True, **self._settings))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        try:
            connection = outcome.result(deadline.remaining())
        except TimeoutError:
            outcome.add_done_callback(_close_unused)
            raise
        self._has_connected = True
        return connection


def _close_unused(outcome: Future[Connection]) -> None:
    if not outcome.exception():
        outcome.result().close()


@functools.lru_cache(maxsize=128)
def _numbered(statement: str) -> tuple[bytes, list[str]]:
    """Return the statement with $1, $2 and so on for its parameters, and their names in order."""
    names = list(dict.fromkeys(_PARAMETER.findall(statement)))
    return _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", statement).encode(), names


# psycopg's own `execute` has no deadline, and its pipelines send the commit in a later packet.
# So these two functions use its libpq interface.


def _send(
    pgconn: PGconn,
    adapter: psycopg.abc.Transformer,
    statement: str,
    values: dict[str, object],
    deadline: Deadline,
) -> None:
    """Queue the settings and the statement as one transaction."""
    query, names = _numbered(statement)
    parameters = adapter.dump_sequence([values[n] for n in names], [PyFormat.AUTO] * len(names))
    pgconn.enter_pipeline_mode()
    pgconn.send_query_params(_SETTINGS, [b"%d" % (deadline.remaining() * 1000 + 1)])
    pgconn.send_query_params(query, parameters, adapter.types, adapter.formats)
    pgconn.pipeline_sync()


def _receive(pgconn: PGconn, deadline: Deadline) -> list[PGresult]:
    """Send what is queued and return its results, or raise `TimeoutError`."""
    results: list[PGresult] = []
    with _Selector() as selector:
        selector.register(pgconn.socket, selectors.EVENT_READ)
        while True:
            writing = selectors.EVENT_WRITE if pgconn.flush() else 0
            if writing or pgconn.is_busy():
                selector.modify(pgconn.socket, selectors.EVENT_READ | writing)
                if not selector.select(deadline.remaining()):
                    raise TimeoutError
                pgconn.consume_input()
            elif result := pgconn.get_result():
                if result.status == ExecStatus.PIPELINE_SYNC:
                    pgconn.exit_pipeline_mode()
                    return results
                results.append(result)
            elif not deadline.remaining():
                raise TimeoutError
