"""Decides what a column of written cells holds: numbers, dates or text."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import Any, NamedTuple

UNCALCULATED = "#UNCALCULATED"  # stands for a formula whose value the workbook does not hold
UNFIT = "is TEXT, unfit to add or sort"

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
DATE = re.compile(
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
_MISSING = {"", "-", "--", "–", "—", "?", "na", "n/a", "nan", "null", "none", "\\n", "无"}
_SHEET_ERROR = re.compile(rf"#(N/A|DIV/0!|NAME\?|(VALUE|REF|NUM|NULL|SPILL|CALC)!)|{UNCALCULATED}")
_CODE_NAME = re.compile(
    r"(?i)(?<![a-z])(id|code|sku|no|ver|version|release|section|clause|chapter|wbs)\.?$"
    r"|(号|码|版本|章节|条款)$"
)
_AMOUNT_NAME = re.compile(r"(?i)amount|price|cost|total|revenue|balance|salary|[额价费]")
_DAY = re.compile(r"\0(\d{1,4}[-/.年]\d\d?[-/.月]\d{1,4})")
_DATE_LINE = re.compile(r"\0(\d+)[-/.年](\d+)[-/.月](\d+)日?([^\0]*)")
_NO_TIME = re.compile(r":(?:[6-9]\d|(?<=[ T](?:2[5-9]|[3-9]\d):))")
_SQL_TIME = re.compile(r"[ T]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?Z?", re.ASCII)
_FRACTION = re.compile(r"\d+\.(\d+)")
_DIGITS_TO_ONE = bytes.maketrans(b"23456789", b"11111111")
_INNER_ZERO = re.compile(rb"0(?<=[\d.,]0)(?=[\d.,])")
_FIRST_CELLS = 200
_FIRST_LINES = 2_000  # in which the first cells are looked for
_MAX_DAYS = 100_000
_LONGEST_SAMPLE = 100  # characters

Converter = Callable[[list[str]], list[Any]]  # takes many cells at once, for speed


class Reading(NamedTuple):
    """How to read a column, and what the model must know about it."""

    remark: str = ""
    kind: str = "TEXT"
    convert: Converter | None = None
    mark: str = ""  # the decimal mark, in a column of numbers
    gaps: frozenset[str] = frozenset()  # the cells that stand for NULL

    def values(self, cells: list[str]) -> list[Any]:
        """The values of cells that the column has seen. An empty text stands for NULL."""
        if not self.convert:
            return cells
        if self.gaps.isdisjoint(cells):
            return self.convert(cells)
        filled = [cell for cell in cells if cell not in self.gaps]
        found = iter(self.convert(filled) if filled else ())
        return ["" if cell in self.gaps else next(found) for cell in cells]


class Column:
    """Watches a column go by in little memory, and then decides how to read it.

    It keeps the first cells, and one cell of each shape. `1,204.50` and `3,917.20` have one shape,
    so what holds for one of them holds for the other.
    """

    def __init__(self, name: str, most_shapes: int, place: str) -> None:
        self.name = name
        self.samples: dict[str, int] = {}  # each with its line
        self._shapes: set[bytes] = set()
        self._days: set[str] = set()
        self._most_shapes, self._place = most_shapes, place

    def see(self, joined: str, lines: Sequence[int]) -> None:
        """Take the cells of these lines, with NUL between them."""
        if len(self._shapes) > self._most_shapes:
            return
        ones = joined.encode().translate(_DIGITS_TO_ONE)
        shapes = _INNER_ZERO.sub(b"1", b"\0".join(set(ones.split(b"\0")))).split(b"\0")
        lacks_cells = len(self.samples) < _FIRST_CELLS and lines[0] < _FIRST_LINES
        if lacks_cells or not self._shapes.issuperset(shapes):
            self._sample(joined.split("\0"), _INNER_ZERO.sub(b"1", ones).split(b"\0"), lines)
        first = next((cell for cell in self.samples if not is_missing(cell)), "")
        if DATE.fullmatch(first) and len(self._days) <= _MAX_DAYS:
            self._days.update(_DAY.findall(f"\0{joined}"))
            if odd := _NO_TIME.search(joined):  # its shape does not show that it is impossible
                at = joined.count("\0", 0, odd.start())
                self.samples.setdefault(joined.split("\0")[at][:_LONGEST_SAMPLE], lines[at])

    def _sample(self, cells: list[str], shapes: list[bytes], lines: Sequence[int]) -> None:
        for cell, shape, line in zip(cells, shapes, lines, strict=True):
            if shape not in self._shapes or len(self.samples) < _FIRST_CELLS:
                self._shapes.add(shape[: _LONGEST_SAMPLE * 4])
                if cell:
                    self.samples.setdefault(cell[:_LONGEST_SAMPLE], line)

    def read(self, usual_mark: str, delimiter: str, certain_mark: str = "") -> Reading:
        """Decide. `usual_mark` is the file's decimal mark, for a column that proves none."""
        cells = [cell for cell in self.samples if not is_missing(cell)]
        first = cells[:_FIRST_CELLS]
        gaps = sorted(self.samples.keys() - set(cells))
        if not cells or sum(map(is_value, first)) * 2 < len(first):
            if not (errors := list(filter(_SHEET_ERROR.fullmatch, self.samples))):
                return self._text(cells)
            remark = " It ".join(filter(None, [self._text(cells).remark, _nulls(errors)]))
            return Reading(remark, convert=list, gaps=frozenset(errors))
        if len(self._shapes) > self._most_shapes or len(self._days) > _MAX_DAYS:
            return self._unfit(cells[0], "and the other values are written in too many ways.")
        if all(map(DATE.fullmatch, cells)):
            reading = self._dates(cells)
        else:
            reading = self._numbers(cells, usual_mark, delimiter, certain_mark)
        nulls = _nulls(gaps) if gaps and reading.convert else ""
        remark = " It ".join(filter(None, [reading.remark, nulls]))
        return reading._replace(remark=remark, gaps=frozenset(["", *gaps]))

    def _unfit(self, cell: str, why: str) -> Reading:
        where = f"{self._place} {self.samples[cell]}"
        return Reading(f"{UNFIT}: {cell[:40]!r} ({where}) {why}")

    def _text(self, cells: list[str]) -> Reading:
        first = cells[:_FIRST_CELLS]
        codes = list(filter(_CODE.fullmatch, first))
        if codes and (len(codes) + sum(map(is_value, first))) * 2 >= len(first):
            return _codes(codes[0])
        for form, why in (
            (_NUMBER_WITH_TEXT, "is not a plain number. Remove its marks with REPLACE, then CAST."),
            (_NAMED_MONTH, "is a date that SQL cannot read."),
            (_TIME, "is a time, but not as HH:MM."),
        ):
            alike = [cell for cell in first if form.fullmatch(cell)]
            odd = next((c for c in alike if not re.fullmatch(r"\d\d:\d\d[:.\d]*", c)), "")
            if odd and len(alike) * 2 > len(first):
                return self._unfit(odd, why)
        spellings: dict[str, str] = {}
        for cell in cells:
            key = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
            if (other := spellings.setdefault(key, cell)) != cell:
                return Reading(
                    f"has both {other[:40]!r} and {cell[:40]!r}, which SQL counts apart."
                )
        return Reading()

    def _dates(self, cells: list[str]) -> Reading:
        if odd := next((c for c in cells if _time(DATE.findall(c)[0][3]) is None), ""):
            return self._unfit(odd, "has a time that SQL cannot read.")
        parts = [found.groups()[:3] for day in self._days if (found := DATE.fullmatch(day))]
        readings = {order: [_day(*day, order) for day in parts] for order in (False, True)}
        orders = [order for order, days in readings.items() if all(days)]
        if not orders or readings[orders[0]] != readings[orders[-1]]:
            why = "and the other dates have no certain order of day and month, or one is no date."
            return self._unfit(cells[0], why)
        convert = functools.partial(_dates, orders[0])
        return Reading(convert=list if convert(cells) == cells else convert)

    def _numbers(self, cells: list[str], usual: str, delimiter: str, certain: str) -> Reading:
        if code := next(filter(_CODE.fullmatch, cells), ""):
            return _codes(code)
        if odd := next((cell for cell in cells if re.fullmatch(r"\d+[eE]\d+", cell)), ""):
            return self._unfit(odd, "may be a code. If it has an exponent, use CAST.")
        sides = {cell: side for cell in cells if (side := _side(cell))}
        bare = {cell: _SIDE.sub("", cell).strip() if cell in sides else cell for cell in cells}
        with_marks = [cell for cell in cells if "." in bare[cell] or "," in bare[cell]]
        mark, remarks = certain or decimal_mark(map(bare.__getitem__, with_marks)) or usual, []
        if not mark and (odd := next(iter(with_marks), "")):
            if is_value(odd) and ("," in odd or delimiter == ";"):
                why = "may have a decimal or a thousands mark. Ask which, then use REPLACE."
                return self._unfit(odd, why)
            remarks.append(f"has {odd!r}, whose point was read as a decimal point.")
        mark = mark or "."
        if (odd := _ends_in_zero(cells)) and mark == ".":
            shorter = odd.rstrip("0")
            if _CODE_NAME.search(self.name):
                return Reading(f"is TEXT, since {odd!r} may be a code, and not {shorter}.")
            fractions = {len(found[1]) for c in cells if (found := _FRACTION.fullmatch(c))}
            if shorter in self.samples:
                return self._unfit(odd, f"and {shorter!r} may be two codes. For amounts, use CAST.")
            has_unit_or_thousands = any(re.search(rf"{_UNIT}|\d,\d", cell) for cell in cells)
            if len(fractions) > 1 and not (has_unit_or_thousands or _AMOUNT_NAME.search(self.name)):
                remarks.append(f"has {odd!r}, read as the number {shorter}.")
        values, units = {}, {}
        for cell in cells:
            if not (read := number(bare[cell], mark)):
                why = "is not a number like the others. Filter it out, then use CAST."
                return self._unfit(cell, why)
            value, unit = read
            # Beside CR, an amount with no mark is a debit on a card's statement, but not on all.
            if sides and (value < 0 or (value and cell not in sides)):
                why = "has CR or DR, which the other amounts lack or contradict."
                return self._unfit(next(iter(sides)), f"{why} Ask which sign or unit it is.")
            values[cell], units[unit] = -value if sides.get(cell) == "DR" else value, cell
        if "DR" in sides.values():
            remarks.append("has CR as positive and DR as negative.")
        elif sides:
            remarks.append(
                f"has {next(iter(sides))!r} and no DR, so CR may mean credit or crore "
                "(10,000,000). It holds the numbers as written."
            )
        long = [cell for cell in cells if len(_significant(bare[cell])) > 15]
        for cell in long:
            if isinstance(values[cell], float) and abs(values[cell]) >= 1e13 and "e" not in cell:
                return self._unfit(cell, "has more digits than a number in SQL.")  # cents are lost
        rounded = [c for c in long if _significant(bare[c]) != _significant(repr(values[c]))]
        remarks += [f"is rounded to about 16 digits, as in {cell!r}." for cell in rounded[:1]]
        if len(units.keys() - {""}) > 1 or units.keys() == {"", "%"}:
            return self._unfit(list(units.values())[-1], "has another unit than the others.")
        remarks += [f"is in {max(units)}."] if max(units) else []
        whole = all(isinstance(value, int) for value in values.values())
        if whole and re.search(r"(?i)(\b|_)date\b|日期", self.name) and {*map(len, cells)} == {5}:
            remarks.append("may count days: date('1899-12-30', n || ' days') converts them.")
        convert = _quickest_converter(values, int if whole else float, mark)
        return Reading(" It ".join(remarks), "INTEGER" if whole else "REAL", convert, mark)


def _codes(example: str) -> Reading:
    return Reading(
        f"is TEXT, to keep its leading zeros or long codes. Compare it with text, as {example!r}, "
        "or use CAST."
    )


def _nulls(gaps: list[str]) -> str:
    return f"has NULL for {', '.join(gaps)}."


def _ends_in_zero(cells: list[str]) -> str:
    """A cell such as 3.10, which as a number could not be told from 3.1."""
    found = [cell for cell in cells if re.fullmatch(r"\d+\.\d*[1-9]0+", cell)]
    others = set(cells)
    return next((cell for cell in found if cell.rstrip("0") in others), found[0] if found else "")


def _quickest_converter(values: dict[str, float], kind: type, mark: str) -> Converter:
    """Strip all cells' units and marks at once, if that gives these values. It is far quicker."""
    others = {character for cell in values for character in cell} - set(f"0123456789+-eE{mark}")
    changes = dict.fromkeys(others, "") | {mark: ".", "(": "-"}

    def stripped(cells: list[str]) -> list[Any]:
        text = "\0".join(cells)
        for old, new in changes.items():
            text = text.replace(old, new)
        return list(map(kind, text.split("\0")))

    with contextlib.suppress(ValueError):
        if stripped(list(values)) == list(values.values()):
            return stripped
    return lambda cells: [amount(cell, mark) for cell in cells]


def amount(cell: str, mark: str) -> int | float | None:
    """The number in a cell, without its unit. DR makes it negative."""
    found = number(_SIDE.sub("", cell).strip(), mark)
    return found and (-found[0] if _side(cell) == "DR" else found[0])


def _side(cell: str) -> str:
    return "".join(found[0]).upper() if (found := _SIDE.findall(cell)) else ""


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


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or (cell[0] == "#" and bool(_SHEET_ERROR.fullmatch(cell)))


def is_value(cell: str) -> bool:
    cell = _SIDE.sub("", cell).strip()
    return bool(number(cell, ".") or number(cell, ",") or DATE.fullmatch(cell))


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark that these cells prove, or "" where they prove neither or both."""
    marks = set()
    for cell in cells:
        point, comma = number(cell, "."), number(cell, ",")
        if point and (not comma or point[1] in ("$", "£", "¥", "元")):
            marks.add(".")
        elif comma and not point:
            marks.add(",")
    return marks.pop() if len(marks) == 1 else ""


def _significant(text: str) -> str:
    return re.sub(r"(?<=\d)[eE][-+]?\d+|\D", "", text).strip("0")


@functools.lru_cache(20_000)
def _time(text: str) -> str | None:
    """What follows a date, as SQLite reads it, or None if it is no time of day."""
    if not text or _SQL_TIME.fullmatch(text):
        return text
    if not (found := _TIME.fullmatch(text.lstrip(", T"))):
        return None
    hour, half = int(found["hour"]), (found["before"] or found["after"] or "").upper()
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half in ("P", "下午"))
    time = f"{'T' if text[0] == 'T' else ' '}{hour:02}:{found['minute']:0>2}"
    if found["second"]:
        time += f":{found['second']:0>2}{(found['fraction'] or '').replace(',', '.')}"
    if found["zone"]:
        time += f"{found['zone']}:{found['zone_minute'] or '00'}"
    return time + "Z" * text.endswith("Z") if hour <= 24 else None


def _dates(month_first: bool, cells: list[str]) -> list[str]:
    parts = _DATE_LINE.findall("\0" + "\0".join(cells))
    return [
        f"{_day(first, second, third, month_first)}{time and (_time(time) or time)}"
        for first, second, third, time in parts
    ]


@functools.lru_cache(20_000)
def _day(first: str, second: str, third: str, month_first: bool) -> str | None:
    if len(first) == 4:
        parts = first, second, third
    else:
        parts = (third, first, second) if month_first else (third, second, first)
    try:
        return str(date(*map(int, parts))) if len(parts[0]) == 4 else None
    except ValueError:
        return None
