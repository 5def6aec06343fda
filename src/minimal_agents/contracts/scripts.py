"""What a script's interpreter and the runtime know of each other."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from .tools import ToolResponse


class Call(NamedTuple):
    tool: str
    arguments: dict[str, Any]


class ScriptStopped(Exception):
    """Ends a script or a rehearsal, and says why. The script cannot catch it."""


# Makes calls of one tool, and returns their results up to the first that fails. A result is None
# if the call was held back.
MakeCalls = Callable[[Sequence[Call]], Awaitable[Sequence[ToolResponse | None]]]
# Runs the script again, and gives the calls that it has not made yet to this function.
Rehearse = Callable[[MakeCalls], Awaitable[None]]
