"""Agents against loopback servers that answer as particular vendors are reported to."""

import re
import ssl
import subprocess
import sys

import pytest

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent
from minimal_agents.contracts.messages import Image, Message
from minimal_agents.contracts.model import Request
from minimal_agents.providers.connect import connect
from minimal_agents.providers.http.endpoint import Endpoint
from tests.support.model_server import DONE, ModelServer, Raw, chunk, error

USE_RESPONSES = error(
    400,
    "Function tools with reasoning_effort are not supported for gpt-6 in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)


def add(a: int, b: int) -> int:
    return a + b


def picture() -> Image:
    return Image.from_bytes(b"\x89PNG....")


def broken() -> str:
    raise ValueError("no")


def calls(name, id="call_1", **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments, "id": id}]}


def claude(stop="end_turn", **block):
    content = [block or {"type": "text", "text": "ok"}]
    return Raw({"type": "message", "content": content, "stop_reason": stop})


def session(server, model="m", tools=(add,), config=None, **options):
    llm = HelloAgentsLLM(model=model, base_url=server.url, api_key="key", **options)
    return MinimalAgent("a", llm, tools=tools, config=config).session()


async def run(replies, *arguments, **options):
    with ModelServer(replies) as server:
        return await session(server, *arguments, **options).send("Hi"), server.requests


@pytest.mark.parametrize("text", ["The licence begins", ""])
@pytest.mark.parametrize("ending", ["content_filter: RECITATION", "RECITATION"])
async def test_a_filtered_reply_is_no_answer(text, ending):
    result, requests = await run(lambda body: {"content": text, "finish_reason": ending})
    assert (result.status, len(requests)) == ("failed", 1)
    assert "content filter" in result.text and ending in result.text


@pytest.mark.parametrize(
    "mistake",
    [
        {
            "content": "I will add.",
            "finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL",
        },
        error(400, "parameters for tool add did not match schema", code="tool_use_failed"),
        Raw(b'data: {"error": {"message": "Failed to call", "code": "tool_use_failed"}}\n\n'),
    ],
)
async def test_a_call_that_the_server_rejects_is_asked_for_again(mistake):
    result, requests = await run([mistake, calls("add", a=1, b=2), "3"])
    assert (result.status, result.text) == ("done", "3")
    assert " again" in requests[1]["messages"][-1]["content"]
    assert requests[1]["tools"] == requests[0]["tools"]


async def test_a_refusal_that_names_responses_switches_the_format_for_good():
    message = {"type": "message", "content": [{"type": "output_text", "text": "ok"}]}
    answer = Raw({"object": "response", "status": "completed", "output": [message]})
    with ModelServer([USE_RESPONSES, answer, answer]) as server:
        chat = session(server, "openai:gpt-6")
        assert [(await chat.send("Hi")).text for _ in range(2)] == ["ok", "ok"]
    assert server.paths == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]
    result, _ = await run([USE_RESPONSES, error(404, "Not found")])
    assert "Function tools" in result.text and "no Responses endpoint" in result.text


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
        error(404, "No endpoints found that support tool use.", code=404),
    ],
)
async def test_a_server_without_tool_support_gets_constrained_calling(refusal):
    def server(body):
        return refusal if "tools" in body else '{"answer": "ok"}'

    result, requests = await run(server)
    assert result.status == "done"
    assert ["tools" in body for body in requests].count(True) == 1
    assert "add" in str(requests[1]["messages"])
    result, requests = await run(server, calling="native")
    assert (result.status, len(requests)) == ("failed", 1)
    assert "No model server" not in result.text


async def test_openrouter_gets_a_cap_that_the_credit_covers_and_claude_is_cached():
    def poor(afford):
        refusal = error(402, f"This requires more credits. You can only afford {afford}.")
        return lambda body: refusal if body.get("max_tokens", 10**6) > afford else "ok"

    result, requests = await run(poor(9000), "openrouter:anthropic/claude-sonnet-5")
    assert result.text == "ok"
    assert [body["max_tokens"] for body in requests] == [32_000, 9000]
    assert requests[1]["cache_control"] == {"type": "ephemeral"}
    result, [body] = await run(poor(12), "openrouter:anthropic/claude-5", cache_control=False)
    assert "no credit" in result.text and "cache_control" not in body
    _, [_, body] = await run([error(400, "cache_control?"), "ok"], "openrouter:anthropic/claude-5")
    assert "cache_control" not in body


@pytest.mark.parametrize(("model", "refusals"), [("mistral:mistral-large-latest", 0), ("m", 2)])
@pytest.mark.parametrize("name", ["add", "picture"])
async def test_a_mistral_session_outlives_a_turn_limit_and_an_image(model, refusals, name):
    refused = []

    def mistral(body):
        roles = " ".join(message["role"] for message in body["messages"])
        ids = [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
        if "tool user" in roles:
            refused.append("Unexpected role 'user' after role 'tool'")
        elif not all(re.fullmatch("[a-zA-Z0-9]{9}", id) for id in ids):
            refused.append("Tool call id was x but must be a-z, A-Z, 0-9, with a length of 9.")
        else:
            arguments = {"a": len(ids), "b": 1} if name == "add" else {}
            return calls(name, "", **arguments) if len(ids) < 2 else "ok"
        return error(400, refused[-1])

    with ModelServer(mistral) as server:
        chat = session(server, model, [add, picture], AgentConfig(max_tool_iterations=2))
        assert "ok" in (await chat.send("Hi")).text
        assert (await chat.send("Go on")).status == "done"
    assert len(refused) == refusals


async def test_thinking_among_the_content_parts_is_reasoning():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    stream = chunk({"content": [thought]}) + chunk({"content": "ok"}, "stop") + DONE
    with ModelServer([Raw(stream)]) as server:
        model = connect("mistral:magistral-medium", base_url=server.url)
        reply = await model.respond(Request([Message("user", "Hi")]), lambda delta: None)
    assert (reply.reasoning, reply.content) == ("Hm.", "ok")


@pytest.mark.parametrize("order", [("huge", "small"), ("small", "huge")])
@pytest.mark.parametrize("restarts", [False, True])
async def test_only_the_refused_image_is_left_out_and_that_is_reported(order, restarts, tmp_path):
    images = {name: Image(f"https://pictures.invalid/{name}") for name in order}

    def seen(body):
        return re.findall(r"'url': '[^']*/(\w+)", str(body))

    def vendor(body):
        return error(400, "image dimensions exceed 8000 pixels") if "huge" in seen(body) else "ok"

    with ModelServer(vendor) as server, pytest.warns(UserWarning, match="1 of the images.*8000"):
        llm, chat = HelloAgentsLLM(model="m", base_url=server.url), None
        for name in order:
            if restarts or not chat:
                chat = MinimalAgent("a", llm, store=tmp_path / "s.db").session("s")
            assert (await chat.send("Look", images=[images[name]])).status == "done"
    assert seen(server.requests[-1]) == ["small"]
    assert "the server refused it" in str(server.requests[-1])
    assert any("8000 pixels" in e.response.warning for e in chat.events() if hasattr(e, "response"))


async def test_claude_has_room_to_think_and_is_told_when_thinking_took_it_all():
    thought = claude("max_tokens", type="thinking", thinking="Hm.", signature="s")
    result, requests = await run(lambda body: thought, "anthropic:claude-opus-5-6")
    assert result.status == "failed" and "max_tokens" in result.text
    assert requests[0]["max_tokens"] == 64_000
    assert requests[0]["tools"][0]["eager_input_streaming"] is True
    assert "Think less" in str(requests[1]["messages"][-1])


async def test_a_tool_field_of_the_profile_is_dropped_once_refused():
    refusal = error(400, "tools.0.custom.eager_input_streaming: Extra inputs are not permitted")
    result, requests = await run([refusal, claude()], "anthropic:claude-opus-5-6")
    assert result.text == "ok" and "eager" not in str(requests[1])


@pytest.mark.parametrize(("model", "attempts"), [("claude-fable-5", 1), ("claude-new", 2)])
async def test_a_model_that_must_think_thinks_little_for_no_effort(model, attempts):
    refusal = error(400, '"thinking.type.disabled" is not supported for this model.')
    result, requests = await run(
        lambda body: refusal if "thinking" in body else claude(),
        f"anthropic:{model}",
        reasoning_effort="none",
    )
    assert (result.text, len(requests)) == ("ok", attempts)
    assert requests[-1]["output_config"] == {"effort": "low"}


async def test_claudes_cap_exceeds_its_thinking_budget():
    thinking = {"type": "enabled", "budget_tokens": 2000}
    _, [body] = await run([claude()], "anthropic:m", thinking=thinking, max_tokens=80)
    assert body["max_tokens"] == 2080


async def test_only_a_failed_result_is_marked_as_an_error_for_claude():
    uses = [
        claude("tool_use", type="tool_use", id=name, name=name, input={})
        for name in ("broken", "picture")
    ]
    _, requests = await run([*uses, claude()], "anthropic:m", [broken, picture])
    results = [body["messages"][-1]["content"][0] for body in requests[1:]]
    assert [result.get("is_error") for result in results] == [True, None]


async def test_a_request_above_the_tokens_per_minute_is_compacted_not_repeated():
    refusal = "Request too large for m on tokens per min (TPM): Limit 3,000, Requested 4100."

    def vendor(body):
        return error(429, refusal, code="rate_limit_exceeded") if len(str(body)) > 12_000 else "ok"

    with ModelServer(vendor) as server:
        chat = session(server)
        results = [await chat.send(f"word{n} " * 700) for n in range(4)]
    assert {result.status for result in results} == {"done"}
    assert sum(len(str(body)) > 12_000 for body in server.requests) == 1


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (
            Raw({"error": {"type": "not_found_error", "message": "model: claude-3"}}, 404),
            "has no model",
        ),
        (error(404, "The deployment is missing.", code="DeploymentNotFound"), "has no model"),
        (error(403, "Country, region, or territory not supported"), "serves your region"),
    ],
)
async def test_a_refusal_gets_the_advice_that_fits(refusal, advice):
    result, requests = await run(lambda body: refusal, fallbacks=["other"])
    assert advice in result.text and len(requests) == 1


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("192.0.2.10:8000", "localhost, 192.0.2.0/24", True),
        ("192.0.2.10:8000", "192.0.3.0/24,example.invalid", False),
        ("192.0.2.10:8000", "192.0.2.*", True),
        ("[2001:db8::1]:8000", "2001:db8::/32", True),
        ("[2001:db8::1]:8000", "2001:db8::1", True),
        ("a.corp.invalid", "localhost,*.CORP.invalid", True),
        ("a.corp.invalid", ".corp.invalid", True),
        ("acorp.invalid", "*.corp.invalid,192.0.2.0/24", False),
    ],
)
def test_no_proxy_takes_ranges_and_wildcards(host, no_proxy, direct, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert Endpoint(f"http://{host}/v1").proxy == (None if direct else "http://proxy.invalid")


@pytest.mark.parametrize("trusted", [True, False])
async def test_off_linux_certificates_are_checked_by_truststore(trusted, tmp_path, monkeypatch):
    import aiohttp  # noqa: F401 (its own context is made here, before the certificate is trusted)

    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with ModelServer(["ok"], tls=context) as server:
        chat = session(server)
        monkeypatch.setattr(sys, "platform", "darwin")
        result = await chat.send("Hi")
    assert re.search("^ok$" if trusted else "TLS failed.*certificate verify failed", result.text)
