"""Patterns in the syntax of .gitignore, and the files that hold them."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...contracts.tools import ToolError
from .disk import as_text, read_bytes


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec

        rules: list[Any] = []
        endings = ["(?!)"]
        for line in lines:
            try:
                parsed = GitIgnoreSpec.from_lines([line]).patterns
            except (ValueError, re.error):
                continue  # as git does
            if parsed and parsed[0].include is not None:
                rules += parsed
                last = line.strip().removeprefix("!").rstrip("/").rpartition("/")[2]
                odd = re.search(r"\\|\[[\[^]|^\s", last) or line[0].isspace()
                endings.append(fnmatch.translate("*" if odd else last))
        self._spec = GitIgnoreSpec(rules)
        self._ending = re.compile("|".join(endings))

    def verdict(self, path: str) -> bool | None:
        """Whether the last part of a path is matched, or None if no line speaks of it."""
        # One look at the name spares most entries the rule-by-rule check.
        if not self._ending.match(path.rstrip("/").rpartition("/")[2]):
            return None
        return self._spec.check_file(path).include


class Ignores(NamedTuple):
    """The .gitignore files that speak for one folder, nearest first, with the way down to it."""

    files: tuple[tuple[str, Patterns], ...] = ()

    def match(self, name: str) -> bool:
        verdicts = (patterns.verdict(way + name) for way, patterns in self.files)
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def adding(self, file: Path) -> "Ignores":
        try:
            text, _ = as_text(read_bytes(file, file.name), file.name)
        except (OSError, ToolError):
            return self
        return Ignores((("", Patterns(text.split("\n"))), *self.files))

    def down(self, name: str) -> "Ignores":
        return Ignores(tuple((way + name, patterns) for way, patterns in self.files))


def inherited(folder: Path, root: Path) -> Ignores:
    """What a folder inherits, from the top of the repository that holds the workspace."""
    place = next((p for p in (root, *root.parents) if os.path.lexists(p / ".git")), root)
    ignores = Ignores()
    for part in folder.relative_to(place).parts:
        ignores, place = ignores.adding(place / ".gitignore"), place / part
        # A workspace that the repository ignores is no part of it, and would look empty.
        foreign = root.is_relative_to(place) and ignores.match(f"{part}/")
        ignores = Ignores() if foreign else ignores.down(f"{part}/")
    return ignores
