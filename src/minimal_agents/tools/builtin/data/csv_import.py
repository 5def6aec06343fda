"""Reads a CSV or TSV file as a stream of rows, having found its encoding and delimiter."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ....decoding import Decoded, guess_encoding
from .cells import is_value
from .table_import import Grid, Row

CSV_SUFFIXES = {".csv", ".tsv", ".tab", ".txt"}

_MAX_BYTES = 2**30
_MAX_LINE = 4_000_000  # characters
_PART = 2**18  # bytes or characters that are read at once, before the rest of their last line
_SAMPLE = 200  # rows
_DAMAGED = "Damaged characters appear as \ufffd."


def read_csv(path: Path, encoding: str | None = None) -> Grid:
    """Raises `ValueError` with the cause, here or while the rows are read."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 30} GiB. Import it into a SQLite file first")
    with path.open("rb") as file:
        raw = iter(lambda: file.read(_PART) + file.readline(_PART), b"")
        encoding = encoding or guess_encoding(raw)
    if not encoding:
        raise ValueError("it is not text. Save it as CSV")
    notes = [notice.strip()] if (notice := Decoded("", encoding).notice) else []
    parts = _parts(path, encoding, notes)
    start, delimiter = _delimited(re.sub(r"\A\ufeff?(```\w*)?", "", next(parts, "")))
    lines = chain.from_iterable(map(io.StringIO, chain([start], parts)))
    return Grid(_rows(lines, delimiter), delimiter=delimiter, notes=notes)


def _parts(path: Path, encoding: str, notes: list[str]) -> Iterator[str]:
    """The text in parts of whole lines, without a closing code fence or an end-of-file mark."""
    with path.open(encoding=encoding, errors="replace") as file:
        following = file.read(_PART)
        while part := following:
            if not part.endswith("\n"):
                part += (rest := file.readline(_MAX_LINE))
                if len(rest) == _MAX_LINE:
                    raise ValueError(f"a line has over {_MAX_LINE:,} characters")
            if not (following := file.read(_PART)):
                part = re.sub(r"(?<=\n)```\s*\Z", "", part).rstrip("\x1a")
            if "\ufffd" in part and _DAMAGED not in notes:
                notes.append(_DAMAGED)
            yield part.replace("\0", "").replace("\xa0", " ")


def _delimited(text: str) -> tuple[str, str]:
    """The start of a file without its `sep=` declaration, and its delimiter."""

    def agreement(delimiter: str) -> tuple[int, bool]:
        sample = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter)
        widths = Counter(len(row) for row in islice(sample, _SAMPLE) if len(row) > 1)
        return max(widths.values(), default=0), delimiter != ","  # commas also occur in values

    if declared := re.match(r'(?i)"?sep=(.)"?(?=\n)', text):
        return text[declared.end() :], declared[1]
    delimiter, words = max("\t;|,", key=agreement), text[:10_000].split()
    if (
        delimiter == ","
        and len(words) > 1
        and "," not in words[0]
        and all(map(is_value, words[1:]))
    ):
        return text, "\t"  # one column, with commas in its numbers
    return text, delimiter


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}. Close each quote, and double inner ones") from None
