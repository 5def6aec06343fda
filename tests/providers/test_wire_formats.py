import json
from itertools import pairwise

import pytest

from minimal_agents import HelloAgentsLLM, MinimalAgent
from minimal_agents.contracts.events import ToolProposed
from minimal_agents.contracts.model import ReasoningDelta
from tests.support.model_server import ModelServer, Raw
from tests.support.sdk_types import anthropic_faults, responses_faults
from tests.support.vendor_streams import as_anthropic, as_responses

FORMATS = {
    "chat": (dict, "messages", lambda body: []),
    "messages": (as_anthropic, "messages", anthropic_faults),
    "responses": (as_responses, "input", responses_faults),
}


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def script(wire, call_id):
    play = FORMATS[wire][0]
    calls = [{"id": f"{call_id}{n}", "name": "double", "arguments": {"n": n}} for n in (21, 50)]
    thought = f"thought-{wire}"
    return [play(reasoning=thought, tool_calls=calls), play(reasoning=thought, content="42")]


def agent_at(server, wire, store):
    """A new agent each time, so that all it knows comes from the log."""
    llm = HelloAgentsLLM(model="m", base_url=server.url, calling="native", profile={"wire": wire})
    return MinimalAgent("maths", llm, tools=[double], store=str(store))


def unmarked(value):
    return json.loads(json.dumps(value).replace(', "cache_control": {"type": "ephemeral"}', ""))


@pytest.mark.parametrize("wire", ["messages", "responses"])
async def test_each_request_extends_the_last_one_across_restarts(wire, tmp_path):
    _, field, faults = FORMATS[wire]
    with ModelServer([*script(wire, "a"), *script(wire, "b")]) as server:
        for task in ("Double 21 and 50.", "Again."):
            result = await agent_at(server, wire, tmp_path / "log.db").session("s").send(task)
            assert (result.text, result.usage.cached_tokens) == ("42", 140)
    assert list(map(faults, server.requests)) == [[]] * 4
    for before, after in pairwise(map(unmarked, server.requests)):
        assert len(after[field]) > len(before[field])
        assert {**after, field: after[field][: len(before[field])]} == before
    assert json.dumps(server.requests[-1]).count(f'"thought-{wire}"') == 3
    if wire == "messages":
        assert all("cache_control" in r[field][-1]["content"][-1] for r in server.requests)


async def test_a_session_moves_through_every_format_and_reasoning_stays_with_its_origin(tmp_path):
    with (
        ModelServer([*script("chat", "functions.double:"), "42"]) as chat,
        ModelServer(script("messages", "toolu_")) as messages,
        ModelServer(script("responses", "call_")) as responses,
    ):
        route = [(chat, "chat"), (messages, "messages"), (responses, "responses"), (chat, "chat")]
        for server, wire in route:
            session = agent_at(server, wire, tmp_path / "log.db").session("s")
            assert (await session.send("Double 21 and 50.")).text == "42"
    for (server, wire), results in zip(route[1:], (4, 6, 6), strict=True):
        body = server.requests[-1]
        sent = json.dumps(body)
        assert FORMATS[wire][2](body) == []
        assert [name for name in FORMATS if f"thought-{name}" in sent] == [wire]
        marks = ('"tool_result"', '"function_call_output"', '"tool_call_id"')
        assert sum(map(sent.count, marks)) == results
        assert ("functions.double:" in sent) == (wire == "chat")


@pytest.mark.parametrize("wire", FORMATS)
async def test_think_tags_and_leaked_calls_are_read_in_every_format(wire, tmp_path):
    play, _, faults = FORMATS[wire]
    leak = '<tool_call>{"name": "double", "arguments": {"n": 21}}</tool_call>'
    with ModelServer([play(content=leak), play(content="<think>hmm</think>42")]) as server:
        session = agent_at(server, wire, tmp_path / "log.db").session("s")
        shown = [item async for item in session.stream("Double 21.")]
    assert session.result.text == "42"
    assert [item.tool for item in shown if isinstance(item, ToolProposed)] == ["double"]
    assert "".join(item.text for item in shown if isinstance(item, ReasoningDelta)) == "hmm"
    assert faults(server.requests[1]) == []
    assert "<tool_call>" not in json.dumps(server.requests[1])


@pytest.mark.parametrize("wire", FORMATS)
@pytest.mark.parametrize("framing", [b"event: error\ndata: %b\n\n", b"error: %b\n\n"])
async def test_an_error_event_is_classified_whatever_it_holds(wire, framing, tmp_path):
    with ModelServer([Raw(framing % b"insufficient balance")]) as server:
        result = await agent_at(server, wire, tmp_path / "log.db").session().send("Go")
    assert (result.status, len(server.requests)) == ("failed", 1)
    assert "no credit or quota" in result.text
