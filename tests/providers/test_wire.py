"""What the wire formats share, seen through Chat Completions."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from minimal_agents import HelloAgentsLLM
from minimal_agents.contracts.errors import ModelError
from minimal_agents.contracts.messages import Image, Message, ToolCall
from minimal_agents.contracts.model import Request
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers.connect import connect
from minimal_agents.providers.http import server_info
from minimal_agents.providers.openai.chat_completions import ChatCompletions
from minimal_agents.providers.profiles import PROFILES
from tests.support.model_server import DONE, ModelServer, Raw, chunk, error, event
from tests.support.sdk_types import faults

USER = Message("user", "hi")
HI = Request([USER])
PICTURE = Image.from_bytes(b"\x89PNG....")
READ = ToolSpec("read", "Read.", {"properties": {"p": {"type": "string", "pattern": "a"}}})
BATCH = [
    USER,
    Message("assistant", "", tool_calls=(ToolCall("a", "read"), ToolCall("b", "read"))),
    Message("tool", "one", "read", "a", images=(PICTURE,)),
    Message("tool", "two", "read", "b"),
]


def ignore(delta):
    pass


async def sent(replies, request=HI, profile=None, times=1):
    with ModelServer(replies, {"/api/show": {}}) as server:
        model = connect("m", base_url=server.url, calling="native", profile=profile)
        for _ in range(times):
            await model.respond(request, ignore)
    return server.requests


async def refusal(replies, request=HI, profile=None):
    with pytest.raises(ModelError) as caught:
        await sent(replies, request, profile)
    return caught.value


async def replayed(stream, tools=()):
    """A reply, and the request that follows it."""
    with ModelServer([stream, "ok"]) as server:
        model = ChatCompletions("m", server.url)
        reply = await model.respond(Request([USER], tools), ignore)
        await model.respond(Request([USER, reply.to_message()], tools), ignore)
    return reply, server.requests[1]


async def test_an_illegal_tool_name_is_mapped_there_and_back():
    def call_it(body):
        return {"tool_calls": [{"name": body["tools"][0]["function"]["name"]}]}

    reply, body = await replayed(call_it, [replace(READ, name="文件.read")])
    assert reply.tool_calls[0].name == "文件.read"
    assert "文件" not in str(body)
    [past] = body["messages"][1]["tool_calls"]
    assert past["function"]["name"] == body["tools"][0]["function"]["name"]


async def test_a_call_leaked_as_text_is_stored_and_replayed_as_a_call():
    leak = '<tool_call>{"name":"read","arguments":{"p":"a"}}</tool_call>'
    _, body = await replayed(leak, [READ])
    assert body["messages"][1]["content"] == ""
    assert json.loads(body["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"p": "a"}


async def test_reasoning_details_go_back_merged_and_in_order():
    text = {"type": "reasoning.text", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "XY"]
    pieces = [{**text, "text": "Che"}, {**text, "text": "ck"}, {**text, "signature": "S"}, *sealed]
    stream = [chunk({"reasoning_details": [piece]}) for piece in pieces]
    reply, body = await replayed(Raw([*stream, chunk({"content": "4"}), DONE]))
    assert reply.reasoning == "Check"
    merged = [{**text, "text": "Check", "signature": "S"}, *sealed]
    assert body["messages"][1] == {"role": "assistant", "content": "4", "reasoning_details": merged}


async def test_a_signature_that_comes_late_goes_back_on_its_call():
    call = {"index": 0, "id": "c", "function": {"name": "read", "arguments": "{}"}}
    entries = [call, {"index": 0, "extra_content": {"google": "S"}}]
    _, body = await replayed(Raw([*(chunk({"tool_calls": [e]}) for e in entries), DONE]))
    assert body["messages"][1]["tool_calls"][0]["extra_content"] == {"google": "S"}


async def test_history_from_another_vendor_gets_the_fillers_that_this_one_needs():
    request = Request(BATCH)
    [deepseek] = await sent(["ok"], request, "deepseek")
    [gemini] = await sent(["ok"], Request(BATCH), {"name": "gemini", "null_content": True})
    assert deepseek["messages"][1]["reasoning_content"] == " "
    first, second = gemini["messages"][1]["tool_calls"]
    assert "skip_thought" in str(first["extra_content"]) and "extra_content" not in second
    assert (deepseek["messages"][1]["content"], gemini["messages"][1]["content"]) == ("", None)


@pytest.mark.parametrize(
    ("profile", "wanted", "said"),
    [
        (None, True, "reasoning_content is missing in assistant tool call message at index 1"),
        (None, True, "The reasoning_content in the thinking mode must be passed back"),
        ("deepseek", False, "property 'reasoning_content' is unsupported"),
    ],
)
async def test_a_server_teaches_whether_it_wants_reasoning_back(profile, wanted, said):
    def strict(body):
        return "ok" if ("reasoning_content" in body["messages"][1]) == wanted else error(400, said)

    with ModelServer(strict) as server:
        model = connect("m", base_url=server.url, calling="native", profile=profile)
        await asyncio.gather(*(model.respond(Request(BATCH), ignore) for _ in range(2)))
        server.requests.clear()
        await model.respond(Request(BATCH), ignore)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("said", "added"),
    [
        ("Function call is missing a thought_signature", "skip_thought_signature_validator"),
        ("messages.1.reasoning is required", "reasoning_content"),
        ("text content blocks must be non-empty", '"content": null'),
    ],
)
async def test_a_gateway_teaches_which_filler_its_model_needs(said, added):
    bodies = await sent([error(400, said), "ok"], Request(BATCH))
    assert [added in json.dumps(body) for body in bodies] == [False, True]


async def test_a_refusal_inside_http_200_is_met_like_any_other():
    refused = Raw(event({"error": {"code": 400, "message": "stream_options is not supported"}}))
    assert ["stream_options" in body for body in await sent([refused, "ok"])] == [True, False]


async def test_the_pauses_after_a_rate_limit_outlast_a_minute(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    await sent([*[error(429, "Slow down")] * 4, "ok"])
    assert 60 <= sum(pauses) <= 120


async def test_a_bare_fallback_shares_the_server_and_a_broken_one_gives_way_again():
    script = [error(402, "Pay up"), error(404, "model 'b' not found"), "ok"]
    with ModelServer(script) as server:
        llm = HelloAgentsLLM(model="a", base_url=server.url, api_key="key", fallbacks=["b"])
        with pytest.raises(ModelError, match=r"Pay up.*not found"):
            await llm._model().respond(HI, ignore)
        await llm._model().respond(HI, ignore)
    assert [body["model"] for body in server.requests] == ["a", "b", "a"]
    assert server.headers[1]["Authorization"] == "Bearer key"


async def test_a_refusal_names_the_proxy_that_it_came_through(monkeypatch):
    with ModelServer([error(403, "Blocked")]) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        with pytest.raises(ModelError, match="Blocked through the proxy"):
            await ChatCompletions("m", "http://model.invalid/v1").respond(HI, ignore)


async def test_images_from_tools_follow_the_whole_batch():
    [body] = await sent(["ok"], Request([*BATCH, Message("user", "", images=(PICTURE,))]))
    assert [m["role"] for m in body["messages"][2:]] == ["tool", "tool", "user", "user"]
    part = {"type": "image_url", "image_url": {"url": PICTURE.url}}
    assert body["messages"][4]["content"][1:] == body["messages"][5]["content"] == [part]


async def test_images_become_markers_by_profile_or_once_refused():
    def blind(body):
        return error(400, "unknown variant `image_url`") if "base64" in str(body) else "ok"

    [told] = await sent(blind, Request(BATCH), {"images": False})
    with pytest.warns(UserWarning, match="does not see 1 of the images"):
        _, learned, again = await sent(blind, Request(BATCH), times=2)
    assert learned == again
    assert str(told) == str(learned).replace(" (not shown: the server refused it)", "")
    assert told["messages"][2]["content"] == f"one\n{PICTURE.marker}"


async def test_a_refused_tool_schema_is_simplified_and_then_named():
    request = replace(HI, tools=[ToolSpec("now", "Now.", {}), replace(READ, name="fs.read")])
    no = error(400, "JSON schema conversion failed")
    bodies = await sent(lambda body: no if "pattern" in str(body) else "ok", request, times=2)
    assert len(bodies) == 3
    failed = await refusal(lambda body: error(400, "tools[1].parameters: bad schema"), request)
    assert "the tool fs.read:" in str(failed)


@pytest.mark.parametrize(
    ("said", "lowered"),
    [
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("max_tokens参数非法：限制数值范围[1,4095]", 4095),
        ("max_tokens is too large: 9000. This model supports at most 4096 completion tokens", 4096),
        ("max_tokens: 9000 > 8192, which is the maximum allowed number of output tokens", 8192),
        ("input length and `max_tokens` exceed context limit: 7000 + 9000 > 10000", 3000),
        ("maximum context length is 10000 tokens (8000 in the messages, 9000 in the comp", 2000),
        ("maximum context length is 10000 tokens. It contains at least 1001 input tokens", 4500),
    ],
)
async def test_an_output_cap_that_is_too_high_is_lowered(said, lowered):
    bodies = await sent([error(400, said), "ok"], replace(HI, options={"max_tokens": 9000}))
    assert [body["max_tokens"] for body in bodies] == [9000, lowered]


@pytest.mark.parametrize(
    ("said", "window"),
    [
        ("This model's maximum context length is 65,536 tokens (70000 in the messages", 65536),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200000),
        ("exceed context limit: 199990 + 900 > 200000", 200000),
        ("Range of input length should be [1, 30720]", 30720),
        ("Your request exceeded model token limit: 8192", 8192),
        ("input token count (9999) exceeds the maximum number of tokens allowed (8192)", 8192),
        ("the model only supports up to 8192", 8192),
        ("request (5000 tokens) exceeds the available context size (4096 tokens)", 4096),
        ("the model is loaded with context length of only 4096", 4096),
        ("Prompt exceeds max length", None),
    ],
)
async def test_an_overflow_teaches_the_window(said, window):
    with ModelServer([error(400, said)]) as server:
        model = ChatCompletions("m", server.url)
        with pytest.raises(ModelError) as caught:
            await model.respond(replace(HI, options={"max_tokens": 900}), ignore)
    assert (caught.value.fault, caught.value.window) == ("overflow", window)
    assert await model.window() == window


async def test_a_forced_tool_choice_is_never_dropped_silently():
    request = replace(HI, tools=[READ], options={"tool_choice": "required"})
    failed = await refusal([error(400, "does not support this tool_choice"), "ok"], request)
    assert "turn thinking off" in str(failed)


PROPS = {"default_generation_settings": {"n_ctx": 2048}, "chat_template_caps": {}}
SHOWN = {"capabilities": ["tools"], "model_info": {"qwen3.context_length": 40960}}
LOADED = {"models": [{"name": "m:latest", "context_length": 4096}]}
LISTED = {"data": [{"id": "x"}, {"id": "m", "max_model_len": 512, "loaded_context_length": 640}]}


@pytest.mark.parametrize(
    ("kind", "pages", "expected"),
    [
        ("llamacpp", {"/props": PROPS}, (2048, None)),
        ("llamacpp", {"/props": {"chat_template_caps": {"supports_tools": False}}}, (None, False)),
        ("ollama", {"/api/show": SHOWN, "/api/ps": LOADED}, (4096, True)),
        ("ollama", {"/api/show": {"parameters": "top_k 9\nnum_ctx   8192"}}, (8192, None)),
        ("vllm", {"/v1/models": LISTED}, (512, None)),
        ("lmstudio", {"/api/v0/models": LISTED}, (640, None)),
        ("vllm", {"/v1/models": {"data": [7]}}, (None, None)),
        ("llamacpp", {"/props": Raw(b"<html>")}, (None, None)),
        ("llamacpp", {"/props": Raw(then="hang")}, (None, None)),
    ],
)
async def test_a_local_server_is_asked_once_what_it_loaded(kind, pages, expected, monkeypatch):
    monkeypatch.setattr(server_info, "_SECONDS", 0.5 if "hang" in str(pages) else 30)
    with ModelServer([], {"/api/show": {}} | pages) as server:
        model = ChatCompletions("m", server.url, profile=PROFILES[kind])
        assert (await model.window(), await model.shows_tools()) == expected
    assert len(set(server.visited)) == len(server.visited)


@pytest.mark.parametrize(
    ("shown", "options", "expected"),
    [
        ({"parameters": 'stop  "<end>"\ntemperature    0.6\ntop_p  0.95'}, {}, (0.6, 0.95)),
        ({"parameters": "temperature 0.6"}, {"temperature": 0}, (0, 0.9)),
        (SHOWN, {}, (0.8, 0.9)),
        ({}, {}, (None, None)),
    ],
)
async def test_ollama_gets_the_sampling_values_of_its_modelfile(shown, options, expected):
    with ModelServer(["ok"], {"/api/show": shown}) as server:
        model = ChatCompletions("m", server.url, profile=PROFILES["ollama"])
        await model.respond(replace(HI, options=options), ignore)
    assert tuple(map(server.requests[0].get, ("temperature", "top_p"))) == expected


async def test_an_unknown_server_is_asked_nothing():
    with ModelServer([], {"/props": PROPS}) as server:
        model = ChatCompletions("m", server.url)
        assert (await model.window(), await model.shows_tools()) == (None, None)
    assert not server.connections


async def test_ollama_tells_the_window_once_it_has_loaded_the_model():
    with ModelServer(["ok"], {"/api/show": SHOWN}) as server:
        model = ChatCompletions("m", server.url, profile=PROFILES["ollama"])
        assert await model.window() is None
        await model.respond(HI, ignore)
        server.pages["/api/ps"] = LOADED
        assert await model.window() == 4096


@pytest.mark.parametrize("text", ["word " * 9000, "字" * 15000], ids=["English", "Chinese"])
async def test_input_that_a_server_drops_in_silence_is_reported(text):
    reply = {"content": "ok", "usage": {"prompt_tokens": 4096}}
    with pytest.warns(UserWarning, match="num_ctx"):
        await sent([reply], Request([Message("user", text)]), "ollama")


async def test_a_profile_sets_timeouts_headers_and_the_output_cap():
    assert "timed out" in str(
        await refusal(lambda body: Raw(then="hang"), HI, {"timeouts": {"first_token": 0.05}})
    )
    with ModelServer(["ok"]) as server:
        profile = {"headers": {"X-Team": "a"}, "max_tokens": 7}
        await connect("m", base_url=server.url, profile=profile).respond(HI, ignore)
    assert (server.headers[0]["X-Team"], server.requests[0]["max_tokens"]) == ("a", 7)


async def test_each_request_extends_the_last():
    messages, memo = [Message("system", "Be brief."), *BATCH, USER, *BATCH[1:]], {}
    with ModelServer(lambda body: "ok") as server:
        model = ChatCompletions("m", server.url)
        for length in (2, 5, 6, 9):
            await model.respond(Request(messages[:length], [READ], cache=memo), ignore)
    for earlier, later in zip(server.requests, server.requests[1:], strict=False):
        assert later | {"messages": later["messages"][: len(earlier["messages"])]} == earlier


async def test_a_request_fits_the_types_of_the_official_sdk():
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    messages = [Message("system", "Be brief."), *BATCH, Message("assistant", "x"), USER]
    choice = {"type": "function", "function": {"name": "fs.read"}}
    options = {"max_tokens": 9, "temperature": 0, "tool_choice": choice}
    [calling] = await sent(["ok"], Request(messages, [replace(READ, name="fs.read")], options))
    [typed] = await sent(["ok"], Request(messages, schema={"type": "object"}))
    for body in (calling, typed):
        assert faults(body, CompletionCreateParamsStreaming) == []
    assert calling["tool_choice"]["function"]["name"] == calling["tools"][0]["function"]["name"]


@pytest.mark.parametrize("shows", [True, False])
async def test_tools_are_sent_natively_only_if_the_template_shows_them(shows):
    props = {"chat_template_caps": {"supports_tools": shows}}
    with ModelServer([error(401, "no")], {"/props": props}) as server, pytest.raises(ModelError):
        await connect("llamacpp:m", base_url=server.url).respond(Request([USER], [READ]), ignore)
    assert ("tools" in server.requests[0]) == shows
