"""What a script's interpreter and the runtime know of each other."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from .tools import ToolResponse

# True inside a tool that a script has called. A script cannot read a note that says "there is
# more", so a built-in tool then gives it a whole result as plain data, or else an error.
for_script: ContextVar[bool] = ContextVar("for_script", default=False)
MOST_FOR_A_SCRIPT = 10_000  # rows, files or matches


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
