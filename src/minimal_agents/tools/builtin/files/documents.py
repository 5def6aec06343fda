"""Turns workbooks, PDFs and Word documents into text, and prepares pictures for a model."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ....contracts.errors import ConfigError
from ....contracts.messages import Image
from ....contracts.tools import ToolError, ToolErrorCode
from . import document_process
from .disk import MAX_FILE_BYTES, contents, stamp

_KINDS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".docx", ".doc"), "word"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff"), "picture"),
    ".pdf": "pdf",
}
_MAX_BYTES = 128 * 2**20


class MissingExtra(ValueError):
    """The libraries of the `office` extra are not installed."""


def kind_of(path: str | Path) -> str:
    """Return "workbook", "pdf", "word" or "picture" by the file's name, or else ""."""
    return _KINDS.get(os.path.splitext(path)[1].lower(), "")


def unreadable(path: str, cause: ValueError) -> ToolError:
    advice = "Go on without this file, and tell the user why."
    message = f"{path} cannot be read: {cause}."
    return ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)


@contextmanager
def converted(real: Path, kind: str, page: int = 0) -> Iterator[IO[bytes]]:
    """Open what `document_process` makes of a file. Raises `ValueError` with the cause."""
    if not real.is_file():
        raise ValueError("it is not a regular file")
    if not (size := real.stat().st_size):
        raise ValueError("it is empty. Ask for another copy")
    if size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB. Ask for a smaller part")
    line = [sys.executable, "-P", document_process.__file__, kind, str(page)]
    seconds = document_process.MAX_SECONDS
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                line,
                input=contents(real),
                stdout=output,
                stderr=subprocess.PIPE,
                timeout=seconds,
                cwd=os.path.dirname(sys.executable),  # PYTHONPATH may name the current folder
            )
        except subprocess.TimeoutExpired:
            raise ValueError(f"it takes over {seconds} seconds. Ask for a smaller part") from None
        if done.returncode == document_process.NO_LIBRARY:
            raise MissingExtra('this needs pip install "minimal-agents[office]". Tell the user')
        if done.returncode == document_process.REFUSED:
            raise ValueError(done.stderr.decode(errors="replace").rpartition("\n")[2])
        if done.returncode:
            limit = document_process.MAX_MEMORY >> 30
            raise ValueError(f"it is damaged, or needs over {limit} GiB of memory")
        output.seek(0)
        yield output


def text_of(real: Path) -> str:
    """The text of a workbook, PDF or Word document. Raises `ValueError` with the cause."""
    return _text_of(real, stamp(real.stat()))


@functools.lru_cache(4)  # a model reads a document in several pages
def _text_of(real: Path, version: str) -> str:
    lines, size = [], 0
    with converted(real, kind := kind_of(real)) as output:
        for line in _sheets_as_text(output) if kind == "workbook" else map(bytes.decode, output):
            if (size := size + len(line)) > MAX_FILE_BYTES // 4:
                lines.append("[The rest is too long to show as text]")
                break
            lines.append(line)
    return "".join(lines)


def _sheets_as_text(output: IO[bytes]) -> Iterator[str]:
    """Each sheet's name and notes, and then its rows with tabs between their cells.

    A row starts with its number in the sheet, which notes refer to, and which is not its line's.
    """
    for entry in map(json.loads, output):
        if isinstance(entry, dict):
            notes = entry["notes"] + ["Percentages are fractions: 0.15 is 15%."] * bool(
                entry["percentages"]
            )
            yield f"[Sheet {entry['name']}{'. ' * bool(notes)}{' '.join(notes)}]\n"
        else:
            cells = "\t".join(" ".join(cell.split()) for cell in entry[1]).rstrip("\t")
            yield f"[row {entry[0]}] {cells}\n"


def picture_of(real: Path, page: int = 0) -> Image:
    """A picture file, or one page of a PDF. Raises `ValueError` with the cause."""
    try:
        with converted(real, "picture", page) as output:
            return Image.from_bytes(output.read())
    except MissingExtra as missing:
        try:  # the usual formats need no library, but then they are neither checked nor shrunk
            return Image.from_bytes(contents(real))
        except ConfigError:
            raise missing from None
