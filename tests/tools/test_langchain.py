from typing import Annotated

from langchain_core.tools import InjectedToolArg, StructuredTool, Tool, tool

from minimal_agents import ToolRegistry
from tests.support.scripts import call, results, scripted


@tool
def repeat(text: str, times: int = 2, user: Annotated[str, InjectedToolArg] = "") -> str:
    """Repeat a text."""
    return text * times


def test_the_model_sees_no_injected_argument_and_calls_are_checked():
    replies = [call("repeat", times=3), call("repeat", text="好", times="3"), "ok"]
    agent, backend = scripted(replies, [repeat])
    agent.run("go")
    shown = backend.calls[0]["tools"][0]["function"]
    assert shown["description"] == "Repeat a text."
    assert list(shown["parameters"]["properties"]) == ["text", "times"]
    refused, done = map(str, results(backend))
    assert "text: missing" in refused
    assert "好好好" in done


def test_async_single_input_and_json_schema_tools_run():
    @tool
    async def double(n: int) -> int:
        """Double a number."""
        return 2 * n

    schema = {"type": "object", "properties": {"word": {"type": "string"}}}
    size = StructuredTool(name="size", args_schema=schema, func=lambda word: len(word))
    registry = ToolRegistry([double, size, Tool("shout", lambda text: text.upper(), "Shout.")])
    assert registry.execute_tool("double", {"n": 4}).text == "8"
    assert registry.execute_tool("size", {"word": "abc"}).text == "3"
    assert registry.execute_tool("shout", "hi").text == "HI"
