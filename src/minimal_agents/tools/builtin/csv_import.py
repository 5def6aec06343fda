"""A CSV or TSV file, as people save it, as a SQLite table."""

import csv
import io
import re
import sqlite3
from collections import Counter
from itertools import islice
from pathlib import Path

from .csv_values import decimal_mark, is_value, read_column
from .encoding import decode

_MAX_BYTES = 32 * 2**20
_MAX_COLUMNS = 500
_SAMPLE = 200  # rows
_FENCE = re.compile(r"\A```\w*|(?<=\n)```\s*\Z")
_UNIT = re.compile(r"[-$€£¥%元]|[(\[（]\D{1,8}[)\]）]")
_TOTAL = re.compile(
    r"(?i)((grand |sub-? ?)?totals?|sum|summe|gesamt|[合总小共] *计|总和|汇总)( *\(.*\))? *[:：]?"
)

Row = tuple[int, list[str]]  # with its line
Notes = dict[tuple[str, str], str]  # by table and column; "" stands for the whole table


def import_csv(path: Path, connection: sqlite3.Connection) -> Notes:
    """Add the table, and return all that was left out or is in doubt. Raises `ValueError`."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB. Import it into a SQLite file first")
    if not (decoded := decode(path.read_bytes())):
        raise ValueError("it is not text. Save it as CSV")
    rows, delimiter = _rows(_FENCE.sub("", decoded[0].replace("\xa0", " ")))
    header, rows, remarks = _body(rows, delimiter)
    if "\ufffd" in decoded[0]:
        remarks.append("Damaged characters appear as \ufffd.")
    used = {n for row in (header, *(r for _, r in rows)) for n, cell in enumerate(row) if cell}
    if len(used) > _MAX_COLUMNS:
        raise ValueError(f"it has over {_MAX_COLUMNS} columns. Remove some")
    taken = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
    table = _unique(re.sub(r"\W+", "_", path.stem).strip("_") or "data", taken)
    mark = decimal_mark(cell for _, row in rows[:_SAMPLE] for cell in row)
    notes, names, declared, columns = {(table, ""): " ".join(remarks)}, [""], [], []
    for n in sorted(used):
        name = _unique(" ".join(header[n].split()) or f"column_{n + 1}", names)
        lines: dict[str, int] = {}
        for line, row in rows:
            lines.setdefault(row[n], line)
        lines.pop("", None)
        values, notes[table, name] = read_column(lines, mark, delimiter)
        if re.search(r"(?i)(\b|_)date\b|日期", name) and all(
            len(c) == 5 and c.isdigit() for c in lines
        ):
            notes[table, name] += " may count days: date('1899-12-30', n || ' days') converts them."
        kinds = set(map(type, values.values()))
        kind = "REAL" if float in kinds else "INTEGER" if int in kinds else "TEXT"
        names.append(name)
        declared.append('"{}" {}'.format(name.replace('"', '""'), kind))
        columns.append([values.get(row[n], row[n] or None) for _, row in rows])
    connection.execute(f'CREATE TABLE "{table}" ({", ".join(declared)})')
    insert = f'INSERT INTO "{table}" VALUES ({", ".join("?" * len(columns))})'
    connection.executemany(insert, zip(*columns, strict=True))
    connection.commit()
    return {key: note.strip() for key, note in notes.items() if note}


def _rows(text: str) -> tuple[list[Row], str]:
    def agreement(delimiter: str) -> tuple[int, bool]:
        sample = csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=delimiter)
        widths = Counter(len(row) for row in islice(sample, _SAMPLE) if len(row) > 1)
        return max(widths.values(), default=0), delimiter != ","  # commas also occur in values

    declared = re.match(r'(?i)"?sep=(.)"?(?=[\r\n])', text)
    delimiter = declared[1] if declared else max("\t;|,", key=agreement)
    text = text[declared.end() if declared else 0 :].rstrip("\x1a")
    start = text[:10_000].split() or [""]
    if not declared and delimiter == "," and "," not in start[0] and all(map(is_value, start[1:])):
        delimiter = "\t" if len(start) > 1 else ","  # one column, with commas in its numbers
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((line, cells))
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
    fuller = _filled(first) < _filled(second) and not any(map(is_value, second))
    at += fuller and any(map(is_value, third))  # a title of several cells
    header, remarks = rows[at][1], []
    dropped, short, doubtful = rows[:at], [], []
    body: list[Row] = []
    if any(is_value(cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in header) and (
        all(
            is_value(a) == is_value(b)
            for _, r in rows[at : at + 5]
            for a, b in zip(header, r, strict=False)
        )
    ):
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
        units = not body and width > 1 and all(map(_UNIT.fullmatch, [label, *rest]))
        if (
            units
            or row == header
            or (total and all(is_value(cell) or cell == "-" for cell in rest))
        ):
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
