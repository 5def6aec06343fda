"""The plain tool loop."""

from typing import Any

from ..core.agent_base import AgentBase, Output
from ..runtime.run import Run


class MinimalAgent(AgentBase[Output]):
    """Asks the model and runs the tools that it calls, until it answers. Start with this agent."""

    async def solve(self, run: Run, task: str) -> Any:
        return await run.loop(task, output_type=run.output_type)
