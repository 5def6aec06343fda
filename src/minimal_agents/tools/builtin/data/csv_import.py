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
_BALANCE = re.compile(r"(?i)(opening|closing|beginning|ending) balance.*|期[初末]余额")
_MAX_SUMMARY = 30  # rows above the table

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
_DATE = re.compile(
    r"(\d{4}|\d\d?)[-/.年](\d\d?)[-/.月](\d{4}|\d\d?)日?((?:,? +|T|(?<=日))(?:[上下]午 ?)?\d.*)?"
)
_TIME = re.compile(
    r"(?i)(?P<before>[上下]午)? ?(?P<hour>\d\d?)[:时](?P<minute>[0-5]?\d)分?"
    r"(?::?(?P<second>[0-5]?\d)(?P<fraction>[.,]\d+)?秒?)?\s?(?:(?P<after>[AP])\.?M\.?)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?"
)
_NAMED_MONTH = re.compile(
    r"(?i)(\w+,? )?(\d\d?[-. ]+)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-. ]+\d.*"
)
_SIDE = re.compile(r"(?i)(?<=[\d ])(CR|DR)\.?$|^(CR|DR)\.? ")  # credit or debit
_NUMBER_WITH_TEXT = re.compile(r"\D{0,5}\d[\d.,' ]*[.,]\d+\D{0,8}|[-+]?\d+ ?[^\d\s]{1,3}")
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
    start = _table_start(rows)
    summary, rows = rows[:start], rows[start:]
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
    dropped, short, doubtful = summary + rows[:at], [], []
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
        doubtful += [(line, row)] if total or _BALANCE.fullmatch(label) else []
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


def _table_start(rows: list[Row]) -> int:
    """Where the table begins, if a summary block is above it, which may be the longer of the two.

    The table has a header of its own, and is either wider than the block or a list of dates.
    """
    start = 0
    for n in range(1, min(len(rows) - 1, _MAX_SUMMARY + 1)):
        above, (line, row), below = [r for _, r in rows[:n]], rows[n], rows[n + 1][1]
        dated = [any(map(_DATE.fullmatch, r[:1])) for r in above]
        if sum(dated) > 1:
            break  # these are records already
        is_header = _filled(row) > 1 and row not in above and any(map(_is_value, below))
        if not is_header or any(_is_value(cell) or cell.lower() in _MISSING for cell in row):
            continue
        wider = _filled(row) > max(map(_filled, above))
        if line > rows[n - 1][0] + 1:
            has_dates = _DATE.fullmatch(below[0]) and not any(dated)
            start = n if wider or has_dates else start
        elif wider and _filled(below) > max(map(_filled, above)) and _DATE.fullmatch(below[0]):
            start = start if any(dated) else n
    return start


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
    cell = _SIDE.sub("", cell).strip()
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
        if odd := next((c for c in cells if _time(_DATE.findall(c)[0][3]) is None), ""):
            return unparsed(odd, "has a time that SQL cannot read.")
        readings = [
            d for order in (0, 1) if all((d := {c: _date(c, order) for c in cells}).values())
        ]
        if readings and readings[0] == readings[-1]:
            return readings[0] | gaps, ""
        return unparsed(cells[0], "and the other dates have no certain order of day and month.")
    if sum(map(_is_value, cells[:200])) * 2 < len(cells[:200]) or not cells:
        for form, why in (
            (_NUMBER_WITH_TEXT, "is not a plain number. Remove its marks with REPLACE, then CAST."),
            (_NAMED_MONTH, "is a date that SQL cannot read."),
            (_TIME, "is a time, but not as HH:MM."),
        ):
            alike = [cell for cell in cells[:200] if form.fullmatch(cell)]
            odd = next((c for c in alike if not re.fullmatch(r"\d\d:\d\d[:.\d]*", c)), "")
            if odd and len(alike) * 2 > len(cells[:200]):
                return unparsed(odd, why)
        spellings: dict[str, str] = {}
        for cell in cells:
            key = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
            if (other := spellings.setdefault(key, cell)) != cell:
                return {}, f"has both {other[:40]!r} and {cell[:40]!r}, which SQL counts apart."
        return {}, ""
    if any(map(_CODE.fullmatch, cells)):
        return {}, "is TEXT, to keep its leading zeros or long codes."
    sides = {cell: "".join(side[0]).upper() for cell in cells if (side := _SIDE.findall(cell))}
    bare = {cell: _SIDE.sub("", cell).strip() if cell in sides else cell for cell in cells}
    with_marks = [cell for cell in cells if "." in bare[cell] or "," in bare[cell]]
    mark, remarks = _decimal_mark(map(bare.__getitem__, with_marks)) or mark, []
    if not mark and (odd := next(iter(with_marks), "")):
        if _is_value(odd) and ("," in odd or delimiter == ";"):
            return unparsed(
                odd, "may have a decimal or a thousands mark. Ask which, then use REPLACE."
            )
        remarks.append(f"has {odd!r}, whose point was read as a decimal point.")
    numbers = {}
    for cell in cells:
        if not (found := number(bare[cell], mark or ".")):
            return unparsed(cell, "is not a number like the others. Filter it out, then use CAST.")
        value, unit = found
        # Beside CR, an amount with no mark is a debit on a card's statement, but not on all others.
        if sides and (value < 0 or (value and cell not in sides)):
            why = "has CR or DR, which the other amounts lack or contradict."
            return unparsed(next(iter(sides)), f"{why} Ask which sign or unit it is.")
        numbers[cell] = -value if sides.get(cell) == "DR" else value, unit
    if "DR" in sides.values():
        remarks.append("has CR as positive and DR as negative.")
    elif sides:
        remarks.append(
            f"has {next(iter(sides))!r} and no DR, so CR may mean credit or crore (10,000,000). "
            "It holds the numbers as written."
        )
    rounded = [c for c in cells if len(c) > 15 and _is_rounded(bare[c], numbers[c][0])]
    for cell in rounded:
        if abs(numbers[cell][0]) >= 1e13 and not re.search(r"\d[eE]", cell):  # cents would be lost
            return unparsed(cell, "has more digits than a number in SQL.")
    remarks += [f"is rounded to about 16 digits, as in {cell!r}." for cell in rounded[:1]]
    units = {unit: cell for cell, (_, unit) in numbers.items()}
    if len(units.keys() - {""}) > 1 or units.keys() == {"", "%"}:
        return unparsed(list(units.values())[-1], "has another unit than the others.")
    remarks += [f"is in {max(units)}."] if max(units) else []
    remarks += [f"has NULL for {', '.join(gaps)}."] if gaps else []
    return {cell: value for cell, (value, _) in numbers.items()} | gaps, " It ".join(remarks)


def _is_rounded(cell: str, value: float) -> bool:
    written, kept = (re.sub(r"(?<=\d)[eE][-+]?\d+|\D", "", text) for text in (cell, repr(value)))
    return written.strip("0") != kept.strip("0")


def _time(text: str) -> str | None:
    """What follows a date, as SQLite reads it, or None if it is no time of day."""
    if not text or not (found := _TIME.fullmatch(text.lstrip(", T"))):
        return None if text else ""
    hour, half = int(found["hour"]), (found["before"] or found["after"] or "").upper()
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half in ("P", "下午"))
    time = f"{'T' if text[0] == 'T' else ' '}{hour:02}:{found['minute']:0>2}"
    if found["second"]:
        time += f":{found['second']:0>2}{(found['fraction'] or '').replace(',', '.')}"
    if found["zone"]:
        time += f"{found['zone']}:{found['zone_minute'] or '00'}"
    return time + "Z" * text.endswith("Z") if hour <= 24 else None


def _date(cell: str, month_first: int) -> str | None:
    first, second, third, time = _DATE.findall(cell)[0]
    if len(first) == 4:
        parts = first, second, third
    else:
        parts = (third, first, second) if month_first else (third, second, first)
    try:
        return f"{date(*map(int, parts))}{_time(time)}" if len(parts[0]) == 4 else None
    except ValueError:
        return None
