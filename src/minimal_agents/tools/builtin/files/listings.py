"""What one folder of a workspace holds, and which of it git ignores."""

import functools
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ....contracts.tools import ToolError
from .disk import as_text, read_bytes
from .globs import Patterns

# What was written within one tick of its clock could change again and keep its times.
SETTLED_NS = 2 * 10**9
_TIMES = operator.attrgetter("st_mtime_ns", "st_ctime_ns", "st_size")

Times = list[tuple[int, int, int]]
Place = tuple[str, "_Ignores | None"]  # a folder's path and ignore files; None if it is ignored


class Item(NamedTuple):
    path: str
    is_folder: bool
    is_link: bool
    closed: bool  # hidden or `.git`, and so not entered
    ignored: bool


@dataclass(eq=False, slots=True)
class Listing:
    """The items of one folder. `folder`, `paths` and `may_hold_keys` are absolute."""

    folder: str
    stable: bool = False  # it holds for as long as the folder's own times do
    items: list[Item] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # of the items
    inside: list[Place] = field(default_factory=list)  # the folders to enter
    closed: list[str] = field(default_factory=list)
    locked: list[str] = field(default_factory=list)  # matched by a read-only glob
    special: list[str] = field(default_factory=list)  # such as sockets and named pipes
    may_hold_keys: list[str] = field(default_factory=list)
    keys: tuple[Times | None, list[Path]] = (None, [])  # those that did, and the times then


def times_of(paths: Iterable[str]) -> Times | None:
    """Return a value that changes whenever one of the files does, or None if one is missing."""
    try:
        return list(map(_TIMES, map(os.lstat, paths)))
    except OSError:
        return None


@functools.lru_cache(maxsize=256)
def _patterns(text: str) -> Patterns:
    """The same object for the same text, so that the listings below it stay valid."""
    return Patterns(text.split("\n"))


class _Ignores(NamedTuple):
    """The .gitignore files that apply to a folder, nearest first, each with the relative path."""

    files: tuple[tuple[str, Patterns], ...] = ()

    def match(self, name: str) -> bool:
        verdicts = (patterns.verdict(prefix + name) for prefix, patterns in self.files)
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def adding(self, file: Path) -> "_Ignores":
        try:
            text, _ = as_text(read_bytes(file, file.name), file.name)
        except (OSError, ToolError):
            return self
        return _Ignores((("", _patterns(text)), *self.files))

    def down(self, name: str) -> "_Ignores":
        return _Ignores(tuple((prefix + name, patterns) for prefix, patterns in self.files))


def is_ignored(folder: Path, top: Path) -> bool:
    """Whether the repository at `top` ignores a folder in it."""
    ignores = _Ignores()
    for part in folder.relative_to(top).parts:
        ignores, top = ignores.adding(top / ".gitignore"), top / part
        if ignores.match(f"{part}/"):
            return True
        ignores = ignores.down(f"{part}/")
    return False


def inherited_ignores(folder: Path, root: Path) -> _Ignores:
    """What a folder inherits, from the top of the repository that holds the workspace."""
    place = next((p for p in (root, *root.parents) if os.path.lexists(p / ".git")), root)
    ignores = _Ignores()
    for part in folder.relative_to(place).parts:
        ignores, place = ignores.adding(place / ".gitignore"), place / part
        # A workspace that the repository ignores is no part of it, and would look empty.
        foreign = root.is_relative_to(place) and ignores.match(f"{part}/")
        ignores = _Ignores() if foreign else ignores.down(f"{part}/")
    return ignores
