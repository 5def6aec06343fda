import json

import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.threads import block_on
from minimal_agents.tools import Tool, ToolParameter, ToolRegistry, tool


class Repeat(Tool):
    def __init__(self):
        super().__init__("repeat", "Repeat a word.")

    def get_parameters(self):
        return [ToolParameter("word", "string", "", True), ToolParameter("n", "int", "", False, 2)]

    async def run(self, parameters):
        return parameters["word"] * parameters["n"]


def add(a: int, b: int):
    return a + b


def test_tools_keep_their_order_and_names_are_sorted():
    registry = ToolRegistry([Repeat(), add])
    assert [entry["function"]["name"] for entry in registry.to_openai_tools()] == ["repeat", "add"]
    assert registry.list_tools() == ["add", "repeat"]


def test_a_subclass_is_checked_and_gets_its_defaults():
    registry = ToolRegistry([Repeat()])
    assert registry.execute_tool("repeat", {"word": "a", "n": None}).text == "aa"
    assert registry.execute_tool("repeat", {"word": "a", "n": 3.0}).text == "aaa"
    assert registry.execute_tool("repeat", {}).error_info["code"] == "invalid_input"
    assert registry.execute_tool("repeat", [1]).error_info["code"] == "invalid_input"
    assert registry.execute_tool("nope", {}).error_info["code"] == "not_found"


def test_a_function_takes_keywords_one_string_or_one_dict():
    registry = ToolRegistry()
    registry.register_function(add, name="plus")
    registry.register_function("shout", "Shout.", lambda text: text.upper())
    registry.register_function(name="pick", func=lambda params: params["a"])
    assert registry.execute_tool("plus", '{"a": 1, "b": 2}').data == {"output": 3}
    for arguments in ("hi", {"input": "hi"}, {"text": "hi"}):
        assert registry.execute_tool("shout", arguments).text == "HI"
    for arguments in ({"a": "x"}, {"params": {"a": "x"}}):
        assert registry.execute_tool("pick", arguments).text == "x"


def test_renaming_a_tool_keeps_its_guards():
    made = ToolRegistry().register_function(tool(add, risk="write", confirm=True), name="plus")
    assert (made.name, made.risk, made.confirm) == ("plus", "write", True)


async def test_a_direct_call_works_inside_any_loop():
    async def call():
        return ToolRegistry([Repeat()]).execute_tool("repeat", "a").text

    assert await call() == block_on(call()) == "aa"


def test_two_tools_with_one_name_are_refused():
    with pytest.raises(ConfigError, match="Two tools"):
        ToolRegistry([Repeat(), Repeat()])


def test_a_schema_never_loads_another_document(tmp_path):
    other = tmp_path / "other.json"
    other.write_text(json.dumps({"type": "string"}))

    class Referring(Repeat):
        def get_schema(self):
            return {"type": "object", "properties": {"word": {"$ref": other.as_uri()}}}

    assert "never fetched" in ToolRegistry([Referring()]).execute_tool("repeat", "a").text
