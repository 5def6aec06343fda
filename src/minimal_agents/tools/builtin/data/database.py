"""Read-only SQL on SQLite files, CSV files and workbooks."""

import difflib
import functools
import marshal
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ....contracts.errors import ConfigError
from ....contracts.scripts import MOST_FOR_A_SCRIPT, for_script
from ....contracts.text import as_text
from ....contracts.tools import ToolError, ToolErrorCode, ToolExample
from ...base import Tool
from ...function import tool
from ..files.documents import kind_of
from ..store_files import belongs_to_store
from . import query_process
from .csv_import import CSV_SUFFIXES
from .table_cache import Imported, Source, imported
from .table_import import Table

IMPORT_SECONDS = 1_200.0  # a call's time limit, which covers reading the largest CSV file again
_MAX_DATABASES = 11  # SQLite's limit on one connection
_MAX_SQL = 100_000  # characters
_SECONDS = 10.0
_EXAMPLE_SECONDS = 0.2
_PURPOSE = "Answer any question about this data with a SQLite SELECT."

_OVER_A_LIMIT = {  # by SQLite's message
    "out of memory": f"The query needs over {query_process.MAX_MEMORY >> 20} MiB of memory.",
    "string or blob too big": f"A value is over {query_process.MAX_VALUE_BYTES >> 20} MiB.",
    "row too big": f"A row has over {query_process.MAX_ROW_CHARACTERS:,} characters.",
    "disk I/O error": "The disk failed, or the query needs a temporary file of over "
    f"{query_process.MAX_TEMPORARY_BYTES >> 30} GiB.",
    "file too big": f"The file would be over {query_process.MAX_SAVED_BYTES >> 20} MiB.",
    "result too big": f"The result has more than {MOST_FOR_A_SCRIPT:,} rows, or 10 MB.",
    "sheet too big": f"A sheet holds {query_process.MAX_SHEET_ROWS:,} rows, and "
    f"{query_process.MAX_SHEET_CELL:,} characters in a cell. A .csv file holds more.",
}
_EXAMPLE = ToolExample(
    {
        "sql": "SELECT shop.name, COUNT(*) FROM kite JOIN shop ON shop.id = kite.shop_id "
        "WHERE kite.colour = 'red' GROUP BY shop.id ORDER BY COUNT(*) DESC LIMIT 1"
    },
    task="Which shop has the most red kites?",
    result='{"columns": ["name", "COUNT(*)"], "rows": [["Breeze", 8]], "row_count": 1}',
    answer="Breeze, with 8.",
    thoughts=(
        "The name is in the table shop, and the colour is in kite. I join them on shop_id.",
        "The row has the name and the count.",
    ),
)

_SCHEMA_BUDGET = 1_500  # characters

Tables = dict[str, list[str]]


def database_tool(path: str | Path, *more_paths: str | Path) -> Tool:
    """Make `query_database`, which runs read-only SQL on SQLite files, CSV files and workbooks."""
    return Database([path, *more_paths]).tool


class Database:
    """The files that the user named, as one database. A query may join further ones to them."""

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self._paths = list(dict.fromkeys(Path(p).expanduser().resolve() for p in paths))
        for path in self._paths:
            if not path.is_file():
                raise ConfigError(f"There is no database file at {path}. Check the path.")
        self._sheets = [
            path
            for path in self._paths
            if path.suffix.lower() in CSV_SUFFIXES or kind_of(path) == "workbook"
        ]
        self._files = [path for path in self._paths if path not in self._sheets]
        self._described: tuple[object, Tables] = (None, {})
        self._imported, self._lock = list[Imported](), threading.Lock()
        self.tool = self.query_database
        self._import()
        try:
            self.tables(wait=_SECONDS)
        except (sqlite3.Error, OSError) as error:
            raise ConfigError(
                f"{', '.join(map(str, self._files))} cannot be read as a SQLite database: {error}. "
                "Name a readable SQLite file, or save the data as .csv."
            ) from None
        self.tool.examples = (_EXAMPLE, *self._live_examples())

    @property
    def room(self) -> int:
        """How many further databases a query can join."""
        return _MAX_DATABASES - len(self._files) - bool(self._sheets)

    def _refuse_stores(self) -> None:
        """Checked before each use, since a file can become a store after the tool was made."""
        for path in filter(belongs_to_store, self._paths):
            raise ConfigError(
                f"{path} belongs to a session store, which tools may not read. "
                "Keep the data and the store in separate files."
            )

    def _import(self) -> None:
        self._refuse_stores()
        with self._lock:
            self._imported = [imported([*map(Source, self._sheets)])] if self._sheets else []

    def tables(self, wait: float = 0.05) -> Tables:
        """Called every turn, on the event loop, so it opens the files only after a change."""
        version = _version(self._files), [found.database for found in self._imported]
        if version != self._described[0]:
            # The count may be wrong now, and a new one at each write would spoil prompt caches.
            self.tool.examples = (_EXAMPLE,)
            with closing(self._connect(wait)) as connection:
                self._described = version, _tables_in(connection)
        return self._described[1]

    def _describe(self) -> str:
        return f"{_PURPOSE} Tables: {listing_of(self.tables())}"

    def _live_examples(self) -> list[ToolExample]:
        """A count of a real table. A small model copies an example's names, not the listing's."""
        deadline = time.monotonic() + _EXAMPLE_SECONDS
        try:
            with closing(self._connect(_EXAMPLE_SECONDS)) as connection:
                table = next(iter(_tables_in(connection)))
                connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000)
                sql = f"SELECT COUNT(*) FROM {table}"
                found = query_process.fetch(connection.execute(sql))
        except (sqlite3.Error, StopIteration):
            return []
        records, count = f"{table.lower()} records", found["rows"][0][0]
        task, answer = f"How many {records} are there?", f"There are {count} {records}."
        return [ToolExample({"sql": sql}, task, as_text(found), answer)]

    @tool(
        risk="read", zone="data", description=_describe, examples=[_EXAMPLE], timeout=IMPORT_SECONDS
    )
    def query_database(self, sql: str) -> dict[str, Any]:
        return self.query(sql, _SECONDS)

    def query(
        self, sql: str, seconds: float, further: Sequence[Imported] = (), suffix: str = ""
    ) -> dict[str, Any]:
        """Run a query. With the suffix .csv or .xlsx, the result holds all its rows as a `file`."""
        if len(sql) > _MAX_SQL:
            message = f"The query has {len(sql):,} characters, over the limit of {_MAX_SQL:,}."
            raise ToolError(ToolErrorCode.INVALID_PARAM, message)
        self._import()
        answer = _run_query(sql, self._uris(further), suffix, seconds)
        if error := answer.get("error"):
            if error == "not authorized":
                message = "The database is read-only. Only SELECT and WITH queries run."
                raise ToolError(ToolErrorCode.PERMISSION_DENIED, message)
            if limit := _OVER_A_LIMIT.get(error):
                advice = "Select less at once: fewer rows or columns, or substr() of long values."
                raise ToolError(ToolErrorCode.INVALID_PARAM, limit, suggestion=advice)
            with closing(self._connect(_SECONDS / 2, further)) as connection:
                raise _explain(error, sql, connection)
        remarks = [
            remark
            for source in (*self._imported, *further)
            for table in source.tables
            for column, remark in remarks_of(table).items()
            if (table.name.lower(), column) in answer["read"]
        ]
        found: dict[str, Any] = answer["found"]
        return {"file_notes": remarks, **found} if remarks else found

    def _uris(self, further: Sequence[Imported]) -> list[str]:
        cached = (found.database for found in (*self._imported, *further))
        return [*map(_uri, self._files), *(f"{path.as_uri()}?mode=ro" for path in cached)]

    def _connect(self, wait: float, further: Sequence[Imported] = ()) -> sqlite3.Connection:
        self._refuse_stores()
        return query_process.connect(self._uris(further), wait)


def remarks_of(table: Table) -> dict[str, str]:
    """What was left out or is in doubt, as sentences, by column. "" stands for the whole table."""
    return {
        column: f"{table.name}.{column} {remark}" if column else f"{table.name}: {remark}"
        for column, remark in table.remarks.items()
        if remark
    }


def _run_query(sql: str, uris: list[str], suffix: str, seconds: float) -> Any:
    line = [sys.executable, "-I", "-S", query_process.__file__]
    request = marshal.dumps((sql, uris, suffix, seconds, MOST_FOR_A_SCRIPT * for_script.get()))
    try:
        done = subprocess.run(line, input=request, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        message = f"The query ran for over {seconds:g} seconds."
        raise ToolError(ToolErrorCode.TIMEOUT, message) from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()[-300:]
        message = f"The query's process ended with code {done.returncode}. {cause}"
        raise ToolError(ToolErrorCode.EXECUTION_ERROR, message.strip())
    return marshal.loads(done.stdout)


def _version(paths: list[Path]) -> object:
    files = [file for path in paths for file in (path, f"{path}-wal") if os.path.exists(file)]
    return [(s.st_mtime_ns, s.st_size) for s in map(os.stat, files) if s.st_size] or bool(paths)


def _uri(path: Path) -> str:
    if not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal"):
        with path.open("rb") as file:
            if file.read(19)[18:] == b"\2":  # WAL mode, whose side files cannot be made here
                return f"{path.as_uri()}?mode=ro&immutable=1"
    return f"{path.as_uri()}?mode=ro"


def _explain(message: str, sql: str, connection: sqlite3.Connection) -> ToolError:
    advice = "Correct the SQL and call again."
    if "is locked" in message:
        advice = "Another program is writing to it. Try again."
        return ToolError(ToolErrorCode.TIMEOUT, message, suggestion=advice, retryable=True)
    if message.startswith(("no such column", "ambiguous column")):
        tables = _tables_in(connection)
        column = message.rpartition(": ")[2].rpartition(".")[2].strip('"').lower()
        named = {k: v for k, v in tables.items() if k.strip('"').lower() in sql.lower()}
        owners = {k: v for k, v in tables.items() if column in (c.strip('"').lower() for c in v)}
        shown = named | owners or tables
        if len(str(shown)) > _SCHEMA_BUDGET:
            shown = {k: difflib.get_close_matches(column, v, 20, 0) for k, v in shown.items()}
        advice = f"Use these columns: {listing_of(shown)}"
        advice += ". Put text values in single quotes." if '"' in sql else ""
    elif message.startswith("no such table"):
        names = {name.lower(): name for name in _tables_in(connection)}
        near = difflib.get_close_matches(message.rpartition(": ")[2].lower(), names, 20, 0)
        advice = f"Use these tables: {', '.join(names[name] for name in near)}"
    if message.startswith("no such") and (
        fixed := _corrected(sql, message, _tables_in(connection))
    ):
        advice += f"\nPerhaps you meant: {fixed}"
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)


def _corrected(sql: str, message: str, tables: Tables) -> str:
    """The query with the unknown name's near match. A small model can copy, but seldom corrects."""
    wrong = message.rpartition(": ")[2].rpartition(".")[2]
    columns = (c for name, own in tables.items() if name.lower() in sql.lower() for c in own)
    known = {n.lower(): n for n in (tables if message.startswith("no such table") else columns)}
    near = difflib.get_close_matches(wrong.lower(), known, 1, 0.8)
    if not near or near[0] == wrong.lower() or len(sql) > 500:
        return ""
    return re.sub(rf"('[^']*')|\b{re.escape(wrong)}\b", lambda m: m[1] or known[near[0]], sql)


def _tables_in(connection: sqlite3.Connection) -> Tables:
    """Tables and views with their columns, each name as it must be written in a query."""
    tables: Tables = {}
    for _, schema, _ in connection.execute("PRAGMA database_list").fetchall():
        for (name,) in connection.execute(
            f"SELECT name FROM {schema}.sqlite_master WHERE type IN ('table', 'view') "
            "AND name NOT GLOB 'sqlite_*' ORDER BY name"
        ).fetchall():
            sql = "SELECT name FROM pragma_table_xinfo(?, ?) WHERE hidden != 1"
            try:
                columns = [
                    quoted_name(column) for (column,) in connection.execute(sql, [name, schema])
                ]
            except sqlite3.OperationalError:  # a broken view, or a table that needs an extension
                continue
            shadowed = schema != "main" and quoted_name(name).lower() in map(str.lower, tables)
            tables[f"{schema}." * shadowed + quoted_name(name)] = columns
    return tables


@functools.lru_cache(4096)
def quoted_name(name: str) -> str:
    """SQLite itself says whether a name is a keyword."""
    quoted = '"' + name.replace('"', '""') + '"'
    if name.isidentifier():
        with suppress(sqlite3.Error), closing(sqlite3.connect(":memory:")) as probe:
            if probe.execute(f"SELECT {name} FROM (SELECT 7 AS {quoted})").fetchone() == (7,):
                return name
    return quoted


def listing_of(tables: Tables) -> str:
    """Every table with its columns. Over budget, names come first and then what columns fit."""
    entries = {name: f"{name}({', '.join(columns)})" for name, columns in tables.items()}
    if len(whole := "; ".join(entries.values())) <= _SCHEMA_BUDGET:
        return whole or "none"
    budget, shown = _SCHEMA_BUDGET - len("; ".join(tables)), []
    for name, entry in entries.items():
        fits = len(entry) - len(name) <= budget
        budget -= (len(entry) - len(name)) * fits
        shown.append(entry if fits else name)
    text = "; ".join(shown)
    if len(text) > _SCHEMA_BUDGET:
        text = text[:_SCHEMA_BUDGET].rpartition("; ")[0]
        text += f"; ... ({len(tables)} in all: SELECT name FROM sqlite_master)"
    return f"{text}. For columns: SELECT name FROM pragma_table_info('table')"
