"""The OpenAI route and the MCP server, through the official clients."""

import os
import threading

import httpx2
import mcp
import openai
import pytest
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from tests.support.command import COMMAND, served_by


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.token) as client:
        yield client


def complete(client, content, *earlier, **options):
    messages = [*earlier, {"role": "user", "content": content}]
    return client.chat.completions.create(model="assistant", messages=messages, **options)


def streamed(client, text):
    chunks = list(complete(client, text, stream=True, stream_options={"include_usage": True}))
    assert chunks[-1].usage.total_tokens and chunks[-2].choices[0].finish_reason == "stop"
    return [chunk.choices[0].delta.content for chunk in chunks[1:-2]]


def test_an_openai_client_talks_to_the_agent(client, model):
    assert [entry.id for entry in client.models.list()] == ["assistant"]
    reply = complete(client, "add 2+3", temperature=2)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("Got: 2+3 = 5.0", 30)
    assert "temperature" not in model.requests[0]
    assert streamed(client, "add 2+3") == ["Got: 2+", "3 = 5.0"]

    earlier = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    reply = complete(client, [{"type": "text", "text": "hi"}, picture], *earlier)
    assert reply.choices[0].message.content == "Hello, after 2 messages."
    assert picture in model.requests[-1]["messages"][-1]["content"]
    with pytest.raises(openai.BadRequestError):
        complete(client, [{"type": "image_url", "image_url": {"url": "secret.png"}}])


def test_a_run_that_must_wait_says_so_with_its_session(client, served):
    reply = complete(client, "write oak")
    assert "waiting for a person" in (text := reply.choices[0].message.content)
    assert reply.session in text
    assert served.ask(f"/api/sessions/{reply.session}")[1]["status"] == "waiting"
    assert "waiting for a person" in "".join(streamed(client, "write oak"))


def test_the_clients_own_retries_never_start_a_second_run(client, served, model):
    with pytest.raises(openai.InternalServerError, match="No such thing"):
        complete(client, "break")
    threading.Timer(2, model.go.set).start()
    reply = complete(client.with_options(timeout=1, max_retries=8), "slow")
    assert reply.choices[0].message.content == "First half, second half."
    assert len(served.ask("/api/sessions")[1]) == len(model.requests) == 2
    with pytest.raises(openai.APIError, match="No such thing"):
        streamed(client, "break")


async def converse(transport):
    async with mcp.Client(transport) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["ask"]
        first = (await client.call_tool("ask", {"task": "hi"})).structured_content
        second = await client.call_tool("ask", {"task": "hi", "session": first["session"]})
        assert second.structured_content["text"] == "Hello, after 2 messages."
        waiting = await client.call_tool("ask", {"task": "write oak"})
        assert waiting.structured_content["status"] == "waiting"
        assert (await client.call_tool("ask", {"task": "break"})).is_error


async def test_mcp_over_http(served):
    headers = {"Authorization": f"Bearer {served.token}"}
    async with httpx2.AsyncClient(headers=headers, trust_env=False) as http:
        await converse(streamable_http_client(f"{served.url}/mcp", http_client=http))


async def test_mcp_over_stdio(model, tmp_path):
    words = [*COMMAND[1:], "serve", "--stdio", *served_by(model)]
    server = StdioServerParameters(
        command=COMMAND[0], args=words, env=dict(os.environ), cwd=tmp_path
    )
    with (tmp_path / "log").open("w") as log:
        await converse(stdio_client(server, errlog=log))
