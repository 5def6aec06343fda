import pytest
from msgspec.structs import replace

from minimal_agents.contracts.errors import ModelError
from minimal_agents.contracts.messages import Image, Message, ToolCall, Usage
from minimal_agents.contracts.model import ReasoningDelta, Request, Retrying, TextDelta
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers.http.failures import RetryPolicy
from minimal_agents.providers.openai.responses import Responses
from tests.support.model_server import ModelServer, Raw, error
from tests.support.sdk_types import responses_faults
from tests.support.vendor_streams import as_responses, responses_events, sse

QUICK = RetryPolicy(backoff=0.001, retries=1)
KEY = "sk-0123456789abcdef"
READ = ToolSpec("read", "Read.", {"type": "object"})
HI = Request([Message("system", "Be brief."), Message("user", "hi")], [READ])
CALL = {"id": "c1", "name": "read", "arguments": {"p": "文件"}}
FULL = {"content": "你好\u2028😀", "reasoning": "hmm", "tool_calls": [CALL, {**CALL, "id": "c2"}]}
OK = as_responses(content="ok")


async def ask(replies, request=HI):
    deltas = []
    with ModelServer(replies) as server:
        model = Responses("m", server.url, KEY, retry_policy=QUICK)
        return await model.respond(request, deltas.append), deltas, server


async def advance(model, request):
    reply = await model.respond(request, lambda delta: None)
    results = [Message("tool", "text", call.name, call.id) for call in reply.tool_calls]
    return replace(request, messages=[*request.messages, reply.to_message(), *results])


def thoughts(body):
    return [item["encrypted_content"] for item in body["input"] if item.get("type") == "reasoning"]


async def test_the_official_sdk_reads_a_stream_as_we_do():
    from openai import DefaultHttpxClient, OpenAI

    ours, deltas, sent = await ask([as_responses(**FULL)])
    with ModelServer([as_responses(**FULL)]) as server:
        direct = DefaultHttpxClient(trust_env=False)
        with (
            OpenAI(base_url=server.url, api_key=KEY, http_client=direct) as client,
            client.responses.stream(model="m", input="hi") as stream,
        ):
            texts = [e.delta for e in stream if e.type == "response.output_text.delta"]
            theirs = stream.get_final_response()
    reasoning, _, *calls = theirs.output
    assert ours.content == theirs.output_text == FULL["content"]
    assert ours.reasoning == reasoning.summary[0].text
    assert ours.tool_calls == [ToolCall.read(c.call_id, c.name, c.arguments) for c in calls]
    assert (ours.stop, ours.model) == (theirs.status, theirs.model)
    assert ours.usage == Usage(theirs.usage.input_tokens, theirs.usage.output_tokens, 70, 4, 20)
    assert deltas == [ReasoningDelta("h"), ReasoningDelta("mm"), *map(TextDelta, texts)]
    assert sent.paths == server.paths
    assert sent.headers[0]["authorization"] == server.headers[0]["authorization"]


async def test_a_request_with_images_and_options_fits_the_sdks_types():
    picture = Image.from_bytes(b"\x89PNG..")
    messages = [
        Message("user", "Look.", images=(picture,)),
        Message("assistant", "Yes.", tool_calls=(ToolCall("x" * 90, "fs.read"),)),
        Message("tool", "a chart", "fs.read", "x" * 90, images=(picture,)),
    ]
    options = {"max_tokens": 50, "reasoning_effort": "low", "reasoning": {"summary": "auto"}}
    options["tool_choice"] = {"type": "function", "function": {"name": "fs.read"}}
    options["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}
    options["verbosity"] = "low"
    request = Request(messages, [replace(READ, name="fs.read")], options)

    def call_it(body):
        return as_responses(tool_calls=[{"name": body["tools"][0]["name"]}])

    reply, _, server = await ask([call_it], request)
    [body] = server.requests
    assert responses_faults(body) == []
    assert responses_faults({**body, "max_tokens": 1}) == ["body.max_tokens is unknown"]
    assert responses_faults({**body, "tools": [READ.to_dict()]})
    assert [call.name for call in reply.tool_calls] == ["fs.read"]
    assert (body["max_output_tokens"], body["store"]) == (50, False)
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert set(body["text"]) == {"format", "verbosity"}
    user, _, call, result = body["input"]
    assert user["content"][1]["image_url"] == result["output"][1]["image_url"] == picture.url
    assert call["call_id"] == result["call_id"] and len(call["call_id"]) <= 64
    assert call["name"] == body["tool_choice"]["name"] == body["tools"][0]["name"] != "fs.read"


async def test_a_schema_needs_no_tool_and_is_dropped_if_refused():
    refusal = error(400, "Invalid schema for response_format 'answer'")
    _, _, server = await ask([refusal, OK], replace(HI, tools=(), schema={"type": "object"}))
    first, second = server.requests
    assert responses_faults(first) == []
    assert first["text"]["format"]["schema"]["type"] == "object"
    assert "tool_choice" not in first and "text" not in second


async def test_items_return_intact_and_only_to_their_origin():
    full = {**FULL, "extra": [{"type": "novel", "id": "n1"}]}
    with ModelServer([as_responses(**full), OK, OK]) as server:
        request = await advance(Responses("m", server.url), replace(HI, cache={}))
        await advance(Responses("m", server.url), request)
        await advance(Responses("other", server.url), request)
    _, same, other = server.requests
    output = responses_events(full)[-1]["response"]["output"]
    assert same["input"][-7:-4] == output[:3]
    assert [item["id"] for item in same["input"][-4:-2]] == ["fc_c1", "fc_c2"]
    assert not any("id" in item for item in other["input"])


async def test_refused_reasoning_is_left_out_from_then_on():
    a, b = (as_responses(reasoning=thought, tool_calls=[CALL]) for thought in "ab")
    refusal = error(400, "The encrypted content for item rs_1 could not be verified.")
    with ModelServer([a, refusal, b, OK]) as server:
        model, request = Responses("m", server.url), replace(HI, cache={})
        for _ in range(3):
            request = await advance(model, request)
    assert list(map(thoughts, server.requests)) == [[], ["ENC a"], [], ["ENC b"]]


async def test_a_stream_cut_anywhere_is_asked_again():
    whole = responses_events(FULL)
    for end in range(1, len(whole)):
        reply, deltas, _ = await ask([Raw(sse(whole[:end]), then="drop"), OK])
        assert (reply.content, reply.tool_calls) == ("ok", [])
        assert Retrying in map(type, deltas)


async def test_a_call_at_the_output_cap_does_not_run_and_returns_as_valid_json():
    calls = [CALL, {**CALL, "id": "c2", "arguments": '{"p": "a'}]
    with ModelServer([as_responses(tool_calls=calls, stop="max_output_tokens"), OK]) as server:
        model = Responses("m", server.url)
        await advance(model, request := await advance(model, HI))
    assert ["output limit" in call.fault for call in request.messages[2].tool_calls] == [
        False,
        True,
    ]
    assert server.requests[1]["input"][-3]["arguments"] == "{}"


async def test_a_refusal_is_the_answer():
    reply, deltas, _ = await ask([as_responses(refusal="I cannot.")])
    assert reply.content == "".join(delta.text for delta in deltas) == "I cannot."


def failed(code):
    return Raw(sse([{"type": "response.failed", "response": {"error": {"code": code}}}]))


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (as_responses(tool_calls=[CALL], stop="content_filter"), "moderation"),
        (failed("server_error"), "server"),
        (failed("context_length_exceeded"), "overflow"),
        (failed("invalid_image"), "bad_request"),
        (Raw(sse([{"type": "error", "code": "insufficient_quota", "message": "No."}])), "quota"),
        (Raw(sse([{"type": "response.completed", "response": {"output": [3]}}])), "unusable"),
        (Raw({"choices": []}), "unusable"),
    ],
)
async def test_a_failure_inside_http_200_is_named(reply, fault):
    with pytest.raises(ModelError) as raised:
        await ask([reply, reply])
    assert raised.value.fault == fault


@pytest.mark.parametrize("lacks", ["final list", "done", "both", "streaming"])
async def test_a_gateways_sparse_reply_is_read_in_full(lacks):
    events = [{"type": "response.novel", "delta": 1}, *responses_events(FULL)]
    if lacks in ("final list", "both"):
        events[-1]["response"]["output"] = []
    if lacks in ("done", "both"):
        events = [event for event in events if not event["type"].endswith(".done")]
    body = events[-1]["response"] if lacks == "streaming" else sse(events)
    reply, deltas, _ = await ask([Raw(body)])
    assert reply.reasoning + reply.content == "".join(d.text for d in deltas) == "hmm你好\u2028😀"
    assert [call.arguments for call in reply.tool_calls] == [CALL["arguments"]] * 2
