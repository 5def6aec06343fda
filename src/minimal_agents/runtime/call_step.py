"""A proposed tool call and its result, and the kinds of tool that the loop treats apart."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..context.tool_selection import VisibleTools
from ..contracts import events as ev
from ..contracts.messages import ToolCall
from ..contracts.tools import ToolError, ToolResponse
from ..log.state import Step, digest
from ..tools.base import Tool
from ..tools.delegation import Delegation
from ..tools.schema import OutputType
from .scope import AgentSpec, Scope


class AgentTool(Tool):
    """A tool that leads to another agent: a sub-agent, or a handoff."""

    risk = "read"  # handing over does nothing by itself; each call of that agent is judged

    def spec_for(self, metadata: Mapping[str, Any]) -> AgentSpec:
        """Return that agent's spec, for a session with this metadata."""
        raise NotImplementedError


class Handoff(AgentTool):
    """A tool whose successful call ends the loop, and lets another agent give the answer."""

    async def take_over(self, scope: Scope, task: str, note: str, output: OutputType | None) -> Any:
        raise NotImplementedError


def runs_in_parallel(tool: Tool | None) -> bool:
    """Whether a call of this tool may run beside other such calls."""
    if isinstance(tool, Delegation):
        return not tool.in_order
    return tool is not None and tool.risk == "read"


class CallResult(NamedTuple):
    response: ToolResponse
    unknown: bool = False  # the call may or may not have taken effect
    resolved_effect: str = ""  # the `effect` of an earlier call whose result this really is
    reconciled: bool = False  # the tool's `reconcile` function gave the result


@dataclass(eq=False)
class ToolCallStep:
    """A proposed call, with all that is needed to judge and run it."""

    scope: Scope
    key: str
    call: ToolCall
    tools: VisibleTools
    slot: int | None = None  # its place among the calls of the model's latest reply
    offered: Sequence[str] = ()  # the names of the tools in the request that got that reply
    for_model: bool = True  # a model reads the result, so a long one is cut
    window: int | None = None  # the result may take a quarter of these tokens
    # For a script's call that needs a person: returns the seq of a question that approves it, or 0.
    ask_for_all: Callable[[], Awaitable[int]] | None = None
    approved_in: int = 0
    script: "ToolCallStep | None" = None  # the call whose script makes this one

    def __post_init__(self) -> None:
        self.tool = self.tools.by_name.get(self.call.name)

    @property
    def reads_only(self) -> bool:
        """Whether the call changes nothing. A built-in tool may decide that by its arguments."""
        if only_reads := getattr(self.tool, "only_reads", None):
            return bool(only_reads(self.call.arguments))
        return self.tool is not None and self.tool.risk == "read"

    @property
    def repeatable(self) -> bool:
        return self.tool is not None and (self.reads_only or self.tool.idempotent)

    @cached_property
    def logged(self) -> Step:
        """The events of this step so far."""
        return self.scope.state.run.steps[self.key]

    @property
    def proposal(self) -> ev.ToolProposed:
        assert isinstance(self.logged.opened, ev.ToolProposed)
        return self.logged.opened

    @property
    def interrupted(self) -> bool:
        """Whether an unsafe call was started earlier, and has no result."""
        return bool(self.logged.started and self.logged.started.effect)

    @cached_property
    def meaning(self) -> dict[str, Any]:
        """The arguments as the tool will understand them, in its order, however they are spelt."""
        assert self.tool
        meaning = self.tool.meaning_of(self.call.arguments)
        order = self.tool.get_schema().get("properties", ())
        return {**{name: None for name in order if name in meaning}, **meaning}

    @cached_property
    def effect(self) -> str:
        """A digest that is equal for two valid calls that would do the same.

        A built-in tool may list arguments that do not count, such as a command's time limit.
        """
        ignored = getattr(self.tool, "incidental_arguments", ())
        return self._digest({k: v for k, v in self.meaning.items() if k not in ignored})

    def _digest(self, meaning: dict[str, Any]) -> str:
        return digest(json.dumps([self.call.name, meaning], sort_keys=True))

    @property
    def unknown_effect(self) -> str:
        """This call's `effect`, if it or an equal call was started and has no known outcome."""
        if self.logged.started:
            return self.logged.started.effect
        if self.tool and not self.reads_only and (unknown := self.scope.state.unknown_effects):
            with contextlib.suppress(ToolError):  # invalid arguments are equal to nothing
                digests = self.effect, self._digest(self.meaning)  # format 1 counts every argument
                return next((effect for effect in digests if effect in unknown), "")
        return ""
