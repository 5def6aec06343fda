"""The `run_code` tool."""

import importlib.util
import re
from collections.abc import Sequence
from typing import Any, Protocol

from ....contracts.errors import ConfigError
from ....contracts.scripts import Call, Rehearse, ScriptStopped
from ....contracts.text import as_text
from ....contracts.tools import ToolContext, ToolErrorCode, ToolResponse
from ...base import Tool, ToolParameter
from ...delegation import Delegation

NAME = "run_code"
_DESCRIPTION = """\
Run a Python script. Use it when a task needs many tool calls, a loop, or exact arithmetic.
Your other tools are already defined in it as plain functions, with the same names and parameters. \
Never define or import them. Each returns plain data (text, numbers, lists, dicts), or raises an \
error. `parallel(tool, [argument, ...])` makes many reads at once.
You get back only what the script prints, and its last value. Nothing is kept between scripts. If \
you do not know the shape of a result, print one first. The built-in read_file returns a \
file's whole text, list_files and search return lists, and query_database a dict with "rows".
It can import json, re, math, datetime, decimal, csv, statistics, collections and itertools. It \
reaches files and the network only through tools. There is no async, yield or del.
An example, with other tools than yours:
total = 0
for book in list_books(shelf="A"):
    if get_loan(book["id"])["days"] > 30:
        send_reminder(book["id"])
        total += 1
print(total)"""
_FENCED = re.compile(r"\s*```(?:py|python)?[ \t]*\n(.*?)\n?```\s*", re.DOTALL)


class Steps(Protocol):
    """How a script takes steps. The context of a call inside a run provides it."""

    tools: Sequence[Tool]

    @property
    def is_new(self) -> bool:
        """Whether the log ends here."""

    async def begin(self) -> tuple[str, str]:
        """Return the script's time and random seed, which are the same on every resume."""

    async def make(self, calls: Sequence[Call], rehearse: Rehearse) -> Sequence[ToolResponse]: ...

    def report(self, failed: bool) -> str:
        """Say what people changed or said, and after a failure which effects have happened."""


def code_tool(
    *, max_calls: int = 10_000, max_seconds: float = 30, max_memory: int = 256 * 2**20
) -> Tool:
    """Make `run_code`, with which the model calls its other tools from a sandboxed Python script.

    Each call in a script is judged and logged like any other. `max_seconds` is for the script's own
    computing, without the time of its calls, and `max_memory` is in bytes.
    """
    if importlib.util.find_spec("pydantic_monty") is None:
        raise ConfigError('Scripts need an extra: pip install "minimal-agents[code]"')
    if not all(isinstance(n, int | float) and n > 0 for n in (max_calls, max_seconds, max_memory)):
        raise ConfigError("max_calls, max_seconds and max_memory must be numbers above 0.")
    return RunCode(int(max_calls), max_seconds, int(max_memory))


class RunCode(Delegation):
    risk = "read"  # a script does nothing by itself; each call inside is judged
    in_order = True

    def __init__(self, calls: int, seconds: float, memory: int) -> None:
        super().__init__(NAME, _DESCRIPTION)
        self._limits = calls, seconds, memory

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("code", "string", "The script.")]

    async def execute_call(self, arguments: dict[str, Any], context: ToolContext) -> ToolResponse:
        from pydantic_monty import AsyncMonty

        from .interpreter import Limits, Script

        if not hasattr(context, "script_steps"):
            return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, f"{NAME} needs an agent.")
        steps: Steps = context.script_steps()
        code = script_in(self.meaning_of(arguments)["code"])
        async with AsyncMonty(max_processes=2) as pool:  # the second is for a rehearsal
            script = Script(pool, code, steps.tools, Limits(*self._limits))
            if steps.is_new and (mistakes := await script.mistakes()):
                message = "\n".join(["Nothing was run.", *mistakes])
                advice = "Correct the script, and send all of it again."
                return ToolResponse.error(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)
            try:
                value = await script.run(
                    lambda calls: steps.make(calls, script.rehearse),
                    *await steps.begin(),
                    lambda: steps.is_new,
                )
            except ScriptStopped as stop:
                text = _joined("".join(script.printed), f"The script stopped. {stop}")
                advice = "Do not repeat what has already happened."
                text = _joined(text, steps.report(failed=True))
                return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, text, suggestion=advice)
        text = _joined("".join(script.printed), "" if value is None else as_text(value))
        said = text or "The script ended, and printed nothing."
        return ToolResponse.success(_joined(said, steps.report(failed=False)))


def script_in(text: str) -> str:
    """Models often put a script in a Markdown code block."""
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


def _joined(*parts: str) -> str:
    return "\n".join(part.rstrip("\n") for part in parts if part)
