"""An agent as another agent's tool."""

import re
from typing import TYPE_CHECKING, Any

from ..contracts.errors import ConfigError, ModelError
from ..contracts.tools import ToolContext, ToolErrorCode, ToolResponse
from ..runtime.menu import Delegation
from ..runtime.tool_context import CallContext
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

    async def execute_call(self, arguments: dict[str, Any], context: ToolContext) -> ToolResponse:
        agent = self._agent
        if not isinstance(context, CallContext):  # called directly, outside any run
            return await super().execute_call(arguments, context)
        task, scope = self.meaning_of(arguments)["task"], context.scope
        job = working.assign(agent, task, {}, working.overrides_run(agent))
        try:
            outcome = await working.work_under(agent, scope, job, [])
        except Exception as error:
            # An outage or a wrong setting fails the whole run, which can then resume in here.
            outage = isinstance(error, ModelError) and error.fault != "unusable"
            if outage or isinstance(error, ConfigError):
                raise
            message = f"{agent.name} failed: {error} {scope.state.run.effects(scope.key)}"
            return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message.strip())
        note = "[Stopped at a limit, so this is partial.] " if outcome.status == "limit" else ""
        return ToolResponse.success(note + outcome.text)

    def run(self, parameters: dict[str, Any]) -> Any:
        return self._agent.run(parameters["task"])
