"""The tables of a SQLite store, and the migrations that create and upgrade them."""

import sqlite3
from pathlib import Path

from ...contracts.errors import StoreError
from ..codec import FORMAT_VERSION
from ..errors import check_format

_APPLICATION_ID = 0x4D414754  # "MAGT": tells our file from a database given by mistake

# The statements that lead to each format from the one before. A process of an older release may
# still have the store open, so a migration only adds.
_MIGRATIONS = {
    1: (
        """CREATE TABLE sessions (id TEXT PRIMARY KEY, writer TEXT, seq INTEGER NOT NULL DEFAULT 0,
           status TEXT NOT NULL DEFAULT '', title TEXT, updated REAL NOT NULL DEFAULT 0)""",
        "CREATE TABLE events (session TEXT, seq INTEGER, event TEXT, PRIMARY KEY (session, seq))",
        "CREATE TABLE artifacts (session TEXT, name TEXT, text TEXT, PRIMARY KEY (session, name))",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ),
    2: (
        # Leased sessions are left out of the first two, so that an append updates no index.
        "CREATE INDEX sessions_by_time ON sessions (updated) WHERE writer IS NULL",
        "CREATE INDEX sessions_by_status ON sessions (status, updated) WHERE writer IS NULL",
        "CREATE INDEX sessions_by_writer ON sessions (writer) WHERE writer IS NOT NULL",
        "CREATE TABLE checkpoints (session TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TRIGGER delete_checkpoint AFTER DELETE ON sessions
           BEGIN DELETE FROM checkpoints WHERE session = old.id; END""",
        "ALTER TABLE sessions ADD metadata TEXT",
        "ALTER TABLE sessions ADD tags TEXT NOT NULL DEFAULT ''",
        """CREATE TABLE inbox (number INTEGER PRIMARY KEY, session TEXT, key TEXT, agent TEXT,
           due REAL, entry TEXT, UNIQUE (session, key))""",
        "CREATE INDEX inbox_by_time ON inbox (agent, due) WHERE due IS NOT NULL",
    ),
}


def format_of(db: sqlite3.Connection, path: Path | None) -> int:
    """Return the store's format, or 0 for an empty file. Refuse a file that we cannot read."""
    owner, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and owner != _APPLICATION_ID:
        raise StoreError(f"{path} is some other database; choose a new path for the store.")
    check_format(version, path)
    return int(version) if tables else 0


def migrate(db: sqlite3.Connection, path: Path | None) -> None:
    """Bring the store to the current format, in one transaction."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        for version in range(format_of(db, path) + 1, FORMAT_VERSION + 1):
            for statement in _MIGRATIONS[version]:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {version}")
