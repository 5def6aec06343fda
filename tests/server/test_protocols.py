"""The OpenAI route and the MCP server, through the official clients."""

import asyncio
import contextlib
import os
import threading

import httpx2
import mcp
import openai
import pytest
from markdown_it import MarkdownIt
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from minimal_agents import MinimalAgent, Refuse, RoutedAgent, ScriptedLLMBackend, tool
from minimal_agents.contracts.errors import ConfigError
from minimal_agents.server import create_app
from minimal_agents.server.adapters import mcp_server
from minimal_agents.server.service import Service
from minimal_agents.stores.opening import open_store
from tests.support.command import COMMAND, served_by
from tests.support.services import until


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
    assert [entry.id for entry in client.models.list()] == ["assistant", "assistant-no-tools"]
    reply = complete(client, "add 2+3", temperature=2)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("Got: 2+3 = 5.0", 30)
    assert "temperature" not in model.requests[0]
    assert streamed(client, "add 2+3") == ["Got: 2+", "3 = 5.0"]

    earlier = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    photo = "data:image/jpeg;base64," + "AAAA" * (2 << 20)  # of 6 MiB
    picture = {"type": "image_url", "image_url": {"url": photo}}
    reply = complete(client, [{"type": "text", "text": "hi"}, picture], *earlier)
    assert reply.choices[0].message.content == "Hello, after 2 messages."
    assert picture in model.requests[-1]["messages"][-1]["content"]
    complete(client, "hi", {"role": "user", "content": [picture]}, earlier[1])
    assert picture in model.requests[-1]["messages"][1]["content"]
    with pytest.raises(openai.BadRequestError):
        complete(client, [{"type": "image_url", "image_url": {"url": "secret.png"}}])


def in_process(agent):
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(agent, token="secret")))
    return openai.AsyncOpenAI(base_url="http://localhost/v1", api_key="secret", http_client=http)


async def test_the_second_model_has_no_tools_or_routes_and_makes_no_session():
    backend, ran = ScriptedLLMBackend(["Title", "Tags"]), []
    refund = tool(lambda: ran.append(1), name="refund")
    agent = RoutedAgent("shop", backend, tools=[refund], tool_routes={"refund": ["refund"]})
    asked = {"model": "shop-no-tools", "messages": [{"role": "user", "content": "Title: refund"}]}
    async with in_process(agent) as client:
        assert (await client.chat.completions.create(**asked)).choices[0].message.content == "Title"
        chunks = await client.chat.completions.create(**asked, stream=True)
        assert [chunk.choices[0].delta.content async for chunk in chunks] == ["Tags", None]
    assert [call["messages"] for call in backend.calls] == [asked["messages"]] * 2
    assert not (ran or agent.sessions() or any(call["tools"] for call in backend.calls))


async def reviewed(answer, run):
    return (await run.human(f"May this go out? {answer}")).approved


def is_number(answer):
    float(answer)  # its error quotes the answer


@pytest.mark.parametrize(("check", "said"), [(reviewed, "waiting"), (is_number, "failed")])
async def test_an_answer_that_has_not_passed_its_check_reaches_no_caller(check, said):
    agent = MinimalAgent("shop", ScriptedLLMBackend(["Card 4242."] * 3), check_output=[check])
    async with in_process(agent) as client, mcp.Client(mcp_server(Service(agent))) as caller:
        replies = [str(await caller.call_tool("ask", {"task": "hi"}))]
        for stream in (False, True):
            try:
                reply = await complete(client, "hi", stream=stream)
                replies.append(str([chunk async for chunk in reply] if stream else reply))
            except openai.APIError as error:
                replies.append(str(error))
    assert all(said in reply and "Card" not in reply for reply in replies), replies
    assert all("Card" in str(agent.session(info.id).result) for info in agent.sessions())


async def test_a_refused_message_does_not_reach_the_model_as_history():
    def no_card(text):
        if "4242" in text:
            raise Refuse("Leave the card out.")

    backend = ScriptedLLMBackend(["Soon.", "Today."])
    async with in_process(MinimalAgent("shop", backend, check_input=[no_card])) as client:
        chat, endings = [], []
        for text in ("Where is it?", "My card is 4242", "When?"):
            (choice,) = (await complete(client, text, *chat)).choices
            endings.append(choice.finish_reason)
            chat += [{"role": "user", "content": text}, choice.message.to_dict()]
        assert [model.id async for model in client.models.list()] == ["shop"]
        with pytest.raises(openai.NotFoundError, match="has checks"):
            await client.chat.completions.create(model="shop-no-tools", messages=chat[:1])
    seen = [m["content"] for m in backend.calls[-1]["messages"] if m["role"] != "system"]
    assert seen[:2] + seen[-1:] == ["Where is it?", "Soon.", "When?"] and "4242" not in str(seen)
    assert endings == ["stop", "content_filter", "stop"]


async def test_the_json_api_keeps_an_early_signal_and_streams_no_held_text():
    class Patient(MinimalAgent):
        async def solve(self, run, task):
            return await run.loop(await run.wait("paid"))

    agent = Patient("shop", ScriptedLLMBackend(["Card 4242."]), check_output=[lambda _: False])
    http = httpx2.AsyncClient(
        transport=httpx2.ASGITransport(create_app(agent, token="secret")),
        base_url="http://localhost/api/sessions/new",
        headers={"authorization": "Bearer secret"},
    )
    assert (await http.post("signal", json={"name": "paid", "value": "yes"})).status_code == 202
    assert (await http.post("input", json={"text": "go", "wait": True})).json()[
        "status"
    ] == "refused"
    events = (await http.get("events")).text
    assert ("model_answered" in events, "4242" in events) == (True, False)


def test_hanging_up_a_stream_stops_its_run_unless_it_has_a_key(client, served, model):
    def hang_up(**headers):
        with complete(client, "slow", stream=True, extra_headers=headers) as chunks:
            said = next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        return lambda: served.ask(f"/api/sessions/{said.session}")[1]["status"]

    kept, stopped = hang_up(**{"Idempotency-Key": "k"}), hang_up()
    until(lambda: stopped() == "cancelled")
    model.go.set()
    assert until(lambda: kept() != "running" and kept()) == "done"


def test_a_stream_has_only_the_text_of_its_own_run(client, served, model):
    with complete(client, "slow", stream=True) as chunks:
        first = next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        served.ask(f"/api/sessions/{first.session}/input", {"text": "hi", "when_busy": "queue"})
        model.go.set()
        said = "".join(chunk.choices[0].delta.content or "" for chunk in (first, *chunks))
    assert said == "First half, second half."


async def test_only_named_origins_may_call_from_a_browser():
    agent, chat = MinimalAgent("a", ScriptedLLMBackend([])), "https://chat.example.com"
    app = create_app(agent, token="secret", origins=["https://Chat.example.com:443/"])
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    token, transport = {"Authorization": "Bearer secret"}, httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
        for origin, method, headers, status in (
            (chat, "OPTIONS", asking, 200),
            (chat, "GET", token, 200),
            (chat, "GET", {}, 401),
            (chat, "GET", token | {"Host": "other.example.com"}, 403),
            (f"{chat}.net", "OPTIONS", asking, 403),
            (f"{chat}.net", "GET", token, 403),
        ):
            reply = await http.request(method, "/v1/models", headers=headers | {"Origin": origin})
            allowed = reply.headers.get("access-control-allow-origin")
            assert (reply.status_code, allowed) == (status, chat if origin == chat else None)
    for wrong in ("*", "null", "chat.example.com", f"{chat}/chat"):
        with pytest.raises(ConfigError, match="not an origin"):
            create_app(agent, token="secret", origins=[wrong])


def test_a_run_that_must_wait_says_so_with_its_session(client, served):
    reply = complete(client, "write oak")
    assert "waiting for a person" in (text := reply.choices[0].message.content)
    assert f"<{served.url}/#session={reply.session}>" in text
    assert served.ask(f"/api/sessions/{reply.session}")[1]["status"] == "waiting"
    text = "".join(streamed(client, "write ``` ![](https://example.com/a.png) <!--"))
    shown = MarkdownIt().render(text)
    assert "<img" not in shown and "&lt;!--" in shown and shown.count("<a ") == 1


def test_the_clients_own_retries_never_start_a_second_run(client, served, model):
    with pytest.raises(openai.InternalServerError, match="No such thing"):
        complete(client, "break")
    threading.Timer(2, model.go.set).start()
    reply = complete(client.with_options(timeout=1, max_retries=8), "slow")
    assert reply.choices[0].message.content == "First half, second half."
    assert len(served.ask("/api/sessions")[1]) == len(model.requests) == 2
    with pytest.raises(openai.APIError, match="No such thing"):
        streamed(client, "break")


async def converse(transport, status_of):
    async with mcp.Client(transport) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["ask"]
        first = (await client.call_tool("ask", {"task": "hi"})).structured_content
        second = await client.call_tool("ask", {"task": "hi", "session": first["session"]})
        assert second.structured_content["text"] == "Hello, after 2 messages."
        waiting = await client.call_tool("ask", {"task": "write oak"})
        assert waiting.structured_content["status"] == "waiting"
        assert (await client.call_tool("ask", {"task": "break"})).is_error
        status = await give_up(client, status_of)
        await asyncio.to_thread(until, lambda: status() == "cancelled")


async def give_up(client, status_of):
    """Cancel a call once its progress has named the session. Return that session's next status."""
    told = asyncio.Queue()

    async def progress(progress, total, message):
        told.put_nowait(message)

    call = asyncio.create_task(
        client.call_tool("ask", {"task": "slow"}, progress_callback=progress)
    )
    session = (await told.get()).removeprefix("Session ").partition(":")[0]
    call.cancel()
    return lambda: status_of(session)


@contextlib.asynccontextmanager
async def over_http(served, **headers):
    headers["Authorization"] = f"Bearer {served.token}"
    async with httpx2.AsyncClient(headers=headers, trust_env=False) as http:
        yield streamable_http_client(f"{served.url}/mcp", http_client=http)


async def test_mcp_over_http(served, model):
    def status_of(session):
        return served.ask(f"/api/sessions/{session}")[1]["status"]

    async with over_http(served, **{"Idempotency-Key": "k"}) as keyed, mcp.Client(keyed) as client:
        kept = await give_up(client, status_of)
    async with over_http(served) as transport:
        await converse(transport, status_of)
    async with over_http(served) as transport, mcp.Client(transport, mode="legacy") as client:
        stopped = await give_up(client, status_of)
        await asyncio.to_thread(until, lambda: stopped() == "cancelled")

    # The TypeScript SDK keeps the connection, and cancels in another request.
    def post(method, params, client="", **id):
        body = {"jsonrpc": "2.0", "method": method, "params": params, **id}
        accept = "application/json, text/event-stream"
        named = {"Mcp_Session_Id": client} if client else {}
        return served.open("/mcp", body, Accept=accept, Content_Type="application/json", **named)

    info = {"name": "older", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}
    one, other = (post("initialize", hello, id=0).headers["Mcp-Session-Id"] for _ in range(2))
    asked = len(model.requests)
    with post("tools/call", {"name": "ask", "arguments": {"task": "slow"}}, one, id=1):
        until(lambda: len(model.requests) > asked)
        session = served.ask("/api/sessions")[1][0]["id"]
        for client, status in ((other, "running"), (one, "cancelled")):
            post("notifications/cancelled", {"requestId": 1}, client).close()
            assert status_of(session) == status
    model.go.set()
    assert until(lambda: kept() != "running" and kept()) == "done"


async def test_mcp_over_stdio(model, tmp_path):
    words = [*COMMAND[1:], "serve", "--stdio", *served_by(model), "--store", "s.db"]
    server = StdioServerParameters(
        command=COMMAND[0], args=words, env=dict(os.environ), cwd=tmp_path
    )

    def status_of(session):
        return next(s.status for s in open_store(tmp_path / "s.db").sessions() if s.id == session)

    with (tmp_path / "log").open("w") as log:
        await converse(stdio_client(server, errlog=log), status_of)
