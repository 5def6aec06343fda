"""Think aloud, act, and think again, until the model calls `Finish`."""

import sys
from typing import Any

from ..contracts.text import as_text
from ..core.agent_base import AgentBase, Output
from ..runtime.run import Run
from ..tools.base import Tool, ToolParameter

_INSTRUCTIONS = (
    "Work step by step. Call Thought to reason about what to do next, other tools to act, "
    "and Finish to give the final answer."
)


class _Thought(Tool):
    risk = "read"

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("reasoning", "string", "What you know, and what you will do next.")]

    async def run(self, parameters: dict[str, Any]) -> str:
        return "Noted."


class _Finish(Tool):
    risk = "read"
    max_output = sys.maxsize  # the final answer must never be cut

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("answer", "string", "The whole answer, as the user will read it.")]

    def read_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Accept a number or an object as the answer, by converting it to text."""
        return {name: as_text(value) for name, value in arguments.items() if value is not None}

    async def run(self, parameters: dict[str, Any]) -> Any:
        return parameters["answer"]


_TOOLS = (_Thought("Thought", "Reason before acting."), _Finish("Finish", "Give the final answer."))


class ReActAgent(AgentBase[Output]):
    """Reasons through a `Thought` tool between actions, and answers through a `Finish` tool."""

    _loop_tools = _TOOLS

    async def solve(self, run: Run, task: str) -> Any:
        return await run.loop(
            task,
            instructions=_INSTRUCTIONS,
            tools=_TOOLS,
            until="Finish",
            output_type=run.output_type,
        )

    def _turn_limit(self) -> int:
        return self.config.max_react_steps
