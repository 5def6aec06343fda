"""Imports a CSV or TSV file as a SQLite table: finds its header, numbers and dates."""

import csv
import io
import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

from ....decoding import decode

_MAX_BYTES = 32 * 2**20
_MAX_COLUMNS = 500
_MAX_ROWS = 2_000_000
_MAX_CELLS = 20_000_000  # with the empty ones that fill short rows
_SAMPLE = 200  # rows
_FENCE = re.compile(r"\A```\w*|(?<=\n)```\s*\Z")
_UNIT_CELL = re.compile(r"[-$€£¥%元]|[(\[（]\D{1,8}[)\]）]")
_TOTAL = re.compile(
    r"(?i)((grand |sub-? ?)?totals?|sum|summe|gesamt|[合总小共] *计|总和|汇总)( *\(.*\))? *[:：]?"
)

Row = tuple[int, list[str]]  # with its line
Remarks = dict[tuple[str, str], str]  # by table and column; "" stands for the whole table

_UNIT = r"(?:US|R|HK|[AC])?\$|[€£¥₹₩%元]|USD|EUR|GBP|CNY|RMB|JPY|CHF"
_AMOUNT = re.compile(rf"([-+]?) ?({_UNIT})? ?([-+]?)([\d.,' ]+?(?:[eE][-+]?\d+)?) ?({_UNIT})?(-?)")
_DIGITS = {
    mark: re.compile(
        rf"(?=\D?\d)(\d*|[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}})"
        rf"([{mark}]\d+)?([eE][-+]?\d{{1,2}})?"
    )
    for mark, group in (".,", ",.")
}
_CODE = re.compile(r"0\d+|\d{16,}|\+\d{8,}")  # as numbers, these would lose characters
_DATE = re.compile(r"(\d{4}|\d\d?)[-/.年](\d\d?)[-/.月](\d{4}|\d\d?)日?([ T]\d.*)?")
_MISSING = {"-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "无"}


def import_csv(path: Path, connection: sqlite3.Connection) -> Remarks:
    """Add the table, and return all that was left out or is in doubt. Raises `ValueError`."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB. Import it into a SQLite file first")
    if not (decoded := decode(path.read_bytes())):
        raise ValueError("it is not text. Save it as CSV")
    rows, delimiter = _rows(_FENCE.sub("", decoded.text.replace("\xa0", " ")))
    header, rows, remarks = _body(rows, delimiter)
    remarks.append(decoded.notice.strip())
    if "\ufffd" in decoded.text:
        remarks.append("Damaged characters appear as \ufffd.")
    used = {n for row in (header, *(r for _, r in rows)) for n, cell in enumerate(row) if cell}
    if len(used) > _MAX_COLUMNS:
        raise ValueError(f"it has over {_MAX_COLUMNS} columns. Remove some")
    taken = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
    table = _unique(re.sub(r"\W+", "_", path.stem).strip("_") or "data", taken)
    mark = _decimal_mark(cell for _, row in rows[:_SAMPLE] for cell in row)
    found, names, declared, columns = {(table, ""): " ".join(remarks)}, [""], [], []
    for n in sorted(used):
        name = _unique(" ".join(header[n].split()) or f"column_{n + 1}", names)
        lines: dict[str, int] = {}
        for line, row in rows:
            lines.setdefault(row[n], line)
        lines.pop("", None)
        values, found[table, name] = _read_column(lines, mark, delimiter)
        if re.search(r"(?i)(\b|_)date\b|日期", name) and all(
            len(c) == 5 and c.isdigit() for c in lines
        ):
            found[table, name] += " may count days: date('1899-12-30', n || ' days') converts them."
        kinds = set(map(type, values.values()))
        kind = "REAL" if float in kinds else "INTEGER" if int in kinds else "TEXT"
        names.append(name)
        declared.append('"{}" {}'.format(name.replace('"', '""'), kind))
        columns.append([values.get(row[n], row[n] or None) for _, row in rows])
    connection.execute(f'CREATE TABLE "{table}" ({", ".join(declared)})')
    insert = f'INSERT INTO "{table}" VALUES ({", ".join("?" * len(columns))})'
    connection.executemany(insert, zip(*columns, strict=True))
    connection.commit()
    return {key: remark.strip() for key, remark in found.items() if remark}


def _rows(text: str) -> tuple[list[Row], str]:
    def agreement(delimiter: str) -> tuple[int, bool]:
        sample = csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=delimiter)
        widths = Counter(len(row) for row in islice(sample, _SAMPLE) if len(row) > 1)
        return max(widths.values(), default=0), delimiter != ","  # commas also occur in values

    declared = re.match(r'(?i)"?sep=(.)"?(?=[\r\n])', text)
    delimiter = declared[1] if declared else max("\t;|,", key=agreement)
    text = text[declared.end() if declared else 0 :].rstrip("\x1a")
    start = text[:10_000].split() or [""]
    if not declared and delimiter == "," and "," not in start[0] and all(map(_is_value, start[1:])):
        delimiter = "\t" if len(start) > 1 else ","  # one column, with commas in its numbers
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((line, cells))
            if len(rows) > _MAX_ROWS:
                raise ValueError(f"it has over {_MAX_ROWS:,} rows. Import it into a SQLite file")
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}. Close each quote, and double inner ones") from None
    if not rows:
        raise ValueError("it is empty. Add a header and rows")
    return rows, delimiter


def _body(rows: list[Row], delimiter: str) -> tuple[list[str], list[Row], list[str]]:
    """The header, the records padded to its width, and remarks on every other line."""
    usual = Counter(_filled(row) for _, row in rows[:_SAMPLE] if _filled(row) > 1).most_common(1)
    width = usual[0][0] if usual else 1
    at = next(
        n
        for n, (_, row) in enumerate(rows)
        if (_filled(row) * 2 > width or (len(row) >= width and not row[0] and row[-1]))
        and not (row[0].endswith(":") and _filled(row) < width)
    )
    first, second, third = ([row for _, row in rows[at : at + 3]] + [[], []])[:3]
    fuller = _filled(first) < _filled(second) and not any(map(_is_value, second))
    at += fuller and any(map(_is_value, third))  # a title of several cells
    header, remarks = rows[at][1], []
    if len(header) * len(rows) > _MAX_CELLS:
        raise ValueError(f"it has over {_MAX_CELLS:,} cells. Import it into a SQLite file")
    dropped, short, doubtful = rows[:at], [], []
    body: list[Row] = []
    has_values = any(_is_value(cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in header)
    pairs = (pair for _, row in rows[at : at + 5] for pair in zip(header, row, strict=False))
    if has_values and all(_is_value(a) == _is_value(b) for a, b in pairs):
        remarks.append(f"Line {rows[at][0]} holds values, so it was read as a row, not a header.")
        header, at = [""] * len(header), at - 1
    end = len(rows)
    while width > 1 and end > at + 2 and _filled(rows[end - 1][1]) == 1 and rows[end - 1][1][0]:
        end -= 1
    if end < len(rows) and rows[end][0] == rows[end - 1][0] + 1:
        end = len(rows)  # only a blank line tells a footnote from a sparse record
    for line, row in rows[at + 1 : end]:
        label, *rest = filter(None, row)
        total = width > 1 and _TOTAL.fullmatch(label)
        units = not body and width > 1 and all(map(_UNIT_CELL.fullmatch, [label, *rest]))
        is_total = total and all(_is_value(cell) or cell == "-" for cell in rest)
        if units or row == header or is_total:
            dropped.append((line, row))
            continue
        if any(row[len(header) :]):
            raise ValueError(
                f"line {line} has more cells than the header's {len(header)}: {row[-1][:40]!r}. "
                f"Put quotes around values that hold {delimiter!r}, or name the extra column"
            )
        doubtful += [(line, row)] if total else []
        short += [(line, row)] if len(row) < _filled(header) else []
        body.append((line, (row + [""] * len(header))[: len(header)]))
    for what, found in (
        ("Left out as titles, units, totals or footnotes", dropped + rows[end:]),
        ("Kept, but may be totals", doubtful),
        ("Short rows, filled with NULL", short),
    ):
        shown = "; ".join(f"line {n} {' '.join(filter(None, r))[:50]!r}" for n, r in found[:4])
        remarks += [f"{what} ({len(found)}): {shown}."] if found else []
    return header, body, remarks


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _unique(name: str, taken: list[str]) -> str:
    lowered = {other.lower() for other in taken}
    choices = (f"{name}_{n}" if n > 1 else name for n in range(1, len(taken) + 2))
    return next(choice for choice in choices if choice.lower() not in lowered)


def number(cell: str, mark: str) -> tuple[int | float, str] | None:
    """The value and its unit, where `mark` is the decimal mark."""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    found = len(text) < 40 and not _CODE.fullmatch(text) and _AMOUNT.fullmatch(text)
    if not found or not _DIGITS[mark].fullmatch(found[4]):
        return None
    digits = re.sub(rf"[^-+\deE{mark}]", "", found[4]).replace(",", ".")
    value = int(digits) if digits.isdigit() and len(digits) < 19 else float(digits)
    return -value if "-" in found[1] + found[3] + found[6] else value, found[2] or found[5] or ""


def _is_value(cell: str) -> bool:
    return bool(number(cell, ".") or number(cell, ",") or _DATE.fullmatch(cell))


def _decimal_mark(cells: Iterable[str]) -> str:
    """The mark that these cells prove, or "" where they prove neither or both."""
    marks = set()
    for cell in cells:
        point, comma = number(cell, "."), number(cell, ",")
        if point and (not comma or point[1] in ("$", "£", "¥", "元")):
            marks.add(".")
        elif comma and not point:
            marks.add(",")
    return marks.pop() if len(marks) == 1 else ""


def _read_column(lines: dict[str, int], mark: str, delimiter: str) -> tuple[dict[str, Any], str]:
    """New values for the distinct cells, each given with its line, and what a reader must know."""
    cells = [cell for cell in lines if cell.lower() not in _MISSING]
    gaps = dict.fromkeys(sorted(lines.keys() - set(cells)))

    def unparsed(cell: str, why: str) -> tuple[dict[str, Any], str]:
        return {}, f"is TEXT, unfit to add or sort: {cell[:40]!r} (line {lines[cell]}) {why}"

    if cells and all(map(_DATE.fullmatch, cells)):
        readings = [
            d for order in (0, 1) if all((d := {c: _date(c, order) for c in cells}).values())
        ]
        if readings and readings[0] == readings[-1]:
            return readings[0] | gaps, ""
        return unparsed(cells[0], "and the other dates have no certain order of day and month.")
    if sum(map(_is_value, cells[:200])) * 2 < len(cells[:200]) or not cells:
        spellings: dict[str, str] = {}
        for cell in cells:
            key = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
            if (other := spellings.setdefault(key, cell)) != cell:
                return {}, f"has both {other[:40]!r} and {cell[:40]!r}, which SQL counts apart."
        return {}, ""
    if any(map(_CODE.fullmatch, cells)):
        return {}, "is TEXT, to keep its leading zeros or long codes."
    mark, remark = _decimal_mark(c for c in cells if "." in c or "," in c) or mark, ""
    if not mark and (odd := next((c for c in cells if "." in c or "," in c), "")):
        if _is_value(odd) and ("," in odd or delimiter == ";"):
            return unparsed(
                odd, "may have a decimal or a thousands mark. Ask which, then use REPLACE."
            )
        remark = f"has {odd!r}, whose point was read as a decimal point. "
    numbers = {}
    for cell in cells:
        if not (found := number(cell, mark or ".")):
            return unparsed(cell, "is not a number like the others. Filter it out, then use CAST.")
        numbers[cell] = found
    units = {unit: cell for cell, (_, unit) in numbers.items()}
    if len(units.keys() - {""}) > 1 or units.keys() == {"", "%"}:
        return unparsed(list(units.values())[-1], "has another unit than the others.")
    remark += f"is in {max(units)}. " if max(units) else ""
    remark += f"has NULL for {', '.join(gaps)}." if gaps else ""
    return {cell: value for cell, (value, _) in numbers.items()} | gaps, remark.strip()


def _date(cell: str, month_first: int) -> str | None:
    first, second, third, time = _DATE.findall(cell)[0]
    if len(first) == 4:
        parts = first, second, third
    else:
        parts = (third, first, second) if month_first else (third, second, first)
    try:
        return f"{date(*map(int, parts))}{time}" if len(parts[0]) == 4 else None
    except ValueError:
        return None
