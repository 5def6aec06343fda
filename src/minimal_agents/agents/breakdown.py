"""Has the model break a task into a list, and reads that list however it was written."""

import contextlib
import re
from typing import Any

from ..contracts.errors import ModelError
from ..contracts.text import as_text
from ..runtime.run import Run
from ..tools.output import OutputType

_INSTRUCTIONS = (
    "Do not do the task yet. Break it into at most {most} {noun}, as few as it needs, each one "
    'sentence that can be acted on. Reply with JSON alone: {{"{noun}": ["...", "..."]}}'
)
_NUMBERED = re.compile(
    r"^[ \t#*]*(?:(?:step|第|步骤)\s*)?[(（]?\d{1,3}\s*步?(?:\.(?!\d)|[)）、:：．])\**\s*(\S.*)$",
    re.IGNORECASE | re.MULTILINE,
)
_BULLETED = re.compile(r"^[-*•][ \t]+(?:\[[ x]\] )?(\S.*)$", re.MULTILINE)


async def break_down(run: Run, task: str, noun: str, most: int) -> list[str]:
    """The steps or items of a task. With no usable list, the task itself is the only one."""
    planner = run.child("plan", history=True, skill=False)
    instructions = _INSTRUCTIONS.format(noun=noun, most=most)
    try:
        reply = await planner.ask(task, instructions=instructions, max_repairs=0)
    except ModelError as error:
        if error.fault != "unusable":
            raise
        reply = ""
    return read_list(reply, noun)[:most] or [task]


def read_list(reply: str, noun: str) -> list[str]:
    """From JSON, bare or fenced, or else from a numbered or bulleted list."""
    entries: list[Any] = _NUMBERED.findall(reply) or _BULLETED.findall(reply)
    wanted = {"type": "object", "properties": {noun: {"type": "array"}}, "required": [noun]}
    try:
        entries = OutputType(wanted).parse(reply)[noun]
    except ValueError:
        with contextlib.suppress(ValueError):
            entries = entries or OutputType({"type": "array", "items": {"type": "string"}}).parse(
                reply
            )
    return [text for entry in entries if (text := _text_of(entry).strip())]


def _text_of(entry: Any) -> str:
    if isinstance(entry, dict):
        return ": ".join(value for value in entry.values() if isinstance(value, str))
    return "" if entry is None else as_text(entry)


def progress(results: list[tuple[str, str]]) -> str:
    lines = (f"{number}. {part} => {result}" for number, (part, result) in enumerate(results, 1))
    return "\n".join(lines) or "None"
