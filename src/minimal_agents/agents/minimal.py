"""Ask the model, run the tools that it calls, and repeat until it answers."""

from typing import Any

from ..core.agent_base import AgentBase
from ..runtime.run import Run


class MinimalAgent(AgentBase):
    async def solve(self, run: Run, task: str) -> Any:
        return await run.loop(task, output_type=run.output_type)
