"""The globs that a model gives to `list_files` and `search`."""

import re

from ....contracts.tools import ToolError, ToolErrorCode
from .workspace import Patterns

SPECIAL = re.compile(r"[*?\[]|\{.*,.*\}")

_MAX_WILDCARDS = 6  # matching a glob takes time exponential in their number
_MAX_CHOICES = 64
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
# Web frameworks name files [id], [[...slug]], [id=integer] or post-[id].
# A set may be beside one, so the first reading takes only brackets that start a name literally.
_ROUTES = [re.compile(before + r"\[+[\w.=-]+\]+") for before in (r"(?<![^/])", r"(?<!\\)")]
_OPTIONAL_ROUTE = re.compile(r"\[\[[\w.=-]+\]\]")  # which is never meant as a set
_UNSUPPORTED = re.compile(r"^!|[!@+*?]\(.*\)|\||\{\w+\.\.\w+\}|\*.*[,;] ?\*")


def compile_glob(folder: str, glob: str) -> Patterns:
    """Match `glob` under a folder, whose name is taken literally. "" is the workspace."""
    choices = _expand(glob)
    if any(len(re.findall(r"\*\*?", choice)) > _MAX_WILDCARDS for choice in choices):
        message = f"A glob may have {_MAX_WILDCARDS} wildcards (* or **)."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    literal = [route.sub(lambda name: _escape(name[0]), c) for c in choices for route in _ROUTES]
    choices = literal + [choice for choice in choices if not _OPTIONAL_ROUTE.search(choice)]
    lines = (_escape(folder) + choice for choice in dict.fromkeys(choices))
    return Patterns(re.sub(r"^[!#]", r"\\\g<0>", line) for line in lines)


def refuse_other_syntax(glob: str) -> None:
    """For a glob that matched nothing: raise if that may be because it was not understood."""
    if found := _UNSUPPORTED.search(glob):
        message = f"A glob cannot have {found[0]!r}."
        advice = "Use only *, **, ?, [abc] and {a,b}."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)


def _expand(glob: str) -> list[str]:
    done, waiting = [], [glob]
    for glob in waiting:  # grows as it is read
        if found := _BRACES.search(glob):
            start, end = glob[: found.start()], glob[found.end() :]
            waiting += [start + part.strip() + end for part in found[1].split(",")]
        else:
            done.append(glob)
        if len(done) > _MAX_CHOICES or len(waiting) > 2 * _MAX_CHOICES:
            message = f"The braces of a glob may give {_MAX_CHOICES} choices."
            raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    return done


def _escape(name: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", name)
