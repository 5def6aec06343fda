"""A database's tables in words for a model: in the tool's description, and after a mistake."""

import difflib
import functools
import re
import sqlite3
from contextlib import closing, suppress

from ...contracts.tools import ToolError, ToolErrorCode

_SCHEMA_BUDGET = 1_500  # characters

Tables = dict[str, list[str]]


def explain(error: sqlite3.Error, sql: str, connection: sqlite3.Connection) -> ToolError:
    message, advice = str(error), "Correct the SQL and call again."
    if "is locked" in message:
        advice = "Another program is writing to it. Try again."
        return ToolError(ToolErrorCode.TIMEOUT, message, suggestion=advice, retryable=True)
    if message.startswith(("no such column", "ambiguous column")):
        tables = tables_in(connection)
        column = message.rpartition(": ")[2].rpartition(".")[2].strip('"').lower()
        named = {k: v for k, v in tables.items() if k.strip('"').lower() in sql.lower()}
        owners = {k: v for k, v in tables.items() if column in (c.strip('"').lower() for c in v)}
        shown = named | owners or tables
        if len(str(shown)) > _SCHEMA_BUDGET:
            shown = {k: difflib.get_close_matches(column, v, 20, 0) for k, v in shown.items()}
        advice = f"Use these columns: {listing_of(shown)}"
        advice += ". Put text values in single quotes." if '"' in sql else ""
    elif message.startswith("no such table"):
        names = {name.lower(): name for name in tables_in(connection)}
        near = difflib.get_close_matches(message.rpartition(": ")[2].lower(), names, 20, 0)
        advice = f"Use these tables: {', '.join(names[name] for name in near)}"
    if message.startswith("no such") and (mended := _mended(sql, message, tables_in(connection))):
        advice += f"\nPerhaps you meant: {mended}"
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)


def _mended(sql: str, message: str, tables: Tables) -> str:
    """The query with the unknown name's near match. A small model can copy, but seldom corrects."""
    wrong = message.rpartition(": ")[2].rpartition(".")[2]
    columns = (c for name, own in tables.items() if name.lower() in sql.lower() for c in own)
    known = {n.lower(): n for n in (tables if message.startswith("no such table") else columns)}
    near = difflib.get_close_matches(wrong.lower(), known, 1, 0.8)
    if not near or near[0] == wrong.lower() or len(sql) > 500:
        return ""
    return re.sub(rf"('[^']*')|\b{re.escape(wrong)}\b", lambda m: m[1] or known[near[0]], sql)


def tables_in(connection: sqlite3.Connection) -> Tables:
    """Tables and views with their columns, each name as it must be written in a query."""
    tables: Tables = {}
    for _, schema, _ in connection.execute("PRAGMA database_list").fetchall():
        for (name,) in connection.execute(
            f"SELECT name FROM {schema}.sqlite_master WHERE type IN ('table', 'view') "
            "AND name NOT GLOB 'sqlite_*' ORDER BY name"
        ).fetchall():
            sql = "SELECT name FROM pragma_table_xinfo(?, ?) WHERE hidden != 1"
            try:
                columns = [_quoted(column) for (column,) in connection.execute(sql, [name, schema])]
            except sqlite3.OperationalError:  # a broken view, or a table that needs an extension
                continue
            shadowed = schema != "main" and _quoted(name).lower() in map(str.lower, tables)
            tables[f"{schema}." * shadowed + _quoted(name)] = columns
    return tables


@functools.lru_cache(4096)
def _quoted(name: str) -> str:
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
