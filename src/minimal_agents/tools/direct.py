"""Calling a tool outside any run: no log, no policy and no time limit."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolResponse
from ..threads import background_loop, block_on, running_loop
from .base import Tool

# Set while a blocking agent runs, so that its direct calls become steps. None: not inside a run.
gate: ContextVar[Callable[[Tool, dict[str, Any]], ToolResponse | None] | None] = ContextVar(
    "gate", default=None
)


class DirectContext:
    """The `ToolContext` of a call that belongs to no session."""

    session, deps = "", None

    def __init__(self, notes: dict[str, Any] | None = None) -> None:
        self.idempotency_key = uuid.uuid4().hex
        self.metadata: dict[str, Any] = {}
        self._notes = {} if notes is None else notes

    def note(self, key: str, value: Any) -> None:
        self._notes[key] = value

    def noted(self, key: str) -> Any:
        return self._notes.get(key)

    def artifact(self, name: str) -> str | None:
        return None

    async def ask(self, prompt: str) -> str:
        raise ConfigError("This tool asks the agent's model, so it works only inside a run.")


def run_directly(
    tool: Tool, arguments: dict[str, Any], notes: dict[str, Any] | None = None
) -> ToolResponse:
    if (through := gate.get()) and (response := through(tool, arguments)):
        return response
    call = tool.execute_call(arguments, DirectContext(notes))
    if running_loop() is not background_loop():
        return block_on(call)
    with ThreadPoolExecutor(1) as pool:  # the background loop cannot wait for itself
        return pool.submit(asyncio.run, call).result()
