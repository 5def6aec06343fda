"""Writes the rows of a CSV file or a sheet to a SQLite table, without its titles and totals.

Little is held in memory. The rows go to a temporary file while each `Column` watches them, and
are read back once it is known what the columns hold.
"""

import marshal
import math
import re
import sqlite3
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from ..files.disk import holds_key
from .cells import DATE, UNCALCULATED, Column, Reading, amount, decimal_mark, is_missing, is_value

_MAX_COLUMNS = 500
_MAX_ROWS = 50_000_000
_MAX_PADDING = 20_000_000  # empty cells that fill short rows
_MAX_SHAPES = 200_000  # shared by a table's columns
_MAX_SUMMARY = 30  # rows above the table
_MAX_FOOTNOTES = 50
_SAMPLE = 200  # rows
_BATCH_BYTES = 40_000
_UNIT_CELL = re.compile(r"[-$€£¥%元]|[(\[（]\D{1,8}[)\]）]")
_TOTAL = re.compile(
    r"(?i)^((grand |sub-? ?)?totals?|gesamt\w*|summe)\b|^sum:?$|\b(sub-?)?totals?( *\(.*\))? *:?$"
    r"|([合总總小共] *[计計]|总和|汇总) *([(（].*[)）])? *[:：]?$"
)
_BALANCE = re.compile(
    r"(?i)(opening|closing|beginning|ending) balance.*|期[初末]余额|average:?|mean:?|平均值?"
)
# One of these is in any text that matches either, and they are much quicker to look for.
_TOTAL_PARTS = (
    "total",
    "sum",
    "gesamt",
    "计",
    "計",
    "总",
    "balance",
    "余额",
    "average",
    "mean",
    "平均",
)
_COMBINING = re.compile("[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")
_COMBINING_STARTS = (b"\xcc", b"\xcd", b"\xe1", b"\xe3\x82")  # in UTF-8
_LEFT_OUT = "Left out as titles, units, totals or footnotes"
DOUBTFUL = "Kept, but may be totals, which SUM would count twice"
_LONE = "Kept, but with one cell only, so perhaps headings or remarks"
_SHORT = "Short rows, filled with NULL"

Row = tuple[int, list[str]]  # with its line; no row is empty, and no cell has NUL or outer spaces


@dataclass
class Grid:
    """The rows of one CSV file or sheet, and what is known of them from outside their cells."""

    rows: Iterator[Row]
    place: str = "line"  # what a row's number is called
    delimiter: str = ""  # a sheet has none
    notes: list[str] = field(default_factory=list)  # may grow while `rows` is read
    column_notes: dict[int, str] = field(default_factory=dict)
    with_point: Sequence[int] = ()  # the columns whose decimal mark is known to be a point


class Table(NamedTuple):
    name: str
    rows: int
    remarks: dict[str, str]  # for every column, and under "" for the whole table
    holds_key: bool  # whether a private key is among its cells
    kinds: dict[str, str]  # the SQL type of each column


class _Batch(NamedTuple):
    lines: list[int]
    columns: list[str]  # each has NUL between its cells
    may_be_total: bool  # such a row is a batch of its own


def import_table(grid: Grid, name: str, connection: sqlite3.Connection, spool: IO[bytes]) -> Table:
    """Add the table, using the empty file `spool`. Raises `ValueError` with the cause."""
    return _Import(grid, spool).write(name, connection)


class _Import:
    def __init__(self, grid: Grid, spool: IO[bytes]) -> None:
        self._grid, self._spool = grid, spool
        self._noted = {what: list[Row]() for what in (_LEFT_OUT, DOUBTFUL, _LONE, _SHORT)}
        self._counts = Counter[str]()
        self._holds_key, self._size = False, 0
        self._totalled = set[int]()  # the columns that are filled in a row that may be a total
        if not (head := list(islice(grid.rows, _SAMPLE + _MAX_SUMMARY))):
            raise ValueError("it is empty. Add a header and rows")
        at, self._width = _header_of(head)
        self._header = head[at][1]
        if _holds_values(head[at:]):
            where = f"{grid.place.title()} {head[at][0]}"
            grid.notes.append(f"{where} holds values, so it was read as a row, not a header.")
            self._header, at = [""] * len(self._header), at - 1
        self._text_of([row for _, row in head[: at + 1]])
        for row in head[: at + (not any(self._header))]:
            self._note(_LEFT_OUT, row)
        body = head[at + 1 :]
        while body and self._width > 1 and all(map(_UNIT_CELL.fullmatch, filter(None, body[0][1]))):
            self._note(_LEFT_OUT, body.pop(0))
        if _filled(self._header) > _MAX_COLUMNS or len(self._header) > 2**14:
            raise ValueError(f"it has over {_MAX_COLUMNS} columns. Remove some")
        shapes = max(_MAX_SHAPES // max(len(self._header), 10), 1_000)
        self._columns = [Column(" ".join(c.split()), shapes, grid.place) for c in self._header]
        # A sheet's own numbers say nothing about the decimal mark in its text.
        self._mark = grid.delimiter and decimal_mark(c for _, row in body for c in row if c)
        self._scan(body)

    def _scan(self, waiting: list[Row]) -> None:
        """Spool every record. The last rows wait, since they may be footnotes or a bare total."""
        wanted = _SAMPLE
        while more := list(islice(self._grid.rows, wanted)):
            waiting += more
            ready, waiting = waiting[:-_MAX_FOOTNOTES], waiting[-_MAX_FOOTNOTES:]
            size = self._add(ready) + len(ready) * len(self._header)
            wanted = min(len(ready) * _BATCH_BYTES // (size + 1), wanted * 4) + 1
        end = len(waiting)
        while self._width > 1 and end > 1 and _is_remark(waiting[end - 1][1]):
            end -= 1
        if 0 < end < len(waiting) and waiting[end][0] == waiting[end - 1][0] + 1:
            end = len(waiting)  # only a blank line tells a footnote from a sparse record
        records, footnotes = waiting[:end], waiting[end:]
        self._add(records, end > 2 and _is_bare_total(records[-1][1], records[-2][1]))
        self._text_of([row for _, row in footnotes])
        for footnote in footnotes:
            self._note(_LEFT_OUT, footnote)

    def _text_of(self, rows: list[list[str]]) -> bytes:
        """Join the cells for quick searches. Accents are composed, as a query will have them."""
        text = "\n".join(map("\t".join, rows)).encode()
        self._holds_key |= b"PRIVATE KEY" in text and holds_key(text)
        for row in rows if any(start in text for start in _COMBINING_STARTS) else ():
            row[:] = [unicodedata.normalize("NFC", c) if _COMBINING.search(c) else c for c in row]
        return text

    def _add(self, rows: list[Row], ends_in_total: bool = False) -> int:
        """Spool these rows, and return their size in bytes."""
        cells, header = [row for _, row in rows], self._header
        text = self._text_of(cells).lower()
        for line, row in rows if self._width > 2 and b"\t\t" in text else ():
            if len(row) == len(header) == row.count("") + 1:
                self._note(_LONE, (line, row))
        labelled = self._width > 1 and any(part.encode() in text for part in _TOTAL_PARTS)
        if not (labelled or ends_in_total or header in cells) and {*map(len, cells)} == {
            len(header)
        }:
            self._keep(rows)
            return len(text)
        records: list[Row] = []
        for line, row in rows:
            if row == header:
                self._note(_LEFT_OUT, (line, row))
                continue
            record = line, row if len(row) == len(header) else self._fitted(line, row)
            label = _label_of(row) if labelled else None
            after = row[label + 1 :] if label is not None else ()
            if (ends_in_total and line == rows[-1][0]) or (
                label is not None and all(is_missing(cell) or is_value(cell) for cell in after)
            ):
                self._keep(records)
                self._keep([record], may_be_total=True)
                records = []
                continue
            first = next(filter(None, row))
            if labelled and (_BALANCE.fullmatch(first) or _label_of([first]) is not None):
                self._note(DOUBTFUL, record)
            records.append(record)
        self._keep(records)
        return len(text)

    def _fitted(self, line: int, row: list[str]) -> list[str]:
        width = len(self._header)
        if any(row[width:]):
            raise ValueError(
                f"line {line} has more cells than the header's {width}: {row[-1][:40]!r}. Put "
                f"quotes around values that hold {self._grid.delimiter!r}, or name the extra column"
            )
        if len(row) < _filled(self._header):
            self._note(_SHORT, (line, row))
        self._counts["padding"] += max(width - len(row), 0)
        if self._counts["padding"] > _MAX_PADDING:
            raise ValueError(
                f"its short rows lack over {_MAX_PADDING:,} cells. Fill or remove them"
            )
        return (row + [""] * width)[:width]

    def _keep(self, records: list[Row], may_be_total: bool = False) -> None:
        if not records:
            return
        self._size += len(records)
        if self._size > _MAX_ROWS:
            raise ValueError(f"it has over {_MAX_ROWS:,} rows. Import it into a SQLite file")
        lines = [line for line, _ in records]
        columns = list(map("\0".join, zip(*[row for _, row in records], strict=True)))
        if may_be_total:  # its label must not make a column of numbers into text
            self._totalled.update(n for n, cell in enumerate(columns) if cell)
        else:
            self._show(columns, lines)
        packed = marshal.dumps((lines, columns, may_be_total))
        self._spool.write(len(packed).to_bytes(8) + packed)

    def _show(self, columns: list[str], lines: list[int]) -> None:
        for column, cells in zip(self._columns, columns, strict=True):
            column.see(cells, lines)

    def _batches(self) -> Iterator[_Batch]:
        self._spool.seek(0)
        while size := int.from_bytes(self._spool.read(8)):
            yield _Batch(*marshal.loads(self._spool.read(size)))

    def _note(self, what: str, row: Row) -> None:
        self._counts[what] += 1
        self._noted[what] = sorted([*self._noted[what], row])[:4]

    def _readings(self) -> list[Reading]:
        grid = self._grid
        return [
            column.read(self._mark, grid.delimiter, "." * (n in grid.with_point))
            for n, column in enumerate(self._columns)
        ]

    def _find_totals(self) -> set[int]:
        """The lines whose numbers add up other rows. The other candidates become records."""
        readings = {n: r for n, r in enumerate(self._readings()) if r.mark and n in self._totalled}
        sums, totals, above = _Sums(readings), set[int](), list[Row]()

        def settle(row: Row, is_total: bool) -> None:
            if is_total:
                totals.add(row[0])
            else:
                self._show(row[1], [row[0]])
            if is_total or _label_of(row[1]) is not None:
                self._note(_LEFT_OUT if is_total else DOUBTFUL, row)

        for lines, columns, may_be_total in self._batches():
            row = lines[0], columns
            if not may_be_total:
                sums.add(columns, len(lines))
            elif not (sums.rows or above):
                above.append(row)  # a total may come first
            elif sums.agree_with(row[1]):
                settle(row, is_total=True)
            else:
                settle(row, is_total=False)
                sums.add_one(row[1])
        for row in above:
            settle(row, sums.agree_with(row[1]))
        return totals

    def write(self, table: str, connection: sqlite3.Connection) -> Table:
        totals = self._find_totals() if self._totalled else set()
        readings, names = self._readings(), dict[int, str]()
        used = [n for n, column in enumerate(self._columns) if column.name or column.samples]
        if len(used) > _MAX_COLUMNS:
            raise ValueError(f"it has over {_MAX_COLUMNS} columns. Remove some")
        for n in used:
            names[n] = unique(self._columns[n].name or f"column_{n + 1}", list(names.values()))
        declared = ('"{}" {}'.format(names[n].replace('"', '""'), readings[n].kind) for n in used)
        connection.execute(f'CREATE TABLE "{table}" ({", ".join(declared)})')
        for lines, columns, _ in self._batches():
            if lines[0] not in totals:
                _insert(
                    connection, table, [readings[n].values(columns[n].split("\0")) for n in used]
                )
        remarks = {"": self._remark()}
        for n, name in names.items():
            parts = readings[n].remark, self._grid.column_notes.get(n)
            remarks[name] = " It ".join(filter(None, parts))
        kinds = {name: readings[n].kind for n, name in names.items()}
        return Table(table, self._size - len(totals), remarks, self._holds_key, kinds)

    def _remark(self) -> str:
        remarks = []
        for what, rows in self._noted.items():
            shown = [f"{self._grid.place} {n} {' '.join(filter(None, r))[:50]!r}" for n, r in rows]
            if more := self._counts[what] - len(rows):
                shown.append(f"and {more:,} more")
            remarks += [f"{what} ({self._counts[what]}): {'; '.join(shown)}."] if rows else []
        return " ".join([*remarks, *self._grid.notes])


class _Sums:
    """The running sum and count of each column of numbers, to check a row that may be a total."""

    def __init__(self, readings: dict[int, Reading]) -> None:
        self.rows = 0
        self._readings = readings
        self._start = dict.fromkeys(self._readings, (0.0, 0))
        self._now = dict(self._start)
        self._at_totals: deque[dict[int, tuple[float, int]]] = deque(maxlen=200)

    def add(self, columns: list[str], rows: int) -> None:
        self.rows += rows
        for n, reading in self._readings.items():
            self._count(n, reading.values(columns[n].split("\0")))

    def add_one(self, row: list[str]) -> None:
        """Add a row that the columns have not seen, so their quick converters may not fit it."""
        self.rows += 1
        for n, reading in self._readings.items():
            self._count(n, [amount(row[n], reading.mark)])

    def _count(self, n: int, values: Sequence[Any]) -> None:
        numbers = [value for value in values if value or value == 0]
        self._now[n] = self._now[n][0] + math.fsum(numbers), self._now[n][1] + len(numbers)

    def agree_with(self, row: list[str]) -> bool:
        """Whether the row has the sums since the start or since an earlier total.

        Beside a sum it may have means and percentages. Another number, such as a weighted price,
        needs two sums that agree.
        """
        claims = {}
        for n, reading in self._readings.items():
            if "%" not in row[n] and (value := amount(row[n], reading.mark)) is not None:
                places = sum(map(str.isdigit, row[n].partition(reading.mark)[2]))
                claims[n] = value, 10.0**-places * bool(places) + abs(value) * 1e-12
        starts = (self._start, *reversed(self._at_totals))
        agrees = any(self._fit(claims, s) for s in starts) if claims else UNCALCULATED in row
        if agrees:
            self._at_totals.append(dict(self._now))
        return agrees

    def _fit(self, claims: dict[int, tuple[float, float]], start: dict[int, Any]) -> bool:
        sums, others = 0, 0
        for n, (value, step) in claims.items():
            total, count = self._now[n][0] - start[n][0], self._now[n][1] - start[n][1]
            # Each number may have been rounded for display, and the total too.
            if abs(total - value) <= step * math.sqrt(count) + 1e-9:
                sums += value != 0
            elif not count or abs(total / count - value) > step:
                others += 1 if count > 1 else len(claims)  # one row proves too little
        return sums > 0 and sums >= 2 * others


def _insert(connection: sqlite3.Connection, table: str, columns: list[list[Any]]) -> None:
    """Insert many rows with each statement, which takes half the time."""
    row = "({})".format(", ".join(["NULLIF(?, '')"] * len(columns)))
    cells, done = list(chain.from_iterable(zip(*columns, strict=True))), 0
    for count in (max(300 // len(columns), 1), 1):
        size = count * len(columns)
        starts = range(done, len(cells) - size + 1, size)
        sql = f'INSERT INTO "{table}" VALUES {", ".join([row] * count)}'
        connection.executemany(sql, [cells[start : start + size] for start in starts])
        done += len(starts) * size


def _label_of(row: list[str]) -> int | None:
    """Where a word such as Total is, among the first cells that are not empty."""
    first = islice((n for n, cell in enumerate(row) if cell), 3)
    return next((n for n in first if len(row[n]) < 60 and _TOTAL.search(row[n])), None)


def _is_remark(row: list[str]) -> bool:
    return _filled(row) == 1 and bool(row[0] or not is_value("".join(row)))


def _is_bare_total(row: list[str], above: list[str]) -> bool:
    """Whether a last row looks like totals with no label: only numbers, and its start is empty."""
    start = next(n for n, cell in enumerate(above) if cell)
    return not any(row[: start + 1]) and all(is_value(c) or c == UNCALCULATED for c in row if c)


def _header_of(rows: list[Row]) -> tuple[int, int]:
    """The index of the header, and the usual number of filled cells in a row."""
    start = _table_start(rows)
    rows = rows[start:]
    usual = Counter(_filled(row) for _, row in rows[:_SAMPLE] if _filled(row) > 1).most_common(1)
    width = usual[0][0] if usual else 1
    found = (
        n
        for n, (_, row) in enumerate(rows)
        if (_filled(row) * 2 > width or (len(row) >= width and not row[0] and row[-1]))
        and not (_filled(row) < width and _is_caption(row))
    )
    at = next(found, 0)
    first, second, third = ([row for _, row in rows[at : at + 3]] + [[], []])[:3]
    fuller = _filled(first) < _filled(second) and not any(map(is_value, second))
    return start + at + (fuller and any(map(is_value, third))), width  # a title of several cells


def _is_caption(row: list[str]) -> bool:
    """Whether a row is like `From:, March` or a lone `Unit: kg`."""
    first = next(filter(None, row))
    return first.endswith((":", "：")) or (_filled(row) == 1 and bool(re.search("[:：]", first)))


def _holds_values(rows: list[Row]) -> bool:
    """Whether the first row is a record like the next ones, and so no header."""
    first = rows[0][1]
    has_values = any(is_value(cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in first)
    pairs = (pair for _, row in rows[:5] for pair in zip(first, row, strict=False))
    return has_values and all(_form(a) == _form(b) for a, b in pairs)


def _form(cell: str) -> tuple[bool, bool]:
    return is_value(cell), bool(DATE.fullmatch(cell))


def _table_start(rows: list[Row]) -> int:
    """Where the table begins, if a summary block is above it, which may be the longer of the two.

    The table has a header of its own, and is either wider than the block or a list of dates.
    """
    start = 0
    for n in range(1, min(len(rows) - 1, _MAX_SUMMARY + 1)):
        above, (line, row), below = [r for _, r in rows[:n]], rows[n], rows[n + 1][1]
        dated = [any(map(DATE.fullmatch, r[:1])) for r in above]
        if sum(dated) > 1:
            break  # these are records already
        is_header = _filled(row) > 1 and row not in above and any(map(is_value, below))
        if not is_header or any(is_value(cell) or (cell and is_missing(cell)) for cell in row):
            continue
        wider = _filled(row) > max(map(_filled, above))
        if line > rows[n - 1][0] + 1:
            has_dates = DATE.fullmatch(below[0]) and not any(dated)
            start = n if wider or has_dates else start
        elif wider and _filled(below) > max(map(_filled, above)) and DATE.fullmatch(below[0]):
            start = start if any(dated) else n
    return start


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


def unique(name: str, taken: list[str]) -> str:
    lowered = {other.lower() for other in taken}
    choices = (f"{name}_{n}" if n > 1 else name for n in range(1, len(taken) + 2))
    return next(choice for choice in choices if choice.lower() not in lowered)
