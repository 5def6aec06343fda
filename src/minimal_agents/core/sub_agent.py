"""An agent as another agent's tool."""

import re
from typing import TYPE_CHECKING, Any

from ..contracts.observation import ToolResponse
from ..contracts.tools import ToolContext
from ..runtime.menu import Delegation
from ..runtime.tool_context import CallContext
from ..threads import in_thread
from ..tools.base import ToolParameter
from . import working

if TYPE_CHECKING:
    from .agent_base import AgentBase


class SubAgent(Delegation):
    risk = "read"  # handing over does nothing by itself; each call inside is judged

    def __init__(self, agent: "AgentBase", name: str | None, description: str | None) -> None:
        role = (agent.system_prompt or "").strip().partition("\n")[0][:200]
        super().__init__(
            name or re.sub(r"\W+", "_", agent.name),
            description or f"Hand a task to the agent {agent.name}. {role}".strip(),
        )
        self._agent = agent

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("task", "string", "The whole task. The agent sees nothing else.")]

    async def _invoke(self, values: dict[str, Any], context: ToolContext) -> Any:
        agent = self._agent
        if not isinstance(context, CallContext):  # called directly, outside any run
            return await in_thread(agent.run, values["task"])
        job = working.assign(agent, values["task"], {}, working.overrides_run(agent))
        outcome = await working.work_under(agent, context.scope, job, [])
        note = "[Stopped at a limit, so this is partial.] " if outcome.status == "limit" else ""
        return ToolResponse.success(note + outcome.text)
