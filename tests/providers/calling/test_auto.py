"""What `auto` makes of a server's template, and of calls that arrive as text."""

import pytest

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent, tool
from minimal_agents.contracts.messages import Message
from minimal_agents.contracts.model import Request
from minimal_agents.providers.connect import connect
from tests.support.model_server import DONE, ModelServer, Raw, chunk
from tests.support.scripts import call, calls

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OSLO, LIMA = call("weather", city="Oslo"), call("weather", city="Lima")


@tool(risk="read")
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


async def converse(replies, model="m", caps=None, task="Weather?", turns=5, **options):
    """Return the result, and the bodies of the requests."""
    with ModelServer(replies, {"/props": {"chat_template_caps": caps or {}}}) as server:
        llm = HelloAgentsLLM(model, base_url=server.url, **options)
        config = AgentConfig(max_tool_iterations=turns)
        result = await MinimalAgent("t", llm, tools=[weather], config=config).session().send(task)
    return result, server.requests


async def read(text, task="Weather?", calling="auto"):
    """Return the reply to one request whose text comes a character at a time, and its deltas."""
    stream, deltas = [*(chunk({"content": c}) for c in text), chunk({}, "stop"), DONE], []
    with ModelServer([Raw(b"".join(stream))]) as server:
        model = connect("m", base_url=server.url, calling=calling)
        request = Request([Message("user", task)], [weather.to_spec()])
        return await model.respond(request, deltas.append), [delta.text for delta in deltas]


@pytest.mark.parametrize("calling", ["auto", "text"])
@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"\n```json\n{CALL}\n```\n",
        f"```\n<tool_call>\n{CALL}\n</tool_call>\n```",
        f"<tool_call>{CALL}</tool_call>",
        f"<|python_tag|>{CALL.replace('arguments', 'parameters')}",
        f'{{"type": "function", "function": {CALL}}}',
        CALL.replace("name", "tool"),
    ],
)
async def test_a_call_that_arrives_as_text_is_a_call_and_is_not_shown(text, calling):
    reply, shown = await read(text, calling=calling)
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("weather", {"city": "Oslo"})]
    assert (reply.content, shown) == ("", [])


async def test_a_list_of_calls_is_read_whole():
    reply, _ = await read(f"[{CALL}, {CALL.replace('Oslo', 'Lima')}]")
    assert [c.arguments["city"] for c in reply.tool_calls] == ["Oslo", "Lima"]


@pytest.mark.parametrize(
    "text",
    [
        f"A call looks like this:\n```json\n{CALL}\n```",
        f"{CALL} is what I would send.",
        CALL.replace("weather", "erase"),
        '{"name": "weather", "description": "The weather.", "parameters": {}}',
        '{"name": "weather"}',
        "[1, 2]",
        "[]",
        "```python\nprint(1)\n```",
    ],
)
async def test_an_answer_that_quotes_json_stays_an_answer(text):
    reply, shown = await read(text)
    assert (reply.content, reply.tool_calls, "".join(shown)) == (text, [], text)


async def test_copied_json_is_an_answer_and_native_recovers_none():
    assert not (await read(CALL, f"Tidy this: {CALL.replace(' ', '')}"))[0].tool_calls
    assert not (await read(CALL, calling="native"))[0].tool_calls


async def test_a_code_block_still_streams():
    assert len((await read("```python\nprint(1)\n```"))[1]) > 5


async def test_after_a_recovered_call_an_unknown_template_is_not_trusted():
    result, (_, second) = await converse([CALL, "Rain."])
    *_, said, told = second["messages"]
    assert result.text == "Rain." and "tools" not in second
    assert "Oslo" in said["content"] and told["content"].startswith("Result: Rain in Oslo")


async def test_a_template_that_shows_calls_stays_native_and_gets_plain_results():
    caps = {"supports_tools": True, "supports_tool_calls": True}
    _, (_, second) = await converse([CALL, "Rain."], "llamacpp:m", caps)
    *_, said, told = second["messages"]
    assert said["tool_calls"] and (told["role"], told["content"]) == (
        "tool",
        "Result: Rain in Oslo",
    )


async def test_a_template_that_drops_calls_gets_them_as_text():
    caps = {"supports_tools": True, "supports_tool_calls": False}
    _, (first,) = await converse(['{"answer": "Rain."}'], "llamacpp:m", caps)
    assert "response_format" in first and "tools" not in first

    _, (_, second) = await converse([OSLO, "Rain."], "llamacpp:m", caps, calling="native")
    assert second["tools"] and second["messages"][-2:] == [
        {"role": "assistant", "content": f"<tool_call>\n{CALL}\n</tool_call>"},
        {"role": "user", "content": "Result: Rain in Oslo"},
    ]


async def test_a_template_that_takes_one_call_gets_a_message_for_each():
    caps = {"supports_parallel_tool_calls": False}
    _, (_, second) = await converse([calls(OSLO, LIMA), "Rain."], "llamacpp:m", caps)
    assert [len(m.get("tool_calls", ())) for m in second["messages"][-4:]] == [1, 0, 1, 0]
    assert second["messages"][-1]["content"] == "Result: Rain in Lima"


@pytest.mark.parametrize("text", [CALL, f"<tool_call>{CALL}</tool_call>"])
async def test_a_call_in_the_closing_turn_is_not_the_answer(text):
    result, _ = await converse([OSLO, text], turns=1)
    assert result.status == "limit" and result.text.endswith("Rain in Oslo")


@pytest.mark.parametrize(
    ("size", "calling"), [(0, "constrained"), (1_711_376_384, "constrained"), (3e9, "reasoned")]
)
@pytest.mark.parametrize("server", ["llamacpp", "ollama"])
async def test_only_a_model_that_is_large_enough_is_asked_for_thoughts(server, size, calling):
    pages = {
        "/props": {"chat_template_caps": {"supports_tool_calls": False}},
        "/v1/models": {"data": [{"meta": {"n_params": size}}]},
        "/api/show": {"capabilities": [], "model_info": {"general.parameter_count": size}},
    }
    with ModelServer(['{"answer": "Rain."}'], pages) as mock:
        request = Request([Message("user", "Weather?")], [weather.to_spec()])
        reply = await connect(f"{server}:m", base_url=mock.url).respond(request, print)
    assert reply.calling == calling


@pytest.mark.parametrize(
    ("listed", "calling"),
    [
        ({"data": {"models": []}}, "constrained"),
        ({"data": [{"meta": {"n_params": None}}]}, "constrained"),
        ({"data": [{"id": "a"}, {"id": "m", "meta": {"n_params": 3e9}}]}, "reasoned"),
    ],
)
async def test_an_unusual_list_of_models_loses_nothing_of_the_template(listed, calling):
    pages = {"/props": {"chat_template_caps": {"supports_tool_calls": False}}, "/v1/models": listed}
    with ModelServer(['{"answer": "Rain."}'], pages) as mock:
        request = Request([Message("user", "Weather?")], [weather.to_spec()])
        reply = await connect("llamacpp:m", base_url=mock.url).respond(request, print)
    assert reply.calling == calling
