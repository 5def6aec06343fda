import pytest

from minimal_agents import ToolRegistry
from minimal_agents.mcp import InMemoryMCPClient, register_mcp_tools
from minimal_agents.tools import ToolParameter
from tests.support.scripts import call, scripted

TEXT = {"text": {"type": "string"}}


@pytest.mark.parametrize(
    "parameters",
    [None, TEXT, {"type": "object", "properties": TEXT}, [ToolParameter("text", "string")]],
)
def test_a_handlers_dict_reaches_the_model_whole(parameters):
    client, registry = InMemoryMCPClient(), ToolRegistry()
    client.register_tool("echo", "Echo", lambda a: {"text": a["text"], "n": 1}, parameters)
    register_mcp_tools(client, registry)
    assert (client.list_tools()[0].name, registry.list_tools()) == ("echo", ["mcp_echo"])
    agent, backend = scripted([call("mcp_echo", text="你好"), "ok"], registry)
    agent.run("go")
    assert backend.calls[1]["messages"][-1]["content"] == (
        '{"status": "success", "text": "你好", "data": {"text": "你好", "n": 1}}'
    )


def annotated(text: dict):
    return text["text"]


@pytest.mark.parametrize(
    ("handler", "parameters"),
    [
        (lambda text: text, TEXT),
        (lambda text: text, {"type": "object", "properties": TEXT}),
        (lambda text: text, [ToolParameter("text")]),
        (lambda text: text, None),
        (lambda text="", end="": text + end, TEXT),
        (lambda *, text: text, TEXT),
        (lambda **named: named["text"], TEXT),
        (lambda: "你好", None),
        (lambda given, text="": given["text"], TEXT),
        (annotated, TEXT),
    ],
)
def test_a_handler_gets_named_arguments_or_one_dict(handler, parameters):
    client, registry = InMemoryMCPClient(), ToolRegistry()
    client.register_tool("echo", "Echo", handler, parameters)
    register_mcp_tools(client, registry)
    takes_none = not handler.__code__.co_varnames
    assert registry.execute_tool("mcp_echo", {} if takes_none else {"text": "你好"}).text == "你好"
