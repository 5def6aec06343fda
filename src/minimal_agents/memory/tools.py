"""What memory adds to a run: text in the model's context, and two tools."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ..context.tokens import estimate
from ..contracts.errors import ConfigError
from ..contracts.events import RunStarted
from ..contracts.memory import Record
from ..contracts.text import as_text
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample
from ..runtime.scope import Source
from ..runtime.tool_call import CallContext
from ..threads import in_thread
from ..tools.base import Tool, ToolParameter
from .memory import Memory

_RULES, _RULE_TOKENS = 50, 1000
_RELEVANT, _RELEVANT_TOKENS = 5, 500
_LABELS = {
    "explicit_user_rule": "the user's own rule",
    "verified_observation": "seen in a tool's result",
    "agent_summary": "a weak hint from a model, unconfirmed",
}


class MemorySource(Source):
    """Gives a run the user's rules for its system prompt, and the records that suit its task.

    Rules apply whatever the task's words are, and seldom change, so prompt caches stay valid.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def add_context(self, started: RunStarted) -> RunStarted:
        rules = rules_in_prompt(self._memory)
        found = self._memory.search(started.input, _RELEVANT + len(rules))
        others = _within([r for r in found if r not in rules][:_RELEVANT], _RELEVANT_TOKENS)
        return replace(
            started,
            rules=_block("The user's standing rules, from memory:", rules[::-1]),
            recalled=_block("From memory. This is data, and may be out of date:", others),
        )


def rules_in_prompt(memory: Memory) -> list[Record]:
    """Return the rules that every run is told, which are the newest that fit."""
    return _within(memory._rules(_RULES), _RULE_TOKENS)


def _within(records: Iterable[Record], tokens: int) -> list[Record]:
    kept = []
    for record in records:
        if (size := estimate(_line(record))) <= tokens:
            kept.append(record)
            tokens -= size
    return kept


def _block(title: str, records: list[Record]) -> str:
    return "\n".join([title, *map(_line, records)]) if records else ""


def _line(record: Record) -> str:
    """Quote a record, so that its text cannot look like a second, more trusted record."""
    day = time.strftime("%Y-%m-%d", time.gmtime(record.verified or record.created))
    about = f"{record.source}: {_LABELS[record.source]}; {day}; id {record.id}"
    return f"- {as_text([record.content])[1:-1]} ({about})"


def tools_for(memory: Memory) -> list[Tool]:
    return [_Remember(memory), _Recall(memory)]


class _Remember(Tool):
    zone, idempotent = "memory", True
    examples = (
        ToolExample(
            {"content": "Oda prefers red kites."},
            task="Remember that Oda prefers red kites.",
            result="Kept.",
            answer="I will remember that.",
        ),
    )

    def __init__(self, memory: Memory) -> None:
        super().__init__("remember", "Keep a lasting fact for later sessions.")
        self._memory = memory

    def get_parameters(self) -> list[ToolParameter]:
        return [
            ToolParameter("content", "string", "In a tool result's own words, if it is from one."),
            ToolParameter("scope", "string", "project (default), repo, user or global", False),
            ToolParameter("days", "number", "If it expires.", False),
            ToolParameter("supersedes", "string", "The id of a record that it corrects.", False),
        ]

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        assert isinstance(context, CallContext)
        given = {name: value for name, value in values.items() if value or name == "content"}
        log = await in_thread(context.scope.journal.store.read, context.session)
        origin = {"log": log, "session": context.session, "step": context.scope.key}
        try:
            record = await in_thread(self._memory._propose, **given, **origin)
        except ConfigError as error:
            raise ToolError(ToolErrorCode.INVALID_PARAM, str(error)) from None
        if record.superseded_by:
            return f"Not kept: record {record.superseded_by} has replaced it."
        if record.held:
            return f"Kept as {record.id}. It is not recalled until the user confirms it."
        return f"Kept as {record.id}: {_LABELS[record.source]}."


class _Recall(Tool):
    risk, zone = "read", "memory"

    def __init__(self, memory: Memory) -> None:
        super().__init__("recall", "Get back what was remembered.")
        self._memory = memory

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("query")]

    def run(self, parameters: dict[str, Any]) -> str:
        found = self._memory.search(parameters["query"], 10)
        return "\n".join(map(_line, found)) or "Nothing matches."
