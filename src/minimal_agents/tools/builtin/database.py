"""Read-only SQL on a SQLite file."""

import difflib
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from ...contracts.errors import ConfigError
from ...contracts.observation import ToolError, ToolErrorCode, as_text
from ...contracts.tools import ToolExample
from ..base import Tool
from ..function import tool
from ..results import to_plain

_MAX_ROWS = 100
_MAX_CHARACTERS = 1_000_000
_MAX_VALUE_BYTES = 16 * 2**20
_SECONDS = 10.0
_SCHEMA_BUDGET = 1_500
_EXAMPLE_SECONDS = 0.2
_PURPOSE = "Answer any question about this data with a SQLite SELECT."

_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_INSPECTING = {
    "table_info",
    "table_xinfo",
    "table_list",
    "index_list",
    "index_info",
    "foreign_key_list",
    "data_version",  # full-text tables ask for it
}
_EXAMPLE = ToolExample(
    {"sql": "SELECT colour FROM kite GROUP BY colour ORDER BY COUNT(*) DESC LIMIT 1"},
    task="Which colour of kite is the most common?",
    result='{"columns": ["colour"], "rows": [["red"]], "row_count": 1}',
    answer="The most common colour is red.",
)

Tables = dict[str, list[str]]


def database_tool(path: str | Path) -> Tool:
    """`query_database`, whose description lists the file's tables and columns as they are now."""
    database = _Database(path)
    query = database.query_database
    query.examples = (_EXAMPLE, *database.live_examples())
    return query


class _Database:
    def __init__(self, path: str | Path) -> None:
        self._path = Path(path).expanduser().resolve()
        self._described: tuple[object, str] = (None, "")
        if not self._path.is_file():
            raise ConfigError(f"There is no database file at {path}. Check the path.")
        try:
            self._describe(wait=_SECONDS)
        except (sqlite3.Error, OSError) as error:
            raise ConfigError(
                f"{path} cannot be read as a SQLite database: {error}. Name a readable SQLite file."
            ) from None

    def _describe(self, wait: float = 0.05) -> str:
        """Called every turn, on the event loop, so it opens the file only after a change."""
        files = (self._path, f"{self._path}-wal")
        stats = [os.stat(file) for file in files if os.path.exists(file)]
        version = [(stat.st_mtime_ns, stat.st_size) for stat in stats]
        if version != self._described[0]:
            with closing(self._connect(wait)) as connection:
                listing = _listing(_tables(connection))
            self._described = version, f"{_PURPOSE} Tables: {listing}"
        return self._described[1]

    def live_examples(self) -> list[ToolExample]:
        """A count of a real table. A small model copies an example's names, not the listing's."""
        deadline = time.monotonic() + _EXAMPLE_SECONDS
        try:
            with closing(self._connect(_EXAMPLE_SECONDS)) as connection:
                table = next(iter(_tables(connection)))
                connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000)
                sql = f"SELECT COUNT(*) FROM {table}"
                found = _fetch(connection.execute(sql))
        except (sqlite3.Error, StopIteration):
            return []
        records, count = f"{table.lower()} records", found["rows"][0][0]
        task, answer = f"How many {records} are there?", f"There are {count} {records}."
        return [ToolExample({"sql": sql}, task, as_text(found), answer)]

    @tool(risk="read", description=_describe, examples=[_EXAMPLE])
    def query_database(self, sql: str) -> dict[str, Any]:
        refused, deadline = [], time.monotonic() + _SECONDS

        def authorize(action: int, subject: str | None, *_: str | None) -> int:
            if action in _READING:
                return sqlite3.SQLITE_OK
            if action == sqlite3.SQLITE_PRAGMA and str(subject).lower() in _INSPECTING:
                return sqlite3.SQLITE_OK
            if action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master":
                return sqlite3.SQLITE_IGNORE  # SQLite asks this when it opens a virtual table
            refused.append(action)
            return sqlite3.SQLITE_DENY

        with closing(self._connect(_SECONDS / 2)) as connection:
            connection.set_authorizer(authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000)
            try:
                return _fetch(connection.execute(sql))
            except sqlite3.Error as error:
                if refused:
                    message = "The database is read-only. Only SELECT and WITH queries run."
                    raise ToolError(ToolErrorCode.PERMISSION_DENIED, message) from None
                connection.set_progress_handler(None, 0)
                raise _explain(error, sql, connection) from None

    def _connect(self, wait: float) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=ro"
        if not os.access(self._path.parent, os.W_OK) and not os.path.exists(f"{self._path}-wal"):
            with self._path.open("rb") as file:
                if file.read(19)[18:] == b"\2":  # WAL mode, whose side files cannot be made here
                    uri += "&immutable=1"
        connection = sqlite3.connect(uri, timeout=wait, uri=True, isolation_level=None)
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
        return connection


def _fetch(cursor: sqlite3.Cursor) -> dict[str, Any]:
    if cursor.description is None:
        raise sqlite3.OperationalError("there is no query")
    columns = [column[0] for column in cursor.description]
    for name in columns:
        if name.startswith('"') and name.endswith('"') and name.count('"') == 2:
            # SQLite takes a misspelt name in double quotes for a string, in silence.
            raise sqlite3.OperationalError(f"no such column: {name}")
    rows: list[Any] = []
    size, more = 0, {}
    for row in cursor:
        if len(rows) == _MAX_ROWS or size > _MAX_CHARACTERS:
            more = {"note": "There are more rows. Use COUNT, GROUP BY, WHERE or OFFSET."}
            break
        rows.append(to_plain(row))
        size += len(str(rows[-1]))
    return {"columns": columns, **more, "rows": rows, "row_count": len(rows)}


def _explain(error: sqlite3.Error, sql: str, connection: sqlite3.Connection) -> ToolError:
    message, advice = str(error), "Correct the SQL and call again."
    if message == "interrupted":
        return ToolError(ToolErrorCode.TIMEOUT, f"The query ran for over {_SECONDS:g} seconds.")
    if "is locked" in message:
        advice = "Another program is writing to it. Try again."
        return ToolError(ToolErrorCode.TIMEOUT, message, suggestion=advice, retryable=True)
    if message.startswith(("no such column", "ambiguous column")):
        tables = _tables(connection)
        column = message.rpartition(": ")[2].rpartition(".")[2].strip('"').lower()
        named = {k: v for k, v in tables.items() if k.strip('"').lower() in sql.lower()}
        owners = {k: v for k, v in tables.items() if column in (c.strip('"').lower() for c in v)}
        advice = f"Use these columns: {_listing(named | owners or tables)}"
    elif message.startswith("no such table"):
        names = {name.lower(): name for name in _tables(connection)}
        near = difflib.get_close_matches(message.rpartition(": ")[2].lower(), names, 20, 0)
        advice = f"Use these tables: {', '.join(names[name] for name in near)}"
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)


def _tables(connection: sqlite3.Connection) -> Tables:
    """Tables and views with their columns, each name as it must be written in a query."""
    tables = {}
    for (name,) in connection.execute(
        "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') "
        "AND name NOT GLOB 'sqlite_*' ORDER BY name"
    ).fetchall():
        try:
            found = connection.execute(
                "SELECT name FROM pragma_table_xinfo(?) WHERE hidden != 1", [name]
            )
            tables[_quoted(name)] = [_quoted(column) for (column,) in found]
        except sqlite3.OperationalError:  # a broken view, or a table that needs an extension
            continue
    return tables


def _quoted(name: str) -> str:
    common_keyword = name.lower() in ("order", "group", "index", "from", "to", "values", "table")
    return (
        name if name.isidentifier() and not common_keyword else '"' + name.replace('"', '""') + '"'
    )


def _listing(tables: Tables) -> str:
    """Every table with its columns. Over budget, names come first and then what columns fit."""
    entries = {name: f"{name}({', '.join(columns)})" for name, columns in tables.items()}
    if len(whole := "; ".join(entries.values())) <= _SCHEMA_BUDGET:
        return whole or "none"
    room, shown = _SCHEMA_BUDGET - len("; ".join(tables)), []
    for name, entry in entries.items():
        fits = len(entry) - len(name) <= room
        room -= (len(entry) - len(name)) * fits
        shown.append(entry if fits else name)
    text = "; ".join(shown)
    if len(text) > _SCHEMA_BUDGET:
        text = text[:_SCHEMA_BUDGET].rpartition("; ")[0]
        text += f"; ... ({len(tables)} in all: SELECT name FROM sqlite_master)"
    return f"{text}. For columns: SELECT name FROM pragma_table_info('table')"
