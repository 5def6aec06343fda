"""One connection to PostgreSQL, which is made again when it breaks.

Every write is a single statement, so a process that freezes holds no lock on a row.
"""

import os
import secrets
import threading
import time
import weakref
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...contracts.errors import ConfigError, StoreError

_OUTAGE_SECONDS = 10
_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 20_000, "client_encoding": "utf8"}
# Without these, the wait for a reply from a host that has vanished lasts two hours.
_DEFAULTS |= {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 2}
_SETUP = """SET lock_timeout = '10s';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""


class Link:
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
        self.begin()

    def begin(self) -> None:
        """Become a new writer, with no connection yet."""
        # The connection holds an advisory lock of this number, which ends when the process dies.
        self.number = secrets.randbits(62)
        self._lock = threading.RLock()
        self.connection: psycopg.Connection[Any] | None = None

    def run(self, statement: str, values: Any = None) -> list[Any]:
        """A statement's rows. It may be sent twice, if the connection breaks before the reply."""
        with self._lock:
            deadline = time.monotonic() + (_OUTAGE_SECONDS if self.connection else 0)
            while True:
                try:
                    cursor = self._connected().execute(statement, values)
                    return cursor.fetchall() if cursor.description else []
                except psycopg.Error as error:
                    broken = self.connection and self.connection.closed
                    if not broken or time.monotonic() > deadline:
                        cause = " ".join(str(error).split()[:40])
                        raise StoreError(
                            f"Cannot use the PostgreSQL store {self.where}: {cause}. Check the "
                            "server and the URL, then resume the session."
                        ) from None
                    time.sleep(0.1)

    def _connected(self) -> psycopg.Connection[Any]:
        if self.connection is None or self.connection.closed:
            self.connection = psycopg.connect(autocommit=True, **self._settings)
            weakref.finalize(self, _close, self.connection, os.getpid())
            self.connection.execute(_SETUP)
            self.connection.execute("SELECT pg_advisory_lock_shared(%s)", [self.number])
        return self.connection


def _close(connection: psycopg.Connection[Any], owner: int) -> None:
    if os.getpid() == owner:  # a forked child would end its parent's connection
        connection.close()
