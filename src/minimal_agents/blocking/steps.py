"""Model calls and tool calls that blocking code makes from a thread."""

import copy
import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ..context.builder import Prompt
from ..contracts.messages import LLMResponse, ToolCall
from ..contracts.tools import ToolResponse
from ..log.journal import Suspended
from ..runtime.call_step import ToolCallStep
from ..runtime.model_call import call_model
from ..runtime.run import Run
from ..runtime.scope import Scope, enclosing_scope
from ..runtime.tool_call import call_tool
from ..threads import block_on
from ..tools.base import Tool
from ..tools.results import to_plain

T = TypeVar("T")


def take_step(scope: Scope, step: Coroutine[Any, Any, T]) -> T:
    """Run a step on the run's event loop, and wait for it on this thread."""
    try:
        return block_on(step, scope.execution.loop)
    except Suspended as suspension:
        scope.halt = suspension  # in case a bare `except` catches it
        raise


def complete(scope: Scope, prompt: Prompt) -> LLMResponse:
    """Call a model. Past the turn limit the agent may still ask one question without tools."""
    reply = take_step(scope, call_model(scope, prompt, extra_turns=0 if prompt.tools else 1))
    return copy.deepcopy(reply)  # the state keeps the original for a resume


def log_own_complete(cls: Any, as_a_step: Callable[..., LLMResponse]) -> None:
    """Patch a model class that defines `complete`, so that inside a run the call is a step."""
    own = cls.complete

    @functools.wraps(own)
    def complete(self: Any, *args: Any, **options: Any) -> Any:
        return (as_a_step if enclosing_scope() else own)(self, *args, **options)

    cls.complete = complete


def relay_call(scope: Scope, name: str, arguments: dict[str, Any]) -> str:
    """Run a call that the agent passes on from the model, and return the message for the model."""

    async def relay() -> ToolResponse:
        key, call = scope.next_key(), ToolCall.read("", name, to_plain(arguments))
        # Arguments that could not be read reach the agent as {}, and must still run nothing.
        broken = (c for c in scope.requested if c.fault and c.arguments == call.arguments)
        call = next((c for c in broken if c.name == name), call)
        return await call_tool(ToolCallStep(scope, key, call, scope.visible_tools(key)))

    return take_step(scope, relay()).to_message()


def direct_call(tool: Tool, arguments: dict[str, Any]) -> ToolResponse | None:
    """Make a direct call of a tool a step. Outside a run, return None."""
    scope = enclosing_scope()
    return take_step(scope, Run(scope).call(tool, arguments)) if scope else None
