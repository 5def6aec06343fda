import json

import pytest
from msgspec.structs import replace

from minimal_agents.contracts.errors import ModelError
from minimal_agents.contracts.messages import Image, Message, ToolCall, Usage
from minimal_agents.contracts.model import ReasoningDelta, Request, Retrying, TextDelta
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers import anthropic as anthropic_messages
from minimal_agents.providers.anthropic import AnthropicMessages
from minimal_agents.providers.http.failures import RetryPolicy
from minimal_agents.providers.profiles import PROFILES
from minimal_agents.providers.repair import request as repair_request
from tests.support.model_server import ModelServer, Raw, error
from tests.support.sdk_types import anthropic_faults
from tests.support.vendor_streams import anthropic_events, as_anthropic, sse

QUICK = RetryPolicy(backoff=0.001, retries=1)
KEY = "sk-0123456789abcdef"
READ = ToolSpec("read", "Read.", {"type": "object"})
HI = Request([Message("system", "Be brief."), Message("user", "hi")], [READ])
CALL = {"id": "c1", "name": "read", "arguments": {"p": "文件"}}
REDACTED = {"type": "redacted_thinking", "data": "SECRET"}
FULL = {"content": "你好\u2028😀", "reasoning": "hmm", "extra": [REDACTED]}
FULL["tool_calls"] = [CALL, {"id": "c2", "name": "read", "arguments": ""}]
OK = as_anthropic(content="ok")


def ignore(delta):
    pass


async def ask(replies, request=HI):
    deltas = []
    with ModelServer(replies) as server:
        model = AnthropicMessages("m", server.url, KEY, retry_policy=QUICK)
        return await model.respond(request, deltas.append), deltas, server


async def advance(model, request):
    reply = await model.respond(request, ignore)
    results = [Message("tool", "text", call.name, call.id) for call in reply.tool_calls]
    return replace(request, messages=[*request.messages, reply.to_message(), *results])


def thoughts(body):
    blocks = (block for message in body["messages"] for block in message["content"])
    return [block["thinking"] for block in blocks if block["type"] == "thinking"]


async def test_the_official_sdk_reads_a_stream_as_we_do_and_sends_the_same_headers():
    from anthropic import Anthropic, DefaultHttpxClient

    ours, deltas, sent = await ask([as_anthropic(**FULL)])
    with ModelServer([as_anthropic(**FULL)]) as server:
        direct, url = DefaultHttpxClient(trust_env=False), server.url.removesuffix("/v1")
        with (
            Anthropic(base_url=url, api_key=KEY, http_client=direct) as client,
            client.messages.stream(model="m", max_tokens=9, messages=[]) as stream,
        ):
            theirs = stream.get_final_message()
    thinking, redacted, text, *uses = theirs.content
    assert (ours.content, ours.reasoning) == (text.text, thinking.thinking)
    assert ours.opaque["blocks"][:2] == [thinking.to_dict(), redacted.to_dict()]
    assert ours.tool_calls == [ToolCall(use.id, use.name, use.input) for use in uses]
    assert (ours.stop, ours.model) == (theirs.stop_reason, theirs.model)
    assert ours.usage == Usage(100, theirs.usage.output_tokens, 70, 4, 20)
    assert "".join(d.text for d in deltas if type(d) is TextDelta) == FULL["content"]
    assert "".join(d.text for d in deltas if type(d) is ReasoningDelta) == "hmm"
    assert sent.paths == server.paths
    headers = AnthropicMessages("m", PROFILES["anthropic"].base_url, KEY).headers()
    assert headers == {n: server.headers[0][n] for n in ("anthropic-version", "Authorization")}


@pytest.mark.parametrize("base", ["/anthropic", "/anthropic/v1/", "/anthropic/v1/messages"])
async def test_a_gateway_gets_the_old_version_and_key_header_at_the_same_path(base):
    with ModelServer([OK]) as server:
        await AnthropicMessages("m", server.url.removesuffix("/v1") + base, KEY).respond(HI, ignore)
    assert server.paths == ["/anthropic/v1/messages"]
    assert server.headers[0]["anthropic-version"] == "2023-06-01"
    assert server.headers[0]["x-api-key"] == KEY


async def test_a_request_with_images_and_options_fits_the_sdks_types():
    picture = Image.from_bytes(b"\x89PNG..")
    calls = (ToolCall("functions.read:0", "fs.read"), ToolCall("b", "fs.read"))
    messages = [
        Message("system", "Be brief."),
        Message("user", "", images=(picture, Image("https://example.com/a.png"))),
        Message("assistant", " ", tool_calls=calls),
        Message("tool", "a chart", "fs.read", "functions.read:0", images=(picture,)),
        Message("tool", "", "fs.read", "b"),
        Message("system", "Hurry."),
    ]
    options = {"max_completion_tokens": 50, "stop": "END", "user": "u", "reasoning_effort": "low"}
    options["tool_choice"] = {"type": "function", "function": {"name": "fs.read"}}
    options["parallel_tool_calls"] = False
    request = Request(messages, [replace(READ, name="fs.read")], options)

    def call_it(body):
        return as_anthropic(tool_calls=[{"name": body["tools"][0]["name"]}])

    reply, _, server = await ask([call_it], request)
    [body] = server.requests
    assert anthropic_faults(body) == []
    assert anthropic_faults({**body, "stop": ["END"]}) == ["body.stop is unknown"]
    assert anthropic_faults({**body, "messages": [{"role": "user", "content": [{"type": "text"}]}]})
    assert [call.name for call in reply.tool_calls] == ["fs.read"]
    assert (body["max_tokens"], body["stop_sequences"]) == (50, ["END"])
    name = body["tools"][0]["name"]
    assert body["tool_choice"] == {"type": "tool", "name": name, "disable_parallel_tool_use": True}
    user, assistant, results, _ = (message["content"] for message in body["messages"])
    assert [block["source"]["type"] for block in user] == ["base64", "url"]
    assert [use["id"] for use in assistant] == [result["tool_use_id"] for result in results]
    assert not set(".:") & set(assistant[0]["id"] + name)
    assert results[0]["content"][1] == user[0]
    assert json.dumps(body).count("cache_control") in range(2, 5)


async def test_a_schema_is_closed_and_is_dropped_if_refused():
    schema = {"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 1}}}
    refusal = error(400, "output_config.format: Extra inputs are not permitted")
    _, _, server = await ask([refusal, OK], replace(HI, tools=(), schema=schema))
    first, second = server.requests
    assert anthropic_faults(first) == []
    assert first["output_config"]["format"]["schema"] == {
        "type": "object",
        "properties": {"minimum": {"type": "integer"}},
        "additionalProperties": False,
    }
    assert "tool_choice" not in first and "output_config" not in second


async def test_thinking_returns_intact_even_when_empty_or_unsigned_and_after_a_restart():
    unsigned, unknown = {"type": "thinking", "thinking": "raw"}, {"type": "novel", "x": 1}
    first = as_anthropic(reasoning="", extra=[REDACTED, unsigned, unknown], tool_calls=[CALL])
    with ModelServer([first, OK, OK]) as server:
        request = await advance(AnthropicMessages("m", server.url), replace(HI, cache={}))
        await advance(AnthropicMessages("m", server.url), replace(request, cache={}))
        await advance(AnthropicMessages("other", server.url), request)
    use = {"type": "tool_use", "id": "c1", "name": "read", "input": {"p": "文件"}}
    empty = {"type": "thinking", "thinking": "", "signature": "SIG "}
    assert server.requests[1]["messages"][1]["content"] == [empty, REDACTED, unsigned, unknown, use]
    assert [block["type"] for block in server.requests[2]["messages"][1]["content"]] == ["tool_use"]


def reworded(at):
    def change(request):
        messages = list(request.messages)
        messages[at] = replace(messages[at], content="shortened")
        return replace(request, messages=messages)

    return change


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda request: request, ["a", "b"]),
        (lambda request: replace(request, tools=[READ, replace(READ, name="more")]), []),
        (reworded(0), []),
        (reworded(1), []),
        (reworded(3), ["a"]),
    ],
)
async def test_signed_thinking_is_stripped_from_where_the_conversation_changed(change, kept):
    replies = [as_anthropic(reasoning=thought, tool_calls=[CALL]) for thought in "abc"]
    with ModelServer([*replies, OK]) as server:
        model = AnthropicMessages("m", server.url)
        request = await advance(model, await advance(model, replace(HI, cache={})))
        await advance(model, await advance(model, change(request)))
    assert thoughts(server.requests[2]) == kept
    assert thoughts(server.requests[3]) == [*kept, "c"]


async def test_a_refused_signature_is_left_out_from_then_on_and_later_thinking_is_kept():
    a, b = (as_anthropic(reasoning=thought, tool_calls=[CALL]) for thought in "ab")
    refusal = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    with ModelServer([a, refusal, b, OK, refusal, refusal]) as server:
        model, request = AnthropicMessages("m", server.url), replace(HI, cache={})
        for _ in range(3):
            request = await advance(model, request)
        with pytest.raises(ModelError, match="signature"):
            await advance(model, request)
    assert list(map(thoughts, server.requests)) == [[], ["a"], [], ["b"], ["b"], []]


@pytest.mark.parametrize("module", [repair_request, anthropic_messages])
async def test_each_message_is_encoded_and_summed_once(monkeypatch, module):
    encoded, encode = [], module.encode
    monkeypatch.setattr(module, "encode", lambda value: encoded.append(value) or encode(value))
    with ModelServer(lambda body: as_anthropic(reasoning="hmm", tool_calls=[CALL])) as server:
        model, request = AnthropicMessages("m", server.url), replace(HI, cache={})
        for _ in range(10):
            request = await advance(model, request)
    assert repr(encoded).count("SIG hmm") == len(thoughts(server.requests[-1])) == 9


@pytest.mark.parametrize(
    ("refusal", "word", "then_sent"),
    [
        ("system.0.cache_control: Extra inputs are not permitted", "cache_control", False),
        ("Expected `thinking` or `redacted_thinking`, but found `text`", "budget_tokens", False),
        ("The `content[].thinking` in the thinking mode must be passed back", "signature", True),
        ("reasoning_content is missing in assistant tool call message", "signature", True),
    ],
)
async def test_a_servers_demand_is_met_on_the_next_attempt(refusal, word, then_sent):
    messages = [*HI.messages, Message("assistant", "Hello."), Message("user", "Again.")]
    options = {"thinking": {"type": "enabled", "budget_tokens": 20_000}}
    _, _, server = await ask([error(400, refusal), OK], Request(messages, options=options))
    assert [word in json.dumps(body) for body in server.requests] == [not then_sent, then_sent]
    assert list(map(anthropic_faults, server.requests)) == [[], []]
    assert server.requests[0]["max_tokens"] > 20_000


async def test_a_stream_cut_anywhere_before_its_stop_reason_is_asked_again():
    whole = anthropic_events(FULL)
    for end in range(1, len(whole) - 1):
        reply, deltas, _ = await ask([Raw(sse(whole[:end]), then="drop"), OK])
        assert (reply.content, reply.tool_calls) == ("ok", [])
        assert Retrying in map(type, deltas)


async def test_only_the_call_at_the_output_cap_is_kept_from_running():
    calls = [CALL, {**CALL, "id": "c2", "arguments": '{"p": "a'}]
    reply, _, _ = await ask([as_anthropic(tool_calls=calls, stop="max_tokens")])
    assert reply.stop == "length"
    assert ["output limit" in call.fault for call in reply.tool_calls] == [False, True]


async def test_calls_that_failed_their_schema_are_discarded():
    reply, _, _ = await ask([as_anthropic(tool_calls=[CALL], stop="schema_enforcement_failed")])
    assert reply.tool_calls == [] and "schema" in reply.fault


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (as_anthropic(tool_calls=[CALL], stop="refusal"), "moderation"),
        (as_anthropic(content="a", stop="model_context_window_exceeded"), "overflow"),
        (Raw(sse([{"type": "error", "error": {"type": "overloaded_error"}}])), "server"),
        (Raw({"type": "error", "error": {"message": "prompt is too long"}}), "overflow"),
        (Raw(sse([{"type": "content_block_start", "index": 0, "content_block": 3}])), "unusable"),
        (Raw({"choices": []}), "unusable"),
    ],
)
async def test_a_failure_inside_http_200_is_named(reply, fault):
    with pytest.raises(ModelError) as raised:
        await ask([reply, reply])
    assert raised.value.fault == fault


async def test_unknown_events_single_bytes_and_an_unstreamed_reply_are_read():
    start, *rest = anthropic_events(FULL)
    stream = sse([start, {"type": "novel", "delta": 1}, *rest])
    reply, _, _ = await ask([Raw([bytes([byte]) for byte in stream])])
    assert reply.content == FULL["content"]
    whole = {**start["message"], "content": [{"type": "text", "text": "ok"}]}
    reply, deltas, _ = await ask([Raw(whole)])
    assert (reply.content, deltas) == ("ok", [TextDelta("ok")])
