"""Runs one read-only query in a process of its own. It imports only the standard library.

SQLite can limit memory only for a whole process, and cannot interrupt one long function call. The
request arrives on standard input and the answer leaves on standard output, both in `marshal` form.
"""

import csv
import io
import marshal
import math
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Iterator
from typing import Any

MAX_MEMORY = 128 * 2**20
MAX_TEMPORARY_BYTES = 2**30
MAX_VALUE_BYTES = 16 * 2**20
MAX_ROW_CHARACTERS = 4_000_000
MAX_SAVED_BYTES = 32 * 2**20
MAX_SHEET_ROWS = 1_048_575  # Excel's limits, as is the next
MAX_SHEET_CELL = 32_767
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
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+][\d.,]*%?")
_NOT_IN_XML = re.compile(r"[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_OPEN_XML = "http://schemas.openxmlformats.org"
_SHEET_XML = f'xmlns="{_OPEN_XML}/spreadsheetml/2006/main"'
_SHEET_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_LINK = (
    f'<Relationships xmlns="{_OPEN_XML}/package/2006/relationships"><Relationship Id="rId1" '
    f'Type="{_OPEN_XML}/officeDocument/2006/relationships/%s" Target="%s"/></Relationships>'
)
_WORKBOOK_PARTS = {
    "[Content_Types].xml": f'<Types xmlns="{_OPEN_XML}/package/2006/content-types"><Default '
    'Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    '<Default Extension="xml" ContentType="application/xml"/>'
    f'<Override PartName="/xl/workbook.xml" ContentType="{_SHEET_TYPE}.sheet.main+xml"/>'
    f'<Override PartName="/xl/worksheets/sheet1.xml" ContentType="{_SHEET_TYPE}.worksheet+xml"/>'
    "</Types>",
    "_rels/.rels": _LINK % ("officeDocument", "xl/workbook.xml"),
    "xl/_rels/workbook.xml.rels": _LINK % ("worksheet", "worksheets/sheet1.xml"),
    "xl/workbook.xml": f'<workbook {_SHEET_XML} xmlns:r="{_OPEN_XML}/officeDocument/2006/'
    'relationships"><sheets><sheet name="Sheet1" sheetId="1" r:id="rId1"/></sheets></workbook>',
}


def connect(uris: list[str], wait: float) -> sqlite3.Connection:
    first, *others = uris or [":memory:"]
    connection = sqlite3.connect(first, timeout=wait, uri=True, isolation_level=None)
    for number, uri in enumerate(others, 2):
        connection.execute(f"ATTACH ? AS db{number}", [uri])
    connection.execute("PRAGMA query_only = ON")
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    return connection


def fetch(cursor: sqlite3.Cursor, all_of: int = 0) -> dict[str, Any]:
    """Return the first rows. With `all_of`, return every row, or fail if there are more."""
    if cursor.description is None:
        raise sqlite3.OperationalError("there is no query")
    columns = [column[0] for column in cursor.description]
    rows: list[Any] = []
    size, more = 0, {}
    for row in cursor:
        if all_of and (len(rows) == all_of or size > 1000 * all_of):
            raise sqlite3.DataError("result too big")
        if not all_of and (len(rows) == _MAX_ROWS or size > _MAX_CHARACTERS):
            more = {"note": "There are more rows. Use COUNT, GROUP BY, WHERE or OFFSET."}
            break
        rows.append([_blob_text(cell) if isinstance(cell, bytes) else cell for cell in row])
        if (length := sum(len(str(cell)) for cell in rows[-1])) > MAX_ROW_CHARACTERS:
            raise sqlite3.DataError("row too big")
        size += length
    return {"columns": columns, **more, "rows": rows, "row_count": len(rows)}


def _rounded(cell: Any) -> Any:
    """A sum such as 0.30000000000000004, without its rounding error."""
    if isinstance(cell, float) and not cell.is_integer():
        short = float(f"{cell:.13g}")
        return short if short == float(f"{cell:.15g}") else cell
    return cell


def _blob_text(blob: bytes) -> str:
    try:
        return blob.decode()
    except UnicodeDecodeError:
        return f"<{len(blob)} bytes of binary data>"


def _export(cursor: sqlite3.Cursor, suffix: str) -> dict[str, Any]:
    """The whole result as the `file` that the suffix names, with its first rows."""
    if cursor.description is None:
        raise sqlite3.OperationalError("there is no query")
    columns = [column[0] for column in cursor.description]
    found: dict[str, Any] = {"columns": columns, "rows": [], "row_count": 0}
    file = io.BytesIO()

    def rows() -> Iterator[list[Any]]:
        yield columns
        for row in cursor:
            if file.tell() > MAX_SAVED_BYTES:
                raise sqlite3.DataError("file too big")
            cells = [_blob_text(cell) if isinstance(cell, bytes) else cell for cell in row]
            found["row_count"] += 1
            if found["row_count"] <= 10:
                found["rows"].append([c[:100] if isinstance(c, str) else c for c in cells])
            yield cells

    warning = _write_workbook(rows(), file) if suffix == ".xlsx" else _write_csv(rows(), file)
    if file.tell() > MAX_SAVED_BYTES:
        raise sqlite3.DataError("file too big")
    return found | {"file": file.getvalue(), "warning": warning}


def _write_csv(rows: Iterator[list[Any]], file: io.BytesIO) -> str:
    """Excel needs the byte order mark to read UTF-8. Return what Excel would still get wrong."""
    text, warnings = io.TextIOWrapper(file, "utf-8-sig", newline=""), dict[str, None]()
    writer = csv.writer(text)
    for row in rows:
        for n, cell in enumerate(row):
            if (
                isinstance(cell, str)
                and _FORMULA.match(cell)
                and not _SIGNED_NUMBER.fullmatch(cell)
            ):
                row[n] = f"'{cell}"
                warnings["Text that would run as a formula has ' before it."] = None
            elif not isinstance(cell, float) and re.fullmatch(r"0\d+|\d{16,}|\+\d+", str(cell)):
                warnings["Excel changes codes such as 007 in a CSV file. .xlsx keeps them."] = None
        writer.writerow(row)
    text.detach()
    return " ".join(warnings)


def _write_workbook(rows: Iterator[list[Any]], file: io.BytesIO) -> str:
    """The parts carry no time, so that the same result always gives the same bytes."""
    import zipfile

    with zipfile.ZipFile(file, "w") as package:
        for name, xml in _WORKBOOK_PARTS.items():
            package.writestr(zipfile.ZipInfo(name), xml)
        part = zipfile.ZipInfo("xl/worksheets/sheet1.xml")
        part.compress_type = zipfile.ZIP_DEFLATED
        with package.open(part, "w") as sheet:
            sheet.write(f'<worksheet {_SHEET_XML}><cols><col min="1" max="500" '.encode())
            sheet.write(b'width="16" customWidth="1"/></cols><sheetData>')
            for number, row in enumerate(rows, 1):
                if number > MAX_SHEET_ROWS + 1:
                    raise sqlite3.DataError("sheet too big")
                cells = (_cell(f"{_letters(n)}{number}", value) for n, value in enumerate(row))
                sheet.write(f'<row r="{number}">{"".join(cells)}</row>'.encode())
            sheet.write(b"</sheetData></worksheet>")
    return ""


def _letters(column: int) -> str:
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def _cell(place: str, value: Any) -> str:
    """Text is stored as text, so it is never a formula. So is an integer that Excel would round."""
    if value is None:
        return ""
    if (type(value) is int and abs(value) < 1e15) or (
        type(value) is float and math.isfinite(value)
    ):
        return f'<c r="{place}"><v>{value!r}</v></c>'
    if len(text := str(value)) > MAX_SHEET_CELL:
        raise sqlite3.DataError("sheet too big")
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'


def _strict(sql: str) -> str:
    """SQLite takes a misspelt name in double quotes for a string, in silence. Not in backticks."""

    def requote(found: re.Match[str]) -> str:
        return "`" + found[1].replace('""', '"').replace("`", "``") + "`" if found[1] else found[0]

    return _QUOTED.sub(requote, sql)


def _answer(sql: str, uris: list[str], suffix: str, seconds: float, all_of: int) -> dict[str, Any]:
    """Return `found` with the columns that were `read`, or else `error`. A suffix exports."""
    refused, read, functions = [], set(), set()

    def authorize(action: int, subject: str | None, column: str | None, *_: str | None) -> int:
        read.update([(str(subject).lower(), column), (str(subject).lower(), "")])
        if action == sqlite3.SQLITE_FUNCTION:
            functions.add(str(column).lower())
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
        connection = connect(uris, seconds / 2)
        connection.execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY}")
        connection.set_authorizer(authorize)
        cursor = connection.execute(_strict(sql))
        if functions & {"sum", "total", "avg"}:
            cursor.row_factory = lambda _, row: tuple(map(_rounded, row))
        return {"found": _export(cursor, suffix) if suffix else fetch(cursor, all_of), "read": read}
    except MemoryError:
        return {"error": "out of memory"}
    except (sqlite3.Error, ValueError) as error:
        return {"error": "not authorized" if refused else str(error)[:500]}


if __name__ == "__main__":
    sys.stdout.buffer.write(marshal.dumps(_answer(*marshal.loads(sys.stdin.buffer.read()))))
