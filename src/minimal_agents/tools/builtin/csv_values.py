"""The numbers and dates in a column of text. Pure functions."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import date
from typing import Any

_UNIT = r"(?:US|R|HK|[AC])?\$|[€£¥₹₩%元]|USD|EUR|GBP|CNY|RMB|JPY|CHF"
_DRESSED = re.compile(rf"([-+]?) ?({_UNIT})? ?([-+]?)([\d.,' ]+?(?:[eE][-+]?\d+)?) ?({_UNIT})?(-?)")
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


def number(cell: str, mark: str) -> tuple[int | float, str] | None:
    """The value and its unit, where `mark` is the decimal mark."""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    found = len(text) < 40 and not _CODE.fullmatch(text) and _DRESSED.fullmatch(text)
    if not found or not _DIGITS[mark].fullmatch(found[4]):
        return None
    digits = re.sub(rf"[^-+\deE{mark}]", "", found[4]).replace(",", ".")
    value = int(digits) if digits.isdigit() and len(digits) < 19 else float(digits)
    return -value if "-" in found[1] + found[3] + found[6] else value, found[2] or found[5] or ""


def is_value(cell: str) -> bool:
    return bool(number(cell, ".") or number(cell, ",") or _DATE.fullmatch(cell))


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


def read_column(lines: dict[str, int], mark: str, delimiter: str) -> tuple[dict[str, Any], str]:
    """New values for the distinct cells, each given with its line, and what a reader must know."""
    cells = [cell for cell in lines if cell.lower() not in _MISSING]
    gaps = dict.fromkeys(sorted(lines.keys() - set(cells)))

    def left(cell: str, why: str) -> tuple[dict[str, Any], str]:
        return (
            {},
            f"is TEXT, unfit to add or sort: {cell[:40]!r} (line {lines[cell]}) {why}",
        )

    if cells and all(map(_DATE.fullmatch, cells)):
        readings = [
            d for order in (0, 1) if all((d := {c: _date(c, order) for c in cells}).values())
        ]
        if readings and readings[0] == readings[-1]:
            return readings[0] | gaps, ""
        return left(cells[0], "and the other dates have no certain order of day and month.")
    if sum(map(is_value, cells[:200])) * 2 < len(cells[:200]) or not cells:
        spellings: dict[str, str] = {}
        for cell in cells:
            key = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
            if (other := spellings.setdefault(key, cell)) != cell:
                return {}, f"has both {other[:40]!r} and {cell[:40]!r}, which SQL counts apart."
        return {}, ""
    if any(map(_CODE.fullmatch, cells)):
        return {}, "is TEXT, to keep its leading zeros or long codes."
    mark, note = decimal_mark(c for c in cells if "." in c or "," in c) or mark, ""
    if not mark and (odd := next((c for c in cells if "." in c or "," in c), "")):
        if is_value(odd) and ("," in odd or delimiter == ";"):
            return left(odd, "may have a decimal or a thousands mark. Ask which, then use REPLACE.")
        note = f"has {odd!r}, whose point was read as a decimal point. "
    numbers = {}
    for cell in cells:
        if not (found := number(cell, mark or ".")):
            return left(cell, "is not a number like the others. Filter it out, then use CAST.")
        numbers[cell] = found
    units = {unit: cell for cell, (_, unit) in numbers.items()}
    if len(units.keys() - {""}) > 1 or units.keys() == {"", "%"}:
        return left(list(units.values())[-1], "has another unit than the others.")
    note += f"is in {max(units)}. " if max(units) else ""
    note += f"has NULL for {', '.join(gaps)}." if gaps else ""
    return {cell: value for cell, (value, _) in numbers.items()} | gaps, note.strip()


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
