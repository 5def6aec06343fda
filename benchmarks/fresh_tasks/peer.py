"""The same tasks under pydantic-ai, with the same tools, on the embedded model's llama.cpp server.

Install pydantic-ai at the version in benchmarks/peers/constraints.txt to use this.
"""

from typing import Any

from pydantic_ai import Agent, AgentRunError, Tool, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from minimal_agents import AgentConfig, ToolRegistry
from minimal_agents.providers.embedded.model import server_for
from minimal_agents.providers.repair.request import plain_result

MAX_TOKENS = 1024  # of one reply; without a limit, a model that repeats itself never stops


async def converse(text: str, tools: list[Any], model: str) -> tuple[str, str, int]:
    """Run one task at pydantic-ai's defaults, and return its status, answer and number of calls.

    A tool's error goes to the model as text. By default it would end the run.
    """
    server, registry, calls = server_for(model.removeprefix("local:")), ToolRegistry(tools), []

    def as_peers(spec: Any) -> Tool:
        def call(**arguments: Any) -> str | None:
            calls.append(spec.name)
            return plain_result(registry.execute_tool(spec.name, arguments).to_message())

        return Tool.from_schema(call, spec.name, spec.description, spec.parameters)

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=server.key)
    agent = Agent(
        OpenAIChatModel(model, provider=provider),
        tools=[as_peers(tool.to_spec()) for tool in registry],
        model_settings={"max_tokens": MAX_TOKENS, "timeout": 3600},
    )
    limits = UsageLimits(request_limit=AgentConfig().max_tool_iterations + 1)
    try:
        return "done", (await agent.run(text, usage_limits=limits)).output, len(calls)
    except AgentRunError as error:
        return type(error).__name__, "", len(calls)
