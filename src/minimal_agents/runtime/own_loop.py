"""Steps for an agent that keeps its own list of messages and runs its own loop."""

import copy
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..contracts.messages import LLMResponse, ToolCall
from ..threads import block_on
from ..tools.results import to_plain
from .asking import Prompt
from .inference import guard, infer
from .journal import Suspended
from .menu import menu_for
from .pipeline import call_tool
from .scope import Scope

T = TypeVar("T")


def wait_for(scope: Scope, step: Coroutine[Any, Any, T]) -> T:
    """Take a step from a thread."""
    try:
        return block_on(step, scope.loop)
    except Suspended as suspension:
        scope.halt = suspension  # in case a bare `except` swallows it
        raise


async def complete(scope: Scope, prompt: Prompt) -> LLMResponse:
    key = scope.next_key()
    guard(scope, key, prompt)
    reply = await infer(scope, key, prompt)
    scope.offered_calls = reply.tool_calls
    return copy.deepcopy(reply)  # the state keeps the original for the next pass


async def relay_call(scope: Scope, name: str, arguments: dict[str, Any]) -> str:
    """Run a call that the agent passes on from the model, and return the message for the model."""
    key, call = scope.next_key(), ToolCall.read("", name, to_plain(arguments))
    # Arguments that could not be read reach the agent as {}, and must still run nothing.
    broken = (c for c in scope.offered_calls if c.fault and c.arguments == call.arguments)
    call = next((c for c in broken if c.name == name), call)
    return (await call_tool(scope, key, call, menu_for(scope, key))).to_message()
