"""Runs one read-only query in a process of its own. It imports only the standard library.

SQLite can limit memory only for a whole process, and cannot interrupt one long function call. The
request arrives on standard input and the answer leaves on standard output, both in `marshal` form.
"""

import marshal
import os
import re
import sqlite3
import sys
import threading
from typing import Any

MAX_MEMORY = 128 * 2**20
MAX_TEMPORARY_BYTES = 2**30
MAX_VALUE_BYTES = 16 * 2**20
MAX_ROW_CHARACTERS = 4_000_000
_MAX_ROWS = 100
_MAX_CHARACTERS = 1_000_000  # no further row is added once the result has this many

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
_QUOTED = re.compile(
    r"""(?is)'[^']*'|`[^`]*`|\[.*?]|--[^\n]*|/\*.*?\*/|(?:=|<>|\bLIKE)\s*"[^"]*"(?!")|"((?:[^"]|"")*)\""""
)


def connect(uris: list[str], sheets: bytes, wait: float) -> sqlite3.Connection:
    """Open the files, and after them `sheets`, the serialized database of the CSV files."""
    first, *others = [*uris, ":memory:"] if sheets else uris
    connection = sqlite3.connect(first, timeout=wait, uri=True, isolation_level=None)
    for number, uri in enumerate(others, 2):
        connection.execute(f"ATTACH ? AS db{number}", [uri])
    if sheets:
        connection.deserialize(sheets, name=f"db{len(uris) + 1}" if uris else "main")
    connection.execute("PRAGMA query_only = ON")
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    return connection


def fetch(cursor: sqlite3.Cursor) -> dict[str, Any]:
    if cursor.description is None:
        raise sqlite3.OperationalError("there is no query")
    columns = [column[0] for column in cursor.description]
    rows: list[Any] = []
    size, more = 0, {}
    for row in cursor:
        if len(rows) == _MAX_ROWS or size > _MAX_CHARACTERS:
            more = {"note": "There are more rows. Use COUNT, GROUP BY, WHERE or OFFSET."}
            break
        rows.append([_blob_text(cell) if isinstance(cell, bytes) else cell for cell in row])
        if (length := sum(len(str(cell)) for cell in rows[-1])) > MAX_ROW_CHARACTERS:
            raise sqlite3.DataError("row too big")
        size += length
    return {"columns": columns, **more, "rows": rows, "row_count": len(rows)}


def _blob_text(blob: bytes) -> str:
    try:
        return blob.decode()
    except UnicodeDecodeError:
        return f"<{len(blob)} bytes of binary data>"


def _strict(sql: str) -> str:
    """SQLite takes a misspelt name in double quotes for a string, in silence. Not in backticks."""

    def requote(found: re.Match[str]) -> str:
        return "`" + found[1].replace('""', '"').replace("`", "``") + "`" if found[1] else found[0]

    return _QUOTED.sub(requote, sql)


def _answer(sql: str, uris: list[str], sheets: bytes, seconds: float) -> dict[str, Any]:
    """Return `found` with the columns that were `read`, or else `error`."""
    refused, read = [], set()

    def authorize(action: int, subject: str | None, column: str | None, *_: str | None) -> int:
        read.update([(str(subject).lower(), column), (str(subject).lower(), "")])
        if action in _READING:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_PRAGMA and str(subject).lower() in _INSPECTING:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master":
            return sqlite3.SQLITE_IGNORE  # SQLite asks this when it opens a virtual table
        refused.append(action)
        return sqlite3.SQLITE_DENY

    watchdog = threading.Timer(seconds + 1, os._exit, [1])  # in case the parent has been killed
    watchdog.daemon = True
    watchdog.start()
    if sys.platform != "win32":
        import resource

        if not 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] <= MAX_TEMPORARY_BYTES:
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_TEMPORARY_BYTES, MAX_TEMPORARY_BYTES))
    try:
        connection = connect(uris, sheets, seconds / 2)
        connection.execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY + len(sheets)}")
        connection.set_authorizer(authorize)
        return {"found": fetch(connection.execute(_strict(sql))), "read": read}
    except MemoryError:
        return {"error": "out of memory"}
    except (sqlite3.Error, ValueError) as error:
        return {"error": "not authorized" if refused else str(error)[:500]}


if __name__ == "__main__":
    sys.stdout.buffer.write(marshal.dumps(_answer(*marshal.loads(sys.stdin.buffer.read()))))
