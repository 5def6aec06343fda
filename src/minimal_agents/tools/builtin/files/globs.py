"""The globs that a model gives to `list_files` and `search`."""

import re

from ....contracts.tools import ToolError, ToolErrorCode
from ....permission import braces
from .workspace import Patterns

SPECIAL = re.compile(r"[*?\[]|\{.*,.*\}")

_MAX_WILDCARDS = 6  # matching a glob takes time exponential in their number
# Web frameworks name files [id], [[...slug]], [id=integer] or post-[id].
# A set may be beside one, so the first reading takes only brackets that start a name literally.
_ROUTES = [re.compile(before + r"\[+[\w.=-]+\]+") for before in (r"(?<![^/])", r"(?<!\\)")]
_OPTIONAL_ROUTE = re.compile(r"\[\[[\w.=-]+\]\]")  # which is never meant as a set
_UNSUPPORTED = re.compile(r"^!|[!@+*?]\(.*\)|\||\{\w+\.\.\w+\}|\*.*[,;] ?\*")


def compile_glob(folder: str, glob: str) -> Patterns:
    """Match `glob` under a folder, whose name is taken literally. "" is the workspace."""
    try:
        choices = braces.expand(glob)
    except ValueError as error:
        raise ToolError(ToolErrorCode.INVALID_PARAM, str(error)) from None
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


def _escape(name: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", name)
