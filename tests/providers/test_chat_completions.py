import asyncio
import os
import socket
import threading
import time
import traceback

import pytest
from msgspec.structs import replace

from minimal_agents.contracts.errors import ModelError
from minimal_agents.contracts.messages import Message, ToolCall, Usage
from minimal_agents.contracts.model import Request, Retrying, TextDelta
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers.http.failures import RetryPolicy
from minimal_agents.providers.openai.chat_completions import ChatCompletions
from tests.support.model_server import DONE, ModelServer, Raw, chunk, cut, error, event, events

QUICK = RetryPolicy(backoff=0.001, retries=2)
KEY = "sk-0123456789abcdef"
HI = Request([Message("user", "hi")])
READ = ToolSpec("read", "Read.", {"type": "object"})
CALL = {"id": "c1", "name": "read", "arguments": {"p": "文件"}}
FULL = {"content": "你好\u2028😀", "reasoning": "hmm", "tool_calls": [CALL, {**CALL, "id": "c2"}]}


def ignore(delta):
    pass


async def ask(replies, request=HI, retry_policy=QUICK):
    deltas = []
    with ModelServer(replies) as server:
        model = ChatCompletions("m", server.url, KEY, retry_policy=retry_policy)
        return await model.respond(request, deltas.append), deltas, server


async def test_the_official_sdk_reads_a_stream_as_we_do():
    from openai import DefaultHttpxClient, OpenAI

    ours, _, _ = await ask([FULL])
    with ModelServer([FULL]) as server:
        direct = DefaultHttpxClient(trust_env=False)
        with (
            OpenAI(base_url=server.url, api_key=KEY, http_client=direct) as client,
            client.chat.completions.stream(model="m", messages=[]) as stream,
        ):
            theirs = stream.get_final_completion()
    [choice] = theirs.choices
    assert ours.content == choice.message.content == FULL["content"]
    assert ours.tool_calls == [
        ToolCall.from_dict(c.model_dump()) for c in choice.message.tool_calls
    ]
    assert (ours.stop, ours.model) == (choice.finish_reason, theirs.model)
    assert ours.usage == Usage(theirs.usage.prompt_tokens, theirs.usage.completion_tokens)


async def test_a_request_holds_only_what_the_user_set():
    _, _, server = await ask(["ok"], replace(HI, options={"top_p": None, "tool_choice": "none"}))
    assert set(server.requests[0]) == {"model", "stream", "stream_options", "messages"}
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"


async def test_a_stream_sent_a_byte_at_a_time_reads_the_same():
    body = b"\xef\xbb\xbf: waiting\r\n\r\n" + b"".join(events(FULL)).replace(b"\n", b"\r\n")
    reply, deltas, _ = await ask([Raw([bytes([byte]) for byte in body])])
    assert (reply.content, reply.reasoning) == (FULL["content"], "hmm")
    assert [call.arguments for call in reply.tool_calls] == [CALL["arguments"]] * 2
    assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == reply.content


async def test_odd_chunks_are_tolerated_and_the_last_usage_wins():
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}
    stream = [
        event({"id": "", "choices": []}),
        event({"choices": [{"finish_reason": ""}], "usage": {"prompt_tokens": 9}}),
        chunk({"reasoning": "r", "reasoning_content": "r", "content": None, "tool_calls": None}),
        b'data: {"choices":[{"delta":{"content":"\\ud83d"}}]}\n',
        b'data: {"choices":[{"delta":{"content":"\\ude00"}}]}\n\n',
        event({"choices": None, "usage": usage}),
        DONE,
    ]
    reply, _, _ = await ask([Raw(stream)])
    assert (reply.content, reply.reasoning, reply.usage) == ("😀", "r", Usage(9, 2, 4))


async def test_plain_json_in_place_of_a_stream_is_read():
    calls = [{"function": {"name": "read", "arguments": {"p": n}}} for n in (1, 2)]
    message = {"content": "<think>a</think>b", "tool_calls": calls}
    reply, _, _ = await ask([Raw({"choices": [{"message": message}]})])
    assert (reply.reasoning, reply.content) == ("a", "b")
    assert [call.arguments for call in reply.tool_calls] == [{"p": 1}, {"p": 2}]


@pytest.mark.parametrize(
    "broken",
    [
        cut({"tool_calls": [CALL]}),
        Raw(events("half an answer")[:-3]),
        Raw([*events({"tool_calls": [CALL]})[:-4], DONE]),
        Raw(b"".join(events("half an answer")[:-3])[:-20]),
        Raw([chunk({"content": "half"}), event({"choices": [], "error": {"code": 502}}), DONE]),
        Raw([chunk({"content": "half"}, "insufficient_system_resource"), DONE]),
        Raw(b'{"choices": [{"mess'),
        Raw(b""),
        error(503, "busy"),
        error(429, "slow down", {"Retry-After": "0"}),
    ],
)
async def test_a_failed_attempt_is_voided_and_retried(broken):
    reply, deltas, server = await ask([broken, "ok"])
    assert (reply.content, reply.tool_calls) == ("ok", [])
    assert isinstance(deltas[-3], Retrying)
    assert server.requests[0] == server.requests[1]


async def test_a_stream_that_is_always_cut_is_never_returned():
    with pytest.raises(ModelError) as caught:
        await ask([cut("half an answer")] * 3 + ["one retry too many"])
    assert caught.value.fault == "cut"


def keep_alives():
    yield chunk({"content": "half"})
    while True:
        time.sleep(0.02)
        yield b": still here\n\n" + chunk({"content": ""})


@pytest.mark.parametrize(
    ("stalled", "limit"),
    [
        (lambda body: Raw(then="hang"), "first_token"),
        (lambda body: Raw([chunk({"content": "half"})], then="hang"), "silence"),
        (lambda body: Raw(keep_alives()), "stall"),
    ],
)
async def test_every_wait_has_a_limit(stalled, limit):
    with pytest.raises(ModelError, match="timed out"):
        await ask(stalled, retry_policy=replace(QUICK, **{limit: 0.1}))


@pytest.mark.parametrize(
    "ending", [Raw(events("ok"), then="hang"), Raw(events("ok")[:-2], then="drop")]
)
async def test_a_whole_reply_stands_however_the_connection_ends(ending):
    reply, _, _ = await ask([ending])
    assert reply.content == "ok"


@pytest.mark.parametrize(
    "sign", [{"finish_reason": "length"}, {"usage": {"completion_tokens": 50}}]
)
async def test_a_call_at_the_output_cap_must_not_run(sign):
    request = replace(HI, tools=[READ], options={"max_tokens": 50})
    reply, _, _ = await ask([{"tool_calls": [CALL], **sign}], request)
    assert reply.stop == "length"
    assert "output limit" in reply.tool_calls[0].fault


async def test_broken_arguments_are_a_fault_and_are_replayed_as_an_empty_object():
    reply, _, _ = await ask([{"tool_calls": [{**CALL, "arguments": "{"}]}])
    assert reply.tool_calls[0].fault
    _, _, server = await ask(["ok"], Request([*HI.messages, reply.to_message()]))
    _, asked, answered = server.requests[0]["messages"]
    assert (asked["content"], asked["tool_calls"][0]["function"]["arguments"]) == ("", "{}")
    assert answered["tool_call_id"] == "c1"


async def test_an_unclosed_think_block_is_no_answer():
    reply, _, _ = await ask(["<think>so it is 4"])
    assert (reply.content, reply.reasoning) == ("", "so it is 4")
    assert "</think>" in reply.fault


async def test_reasoning_and_signatures_go_back_only_to_their_origin():
    signed = {"id": "c1", "function": {"name": "read"}, "extra_content": {"signature": "S"}}
    first = Raw([chunk({"reasoning": "hmm", "tool_calls": [signed]}), DONE])
    with ModelServer([first, "ok", "ok"]) as server:
        reply = await ChatCompletions("m", server.url).respond(HI, ignore)
        request = Request([*HI.messages, reply.to_message()])
        for name in ("m", "other"):
            await ChatCompletions(name, server.url).respond(request, ignore)
    same, other = (body["messages"][1] for body in server.requests[1:])
    assert (same["reasoning"], same["tool_calls"][0]["extra_content"]) == (
        "hmm",
        {"signature": "S"},
    )
    assert "hmm" not in str(other) and "signature" not in str(other)


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("response_format", error(400, "This type is unavailable now")),
        ("response_format", error(500, "JSON schema conversion failed")),
        ("stream_options", Raw({"detail": [{"loc": ["stream_options"], "msg": "Extra"}]}, 422)),
        ("max_tokens", error(400, "Unsupported. Use 'max_completion_tokens' instead.")),
    ],
)
async def test_a_refused_field_is_left_out_from_then_on(field, refusal):
    request = replace(HI, schema={"type": "object"}, options={"max_tokens": 99})
    with ModelServer(lambda body: refusal if field in body else "{}") as server:
        model = ChatCompletions("m", server.url)
        for _ in range(2):
            assert (await model.respond(request, ignore)).content == "{}"
    assert [field in body for body in server.requests] == [True, False, False]
    assert 99 in server.requests[-1].values()


@pytest.mark.parametrize(
    ("answer", "fault", "words"),
    [
        (error(401, f"Incorrect API key: {KEY}"), "auth", "LLM_API_KEY"),
        (error(400, "x" * 290 + KEY), "bad_request", "HTTP 400"),
        (error(404, "model 'm' not found"), "unknown_model", "list of models"),
        (error(429, "wait", {"Retry-After": "3600"}), "rate_limit", "later"),
        (error(500, "no", {"X-Should-Retry": "false"}), "server", "HTTP 500"),
        (error(400, "invalid temperature"), "bad_request", "invalid temperature"),
        (Raw(b"<!doctype html><p>Hello"), "unusable", "web page"),
        (Raw(b"<html>Not found", 404), "unreachable", "/v1"),
        (Raw(b"It is running", headers={"Content-Type": "text/plain"}), "unusable", "base URL"),
        (Raw({"hello": "world"}), "unusable", "base URL"),
        (Raw([event({"choices": [7]})]), "unusable", "unknown shape"),
        (Raw(status=308, headers={"Location": "/v2"}), "unreachable", "redirects to /v2"),
        (Raw([chunk({}, "model_context_window_exceeded")]), "overflow", "too long"),
        (Raw([chunk({"content": "half"}, "content_filter")]), "moderation", "filter"),
    ],
)
async def test_a_hopeless_failure_is_one_sentence_at_once_without_the_key(answer, fault, words):
    with pytest.raises(ModelError, match=words) as caught:
        await ask([answer, "a retry would succeed"])
    assert caught.value.fault == fault
    assert "\n" not in str(caught.value)
    assert KEY[:8] not in "".join(traceback.format_exception(caught.value))


async def test_a_refused_connection_names_the_server_but_not_its_password():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unserved.getsockname()[1]}/v1"
        model = ChatCompletions("m", f"http://me:hunter2@{place}", retry_policy=QUICK)
        with pytest.raises(ModelError, match=f"answers at http://{place}") as caught:
            await model.respond(HI, ignore)
    assert caught.value.fault == "unreachable"
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["", "localhost:8000", "http://", "http://[x", "http://x:port/v1"])
async def test_a_malformed_url_is_refused_before_any_contact(url):
    with pytest.raises(ModelError, match=r"LLM_BASE_URL|http\(s\) address"):
        await ChatCompletions("m", url).respond(HI, ignore)


async def test_a_key_that_cannot_be_a_header_is_not_sent():
    with ModelServer([]) as server, pytest.raises(ModelError, match="copy it again"):
        await ChatCompletions("m", server.url, "你的密钥").respond(HI, ignore)
    assert not server.requests


@pytest.mark.parametrize("ending", ["/", "/chat/completions", "/chat/completions/"])
async def test_a_base_url_may_be_pasted_in_full(ending):
    with ModelServer(["ok"]) as server:
        await ChatCompletions("m", f"{server.url}{ending}?v=1").respond(HI, ignore)
    assert server.paths == ["/v1/chat/completions?v=1"]


async def test_large_and_badly_encoded_text_is_sent():
    text = "x" * 2**21
    _, _, server = await ask(["ok"], Request([Message("user", text + "\udcff")]))
    assert server.requests[0]["messages"][0]["content"] == text + "?"


async def test_a_proxy_is_used_except_for_loopback(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ModelServer(["proxied"]) as proxy, ModelServer(["direct"]) as server:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        far = await ChatCompletions("m", "http://model.invalid/v1").respond(HI, ignore)
        near = await ChatCompletions("m", server.url).respond(HI, ignore)
    assert (far.content, near.content) == ("proxied", "direct")


async def test_calls_in_turn_share_one_connection():
    with ModelServer(lambda body: "ok") as server:
        for _ in range(5):
            await ChatCompletions("m", server.url).respond(HI, ignore)
    assert len(server.connections) == 1


async def test_two_hundred_calls_are_in_flight_at_once():
    everyone = threading.Barrier(200, timeout=30)
    with ModelServer(lambda body: str(everyone.wait())) as server:
        model = ChatCompletions("m", server.url, retry_policy=RetryPolicy(retries=0))
        replies = await asyncio.gather(*(model.respond(HI, ignore) for _ in range(200)))
    assert len({reply.content for reply in replies}) == 200
