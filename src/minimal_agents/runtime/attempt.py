"""One tool call on its way through the pipeline."""

import asyncio
import hashlib
import json
from functools import cached_property
from typing import Any

from ..contracts import events as ev
from ..contracts.messages import ToolCall
from ..log.state import Step
from .menu import Delegation, Menu
from .scope import Scope
from .tool_context import CallContext

UNTRUSTED = "untrusted"
_SOURCES_NAMED = 5


class Attempt:
    def __init__(self, scope: Scope, step: Step, call: ToolCall, menu: Menu) -> None:
        assert isinstance(step.opened, ev.ToolProposed)
        self.scope, self.journal, self.step = scope, scope.journal, step
        self.proposal, self.key = step.opened, step.opened.step
        self.call, self.menu = call, menu
        self.tool = tool = menu.tools.get(call.name)
        self.delegates = isinstance(tool, Delegation)
        self.repeatable = tool is not None and (tool.risk == "read" or tool.idempotent)

    @property
    def in_doubt(self) -> bool:
        """Whether an unsafe start is logged, and no result."""
        return bool(self.step.started and self.step.started.effect)

    @cached_property
    def meaning(self) -> dict[str, Any]:
        """The arguments as the tool will understand them, in its order, however they are spelt."""
        assert self.tool
        meaning = self.tool.meaning_of(self.call.arguments)
        order = self.tool.get_schema().get("properties", ())
        return {**{name: None for name in order if name in meaning}, **meaning}

    @property
    def effect(self) -> str:
        """Equal for two valid calls that would do the same."""
        text = json.dumps([self.call.name, self.meaning], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def keep_notes(self, context: CallContext) -> None:
        for name, value in context.notes.items():
            self.scope.note(name, value)

    def mark_untrusted(self) -> None:
        """Note that outside content has come. Being in the log, the mark outlasts any summary."""
        first = str(next(iter(self.call.arguments.values()), ""))
        source = f"{self.call.name}({first[:100]})"
        sources = self.scope.state.notes.get(UNTRUSTED, [])
        if source not in sources:
            self.scope.note(UNTRUSTED, [*sources, source][-_SOURCES_NAMED:])

    def context(self) -> CallContext:
        inner = Scope(self.journal, self.key, self.scope.kit, self.scope)
        if not self.delegates:
            inner.effects = asyncio.Lock()  # this call may hold the outer one
        return CallContext(inner, self.step.started.idempotency_key if self.step.started else "")
