"""Reads a workbook as one stream of rows for each sheet, with its merged cells spelt out."""

import json
import re
from collections.abc import Iterator
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any

from ..files.documents import converted
from .cells import DATE, UNCALCULATED, is_value
from .table_import import Grid, Row

_HEAD = 40  # rows in which a header is looked for
_PERCENTAGES = "is shown as percentages in the sheet, and holds fractions: 0.15 is 15%."

Span = tuple[int, int, int, int]  # first and last row (from 1), first and last column (from 0)


def read_workbook(path: Path) -> Iterator[tuple[str, Grid]]:
    """Yield the name and rows of each sheet that is not empty. Raises `ValueError`."""
    about: dict[str, Any] = {}
    with converted(path, "workbook") as output:
        for kind, entries in groupby(map(json.loads, output), type):
            if kind is dict:
                *_, about = entries  # the sheets before the last are empty
            else:
                yield about["name"], _grid(about, map(tuple, entries))


def _grid(about: dict[str, Any], rows: Iterator[Row]) -> Grid:
    spans = [(top + 1, end + 1, left, right) for (top, left), (end, right) in about["merged"]]
    head, notes = list(islice(rows, _HEAD)), about["notes"]
    head = _with_one_header(head, spans, notes)
    rows = _filled_down(chain(head, rows), spans, notes)
    percentages = dict.fromkeys(about["percentages"], _PERCENTAGES)
    return Grid(rows, "row", notes=notes, column_notes=percentages, with_point=about["fractions"])


def _with_one_header(rows: list[Row], spans: list[Span], notes: list[str]) -> list[Row]:
    """Join a header of several rows: `Q1` merged over `Units` and `Sum` gives `Q1 Units`."""
    for (number, upper), (following, lower) in pairwise(rows[:-1]):
        filled = [n for n, cell in enumerate(upper) if cell]
        is_title = len(filled) == 1 and not any(lower[: filled[0]])
        if is_title or any(re.search("[:：]", cell) for cell in upper):
            continue
        groups = [
            (left, right)
            for top, end, left, right in spans
            if top <= number == end and sum(map(bool, lower[left : right + 1])) > 1 and upper[left]
        ]
        if groups and following == number + 1 and _are_names(upper) and _are_names(lower):
            for left, right in groups:
                upper[left : right + 1] = [upper[left]] * len(upper[left : right + 1])
            lower[:] = [f"{a} {b}".strip() for a, b in zip(upper, lower, strict=True)]
            upper.clear()
            notes.append(f"Rows {number} and {following} were joined as the header.")
        elif len(filled) * 2 > len(upper) and following == number + 1:
            break  # this is the header, and a merged cell below it belongs to a record
    return [(number, cells) for number, cells in rows if cells]


def _are_names(cells: list[str]) -> bool:
    return not any(is_value(cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in cells)


def _filled_down(rows: Iterator[Row], spans: list[Span], notes: list[str]) -> Iterator[Row]:
    """Repeat a label or date in each row that it is merged over. A number would count twice."""
    starting: dict[int, list[tuple[int, int]]] = {}
    for top, end, left, _ in spans:
        starting.setdefault(top, []).extend([(left, end)] * (end > top))
    open_spans: dict[int, tuple[str, int]] = {}  # by column: the text and its last row
    note = "A number that is merged over several rows is only in the first, with NULL below it."
    for number, cells in rows:
        for column, (text, end) in open_spans.items():
            cells[column] = text if number <= end else cells[column]
        for column, end in starting.get(number, ()):
            text = cells[column] if column < len(cells) else ""
            if text and (DATE.fullmatch(text) or not (is_value(text) or text == UNCALCULATED)):
                open_spans[column] = text, end
            elif text and note not in notes:
                notes.append(note)
        yield number, cells
