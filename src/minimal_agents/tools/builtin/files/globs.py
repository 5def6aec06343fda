"""Globs: those that a model gives to the tools, and those in `hidden` and `read_only`."""

import fnmatch
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....contracts.tools import ToolError, ToolErrorCode
from ....permission import braces

SPECIAL = re.compile(r"[*?\[]|\{.*,.*\}")

_MAX_WILDCARDS = 6  # matching a glob takes time exponential in their number
# Web frameworks name files [id], [[...slug]], [id=integer] or post-[id].
# A set may be beside one, so the first reading takes only brackets that start a name literally.
_ROUTES = [re.compile(before + r"\[+[\w.=-]+\]+") for before in (r"(?<![^/])", r"(?<!\\)")]
_OPTIONAL_ROUTE = re.compile(r"\[\[[\w.=-]+\]\]")  # which is never meant as a set
_SET = re.compile(r"\\.|\[[!^]?\]?[^\]/]*\]")  # or an escaped character, which starts no set
_UNSUPPORTED = re.compile(r"^!|[!@+*?]\(.*\)|\||\{\w+\.\.\w+\}|\*.*[,;] ?\*")


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec

        rules: list[Any] = []
        endings = ["(?!)"]
        for line in lines:
            try:
                parsed = GitIgnoreSpec.from_lines([_SET.sub(_without_nesting, line)]).patterns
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
        """Whether the last part of a path is matched, or None if no pattern applies."""
        # Most entries fail this quick test of the name, and skip the slow check of each rule.
        if not self._ending.match(path.rstrip("/").rpartition("/")[2]):
            return None
        return self._spec.check_file(path).include


def compile_glob(folder: str, glob: str) -> Patterns:
    """Match `glob` under a folder, whose name is taken literally. "" is any folder."""
    try:
        choices = _choices(glob)
    except ValueError as error:
        raise ToolError(ToolErrorCode.INVALID_PARAM, str(error)) from None
    if any(len(re.findall(r"\*\*?", choice)) > _MAX_WILDCARDS for choice in choices):
        message = f"A glob may have {_MAX_WILDCARDS} wildcards (* or **)."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    lines = (_escape(folder) + reading for reading in _readings(choices))
    return Patterns(re.sub(r"^[!#]", r"\\\g<0>", line) for line in lines)


def compile_guard(option: str, entries: Iterable[str | Path], root: Path) -> Patterns:
    """Match, in lower case, all that the globs of `hidden` or `read_only` can mean."""
    lines = []
    for entry in entries:
        if isinstance(entry, Path) and not re.search(r"[*{]", str(entry)):
            continue
        glob = entry if isinstance(entry, str) else (root / entry.expanduser()).as_posix()
        sign, glob = "!" * glob.startswith("!"), os.path.expanduser(glob.removeprefix("!"))
        if os.path.isabs(glob) and (real := Path(os.path.realpath(glob))).is_relative_to(root):
            glob = "/" + real.relative_to(root).as_posix() + "/" * glob.endswith("/")
        glob = re.sub(r"^\./", "/", glob).lower()
        try:
            choices = _choices(glob)
            if not os.path.lexists(root / entry):
                refuse_other_syntax(glob)
        except (ValueError, ToolError) as error:
            warnings.warn(f"{option} {entry} may protect nothing. {error}", stacklevel=1)
            choices = [glob]
        choices += [re.sub(r"(?<!\\)\[(?=.*/)", r"\\[", choice) for choice in choices]
        lines += [sign + reading for reading in _readings(choices)]
    return Patterns(lines)


def refuse_other_syntax(glob: str) -> None:
    """For a glob that matched nothing: raise if that may be because it was not understood."""
    if found := _UNSUPPORTED.search(glob):
        message = f"A glob cannot have {found[0]!r}."
        advice = "Use only *, **, ?, [abc] and {a,b}."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)


def _choices(glob: str) -> list[str]:
    """Expand the braces, and read `**.ts` as `**/*.ts`."""
    return [re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", choice) for choice in braces.expand(glob)]


def _readings(choices: list[str]) -> list[str]:
    """Each glob with its brackets read as names, and as sets."""
    literal = [route.sub(lambda name: _escape(name[0]), c) for c in choices for route in _ROUTES]
    return list(dict.fromkeys(literal + [c for c in choices if not _OPTIONAL_ROUTE.search(c)]))


def _without_nesting(found: re.Match[str]) -> str:
    """Python warns of a set that starts with `[`, so start it with NUL, which no path holds."""
    return "[\0" + found[0][1:] if found[0].startswith("[[") else found[0]


def _escape(name: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", name)
