"""One tool call on its way through the pipeline."""

import asyncio
import hashlib
import json
from functools import cached_property

from ..contracts import events as ev
from ..contracts.messages import ToolCall
from ..session.state import Step
from .menu import Delegation, Menu
from .scope import Scope
from .tool_context import CallContext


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
    def effect(self) -> str:
        """Equal for two valid calls that would do the same, however their arguments are spelt."""
        assert self.tool
        meaning = json.dumps(
            [self.tool.name, self.tool.meaning_of(self.call.arguments)], sort_keys=True
        )
        return hashlib.sha256(meaning.encode()).hexdigest()[:16]

    def context(self) -> CallContext:
        inner = Scope(self.journal, self.key, self.scope.kit, self.scope)
        if not self.delegates:
            inner.effects = asyncio.Lock()  # this call may hold the outer one
        return CallContext(inner, self.step.started.idempotency_key if self.step.started else "")
