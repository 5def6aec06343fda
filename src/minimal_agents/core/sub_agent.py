"""An agent as another agent's tool."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

from ..contracts.errors import ConfigError, ModelError
from ..contracts.tools import ToolContext, ToolErrorCode, ToolResponse
from ..runtime.run import run_sub_agent
from ..runtime.scope import AgentSpec
from ..runtime.tool_call import CallContext, Delegation
from ..tools.base import ToolParameter


class Agent(Protocol):
    """What a sub-agent's tool needs of the agent."""

    name: str
    system_prompt: Any

    def run(self, input_text: str) -> Any: ...

    def _spec(
        self, options: Mapping[str, Any], metadata: Mapping[str, Any], nested: bool = False
    ) -> AgentSpec: ...


class SubAgent(Delegation):
    """Hands a task to an agent, which starts with an empty context."""

    risk = "read"  # handing over does nothing by itself; each call inside is judged

    def __init__(self, agent: Agent, name: str | None, description: str | None) -> None:
        prompt = agent.system_prompt if isinstance(agent.system_prompt, str) else ""
        role = prompt.strip().partition("\n")[0][:200]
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
        try:
            spec = agent._spec({}, scope.state.metadata, nested=True)
            outcome = await run_sub_agent(scope, spec, task, [])
        except Exception as error:
            # An outage or a wrong setting fails the whole run, which can then resume in here.
            outage = isinstance(error, ModelError) and error.fault != "unusable"
            if outage or isinstance(error, ConfigError):
                raise
            message = f"{agent.name} failed: {error} {scope.state.run.describe_effects(scope.key)}"
            return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message.strip())
        note = "[Stopped at a limit, so this is partial.] " if outcome.status == "limit" else ""
        return ToolResponse.success(note + outcome.text)

    def run(self, parameters: dict[str, Any]) -> Any:
        return self._agent.run(parameters["task"])
