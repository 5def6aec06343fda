from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from minimal_agents.contracts.errors import ConfigError, ModelError
from minimal_agents.contracts.messages import LLMResponse, Message, ToolCall, Usage
from minimal_agents.contracts.model import Request, TextDelta
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers.backend import BackendModel, ScriptedLLMBackend

ADD = ToolSpec("add", "Add.", {"type": "object"})
REQUEST = Request([Message("user", "hi")], [ADD], {"temperature": 0})


async def ask(complete):
    model = BackendModel(SimpleNamespace(complete=complete), "m")
    return await model.respond(REQUEST, lambda delta: None)


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "x", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]},
        {"content": "x", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        LLMResponse("x", [ToolCall("", "add", {"a": 1})]),
        SimpleNamespace(content="x", tool_calls=[SimpleNamespace(name="add", arguments={"a": 1})]),
    ],
)
async def test_any_shape_of_reply_is_read_and_calls_get_ids(reply):
    answer = await ask(lambda messages, tools: reply)
    [call] = answer.tool_calls
    assert (answer.content, call.name, call.arguments) == ("x", "add", {"a": 1})
    assert call.id


async def asynchronous(messages, **options):
    return " ".join(options)


@pytest.mark.parametrize(
    ("complete", "expected"),
    [
        (lambda messages: messages[0]["content"], "hi"),
        (lambda chat, menu: menu[0]["function"]["name"], "add"),
        (lambda *, messages, temperature: str(temperature), "0"),
        (lambda messages, tools, tool_choice: tool_choice, "auto"),
        (asynchronous, "tools tool_choice temperature"),
    ],
)
async def test_a_backend_gets_the_arguments_that_it_takes(complete, expected):
    assert (await ask(complete)).content == expected


async def test_a_backend_that_raises_gives_a_model_error_with_the_cause():
    with pytest.raises(ModelError, match="ZeroDivisionError") as caught:
        await ask(lambda messages: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("reply", [None, 3, {"text": "hi"}])
async def test_a_reply_of_no_known_shape_is_refused(reply):
    with pytest.raises(ModelError, match="return a string"):
        await ask(lambda messages: reply)


def test_wrong_constructor_arguments_are_refused():
    with pytest.raises(ConfigError, match="complete"):
        BackendModel(object(), "m")
    with pytest.raises(ConfigError, match="list"):
        ScriptedLLMBackend("hello")


async def test_a_script_plays_in_order_records_requests_and_runs_out():
    counted = {"content": "b", "reasoning": "r", "usage": {"input_tokens": 3}}
    backend = ScriptedLLMBackend([lambda messages, tools: messages[0]["content"], counted])
    model, deltas = BackendModel(backend, "m"), []
    await model.respond(Request(REQUEST.messages), deltas.append)
    assert deltas == [TextDelta("hi")]
    assert await model.respond(REQUEST, deltas.append) == LLMResponse("b", [], "r", Usage(3))
    assert [call["tools"] for call in backend.calls] == [None, [ADD.to_dict()]]
    assert backend.calls[0]["messages"] == [{"role": "user", "content": "hi"}]
    with pytest.raises(ModelError, match="ran out at call 3"):
        await model.respond(REQUEST, deltas.append)


def test_threads_each_get_a_reply_of_their_own():
    replies = [str(number) for number in range(200)]
    backend = ScriptedLLMBackend(replies)
    with ThreadPoolExecutor(8) as pool:
        played = list(pool.map(lambda _: backend.complete([]).content, replies))
    assert sorted(played, key=int) == replies
