"""Keeps CSV files and workbooks as SQLite files under `MINIMAL_AGENTS_HOME`, until they change."""

import functools
import hashlib
import json
import os
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from ....contracts.errors import ConfigError
from ....paths import home
from ..files.disk import stamp
from ..files.documents import kind_of
from .csv_import import read_csv
from .table_import import Grid, Table, import_table, unique
from .workbook_import import read_workbook

_MAX_BYTES = 4 * 2**30
_MAX_AGE = 7 * 86_400  # seconds since a file was last used
_IN_USE = 600  # seconds
_DIGEST = 24  # characters
_DEFAULT_SHEET = re.compile(r"(?i)(sheet|tabelle|feuil|hoja|工作表|лист) ?\d*")


class Source(NamedTuple):
    path: Path
    name: str = ""  # of a CSV file's table, or the start of each sheet's; by default the file's own
    encoding: str = ""  # of a CSV file; by default it is guessed


class Imported(NamedTuple):
    database: Path
    tables: list[Table]


def imported(sources: Sequence[Source]) -> Imported:
    """One database with the tables of these files. Raises `ConfigError` if one cannot be read."""
    folder = _folder()
    family = _digest([(str(path), *rest) for path, *rest in sources])
    versions = [stamp(source.path.stat()) for source in sources]
    database = folder / f"{family}-{_digest([versions, _importer_version()])}.db"
    listing = database.with_suffix(".json")
    with suppress(OSError, ValueError):
        os.utime(database)
        os.utime(listing)
        return Imported(database, [Table(*entry) for entry in json.loads(listing.read_bytes())])
    _prune(database)
    draft = folder / f"{os.urandom(8).hex()}.tmp"
    try:
        tables = _build(sources, draft)
        draft.replace(database)
    finally:
        draft.unlink(missing_ok=True)
    listing.write_text(json.dumps(tables))  # half of it is not valid JSON, so is never believed
    return Imported(database, tables)


def as_name(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


def _build(sources: Sequence[Source], draft: Path) -> list[Table]:
    tables: list[Table] = []
    with closing(sqlite3.connect(draft)) as connection:
        connection.execute("PRAGMA journal_mode = OFF")
        for source in sources:
            where, before = str(source.path), len(tables)
            try:
                for name, sheet, grid in _grids(source, tables):
                    where = f"The sheet {sheet} of {source.path}" if sheet else where
                    name = re.sub(r"(?i)^(?=sqlite_)", "_", name)  # SQLite keeps such names
                    name = unique(name, [table.name for table in tables])
                    with tempfile.TemporaryFile(dir=draft.parent) as spool:
                        tables.append(import_table(grid, name, connection, spool))
                if len(tables) == before:
                    raise ValueError("all of its sheets are empty")
                connection.commit()
            except (ValueError, OSError, sqlite3.Error) as error:
                raise ConfigError(f"{where} cannot be read as a table: {error}.") from None
    return tables


def _grids(source: Source, earlier: list[Table]) -> Iterator[tuple[str, str, Grid]]:
    """The name, the sheet and the rows of each table in a file."""
    stem = source.name or as_name(source.path.stem) or "data"
    if kind_of(source.path) != "workbook" or _is_exported_text(source.path):
        yield stem, "", read_csv(source.path, source.encoding)
        return
    for sheet, grid in read_workbook(source.path):
        own, taken = as_name(sheet) or "sheet", {table.name.lower() for table in earlier}
        if source.name or own.lower() in taken:
            yield f"{stem}_{own}", sheet, grid
        elif _DEFAULT_SHEET.fullmatch(sheet):
            yield f"{stem}_{own}" if stem.lower() in taken else stem, sheet, grid
        else:
            yield own, sheet, grid


def _is_exported_text(path: Path) -> bool:
    """Many programs export text with tabs, and name it .xls."""
    if path.suffix.lower() != ".xls":
        return False
    with path.open("rb") as file:
        line = file.readline(4_096)
    return b"\t" in line and b"<" not in line and not line.startswith((b"\xd0\xcf", b"PK"))


def _folder() -> Path:
    with suppress(OSError, ConfigError):
        (folder := home() / "tables").mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_temporary_folder().name)  # a server may have no home that it can write to


@functools.cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="minimal-agents-", ignore_cleanup_errors=True)


def _prune(wanted: Path) -> None:
    """Remove earlier versions of these files' tables, and what is old or over the size limit."""
    used = {}
    for file in wanted.parent.iterdir():
        with suppress(OSError):  # another process may be pruning too
            used[file] = file.stat()
    size = 0
    for file, status in sorted(used.items(), key=lambda entry: -entry[1].st_mtime):
        size, age = size + status.st_size, time.time() - status.st_mtime
        outdated = file.stem != wanted.stem and file.stem[:_DIGEST] == wanted.stem[:_DIGEST]
        if outdated or age > _MAX_AGE or (age > _IN_USE and size > _MAX_BYTES):
            with suppress(OSError):
                file.unlink()


@functools.cache
def _importer_version() -> list[str]:
    """Changes with the code that reads tables, so that an upgrade reads the files again."""
    here = Path(__file__).parent
    return [stamp(f.stat()) for f in sorted([*here.glob("*.py"), *here.glob("../files/doc*.py")])]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_DIGEST]
