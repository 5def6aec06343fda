"""Recognises the files of SQLite stores, without opening them, so that tools leave them alone.

They hold every session's log, and closing one of them drops this process's POSIX locks on it.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...stores.opening import is_store_file
from ...stores.sqlite.database import open_files

_SIDE_FILE = re.compile(r"-(wal|shm|journal|writers)$")
_WRITER_ID = re.compile(r"[0-9a-f]{8,}")


def belongs_to_store(path: str | Path) -> bool:
    """Whether a path leads to a store that is open here, or that has a writers' folder."""
    if is_store_file(path):
        return True
    real = os.path.realpath(path)
    folder = os.path.dirname(real)
    databases = {real, _SIDE_FILE.sub("", real), folder.removesuffix("-writers")}
    return any(map(_has_writers, databases))


def is_open_store(real: str | Path) -> bool:
    """A quick check by inode, made just before a file is opened: a store may be newly open."""
    status = os.lstat(real)
    return any(os.path.samestat(status, other) for other in _open_statuses())


def _open_statuses() -> Iterator[os.stat_result]:
    for file in open_files():
        with contextlib.suppress(OSError):
            yield os.stat(file)


def _has_writers(database: str) -> bool:
    try:
        writers = os.listdir(f"{database}-writers")
    except OSError:
        return False
    return os.path.isfile(database) and all(map(_WRITER_ID.fullmatch, writers))


class StoreFinder:
    """Finds stores during one walk of a folder tree, checking only the entries that may be one."""

    def __init__(self) -> None:
        self._names = {file.name.casefold() for file in open_files()}
        self._inodes = {status.st_ino for status in _open_statuses()}

    def among(self, entries: Mapping[str, os.DirEntry[str]]) -> set[str]:
        """Return the names of those entries of one folder that belong to a store."""
        stems = tuple(n.removesuffix("-writers") for n in entries if n.endswith("-writers"))
        return {
            name
            for name, entry in entries.items()
            if (name.startswith(stems) or self._may_be_open(entry)) and belongs_to_store(entry.path)
        }

    def _may_be_open(self, entry: os.DirEntry[str]) -> bool:
        try:
            named = entry.name.casefold() in self._names
            return named or entry.is_symlink() or entry.inode() in self._inodes
        except OSError:  # it has just been removed
            return False
