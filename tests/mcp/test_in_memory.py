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
