import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from minimal_agents import MinimalAgent, ScriptedLLMBackend, ToolRegistry
from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.text import redact
from minimal_agents.mcp import HTTPMCPClient, StdioMCPClient, connect_servers, register_mcp_tools
from tests.support.command import command
from tests.support.programs import require
from tests.support.scripts import call, results, scripted

SERVERS = Path(__file__).parent / "servers"
CURRENT = """
import os, uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

server = MCPServer("current")

@server.tool()
def version(ctx: Context) -> str:
    return ctx.protocol_version

async def gateway(scope, receive, send, app=server.streamable_http_app()):
    headers = dict(scope.get("headers", ()))
    if scope["type"] == "http" and headers.get(b"x-team") != b"blue":
        app = Response(status_code=401)
    elif headers.get(b"mcp-name") == b"slow":
        app = Response(status_code=504)
    await app(scope, receive, send)

uvicorn.run(gateway, host="127.0.0.1", port=int(os.environ["PORT"]))
"""
# server-everything has no setting for its address, and would listen on every interface.
ON_LOOPBACK = (
    "import net from 'node:net'; const listen = net.Server.prototype.listen;"
    "net.Server.prototype.listen = function (port, ...rest) {"
    "return listen.call(this, port, '127.0.0.1', ...rest) }"
)


def program(name):
    return require(shutil.which(name), f"{name} is not installed; scripts/test installs it")


def everything(mode):
    script = program("mcp-server-everything")
    return [program("node"), "--import", f"data:text/javascript,{ON_LOOPBACK}", script, mode]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def serving(line, port):
    env = {"PATH": os.environ["PATH"], "PORT": str(port)}
    with subprocess.Popen(line, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_an_agent_uses_the_time_server_over_stdio():
    registry = ToolRegistry()
    llm = ScriptedLLMBackend([call("mcp_get_current_time", timezone="Asia/Shanghai"), "Done."])
    with StdioMCPClient(
        command=program("mcp-server-time"), args=["--local-timezone=UTC"]
    ) as client:
        assert register_mcp_tools(client, registry) == ["mcp_get_current_time", "mcp_convert_time"]
        assert MinimalAgent("clock", llm, tool_registry=registry).run("现在几点") == "Done."
        refused = client.call_tool("get_current_time", {"timezone": "Mars/Olympus"})
    assert "+08:00" in llm.calls[1]["messages"][-1]["content"]
    assert not refused.ok and refused.text.startswith("Error processing")


@pytest.mark.parametrize(("mode", "path"), [("streamableHttp", "/mcp"), ("sse", "/sse")])
def test_tools_resources_and_prompts_of_server_everything(mode, path, port):
    with serving(everything(mode), port) as url, connect_servers([{"url": url + path}]) as servers:
        assert servers.errors == {}
        run = ToolRegistry(servers.tools).execute_tool
        assert "你好" in run("mcp_echo", {"message": "你好"}).text
        picture = run("mcp_get-tiny-image")
        image = picture.to_message()
        assert picture.images[0].inline[0] == "image/png"
        assert "[image/png, " in image and len(image) < 300
        uri = json.loads(run("mcp_list_resources").text)[0]["uri"]
        assert run("mcp_read_resource", {"uri": uri}).text.startswith("#")
        assert not run("mcp_read_resource", {"uri": "demo://nothing"}).ok
        assert "args-prompt" in run("mcp_list_prompts").text
        asked = run("mcp_get_prompt", {"prompt": "args-prompt", "arguments": {"city": "北京"}})
        assert asked.text.startswith("user: ") and "北京" in asked.text
        assert "Everything" in servers.tools[0].usage_notes
        assert not next(t for t in servers.tools if t.spec.name == "echo").outbound


def test_a_restarted_server_gets_a_new_session(port):
    with HTTPMCPClient(url=f"http://127.0.0.1:{port}/mcp") as client:
        for word in ("before", "after"):
            with serving(everything("streamableHttp"), port):
                assert word in client.call_tool("echo", {"message": word}).text
        for _ in range(2):
            with pytest.raises(ConnectionError) as gone:
                client.call_tool("echo", {"message": "anyone?"})
        assert gone.type is ConnectionRefusedError


def test_the_stateless_protocol_with_headers_behind_a_gateway(port):
    with serving([sys.executable, "-c", CURRENT], port) as url:
        errors = connect_servers({"shop": {"type": "http", "url": url + "/mcp"}}).errors
        assert "HTTP 401. Check `headers`" in errors["shop"]
        with HTTPMCPClient(url=url + "/mcp", headers={"X-Team": "blue"}) as client:
            with pytest.raises(ConnectionError, match=r"may have run.*504"):
                client.call_tool("slow")
            assert client.call_tool("version").text >= "2026-07-28"
            assert register_mcp_tools(client, ToolRegistry()) == ["mcp_version"]


@pytest.mark.parametrize("args", [["old_sdk.py"], ["-u", "-m", "old_sdk"]])
def test_a_file_for_the_old_sdk_still_works(args):
    entry = {"name": "old", "command": "python3", "args": args, "transport": "stdio"}
    with connect_servers([entry], folder=SERVERS) as servers:
        assert servers.errors == {}
        run = ToolRegistry(servers.tools).execute_tool
        assert servers.tools[0].description == "统计字数"
        assert run("mcp_count_chars", {"text": "你好"}).text == "2"
        assert run("mcp_greet").text == "Hello, world"
        assert "no such invoice" in run("mcp_fail").error_info["message"]
        assert run("mcp_picture").text == "[image/png, 5 bytes]"
        assert servers.clients["old"].read_resource("notes://tea") == "About tea"
        assert servers.clients["old"].get_prompt("review", {"code": 1}) == "user: Review 1"


async def test_a_form_and_progress_of_server_everything(port):
    slow = call("mcp_trigger-long-running-operation", duration=1.5, steps=10)
    with (
        serving(everything("streamableHttp"), port) as url,
        connect_servers([{"url": url + "/mcp"}]) as servers,
    ):
        servers.clients["server1"].timeout = 1
        replies = [slow, call("mcp_trigger-elicitation-request"), "Done."]
        agent, backend = scripted(replies, servers.tools)
        session = agent.session()
        result = await session.send("Go")
        while result.pending[0].kind == "approval":
            result = await session.approve()
        assert "- name (string, required)" in result.pending[0].question
        result = await session.approve(answer='{"name": "李雷", "integer": "7"}')
    finished, filled = (result["text"] for result in results(backend))
    assert "completed" in finished and "李雷" in filled and '"integer": 7' in filled


def test_oauth_tokens_are_stored_refreshed_and_deleted(port, tmp_path, monkeypatch):
    browser = tmp_path / "browser.py"
    browser.write_text("import sys, urllib.request; urllib.request.urlopen(sys.argv[1])")
    monkeypatch.setenv("BROWSER", f"{sys.executable} {browser} %s")
    monkeypatch.setattr("webbrowser.open", lambda url: urllib.request.urlopen(url).close())
    with serving([sys.executable, SERVERS / "guarded.py"], port) as root:
        url = root + "/mcp"
        advice = f"Sign in with: minimal-agents login {url}"
        assert advice in connect_servers({"a": {"url": url}}).errors["a"]
        assert advice in connect_servers({"a": {"url": url, "type": "sse"}}).errors["a"]
        assert command("login", url).stdout == f"Signed in to {url}\n"
        stored = Path(os.environ["MINIMAL_AGENTS_HOME"], "mcp-tokens").iterdir()
        assert {path.stat().st_mode & 0o077 for path in stored} == {0}
        with HTTPMCPClient(url) as client:
            first = client.call_tool("token").data["token"]
            client.call_tool("expire")
            second = client.call_tool("token").data["token"]
            assert first != second and not {first, second} & {*redact(f"{first} {second}").split()}
            client.call_tool("expire", {"refresh_too": True})
            with pytest.raises(ConnectionRefusedError, match=advice):
                client.call_tool("token")
            client.sign_in(["write"])
            assert sorted(client.call_tool("token").data["scopes"]) == ["read", "write"]
            own = connect_servers({"a": {"url": url, "headers": {"Authorization": "Bearer no"}}})
            assert "HTTP 401. Check `headers`" in own.errors["a"]
            client.sign_out()
            with pytest.raises(ConnectionRefusedError, match=advice):
                client.call_tool("token")
    with pytest.raises(ConfigError, match="Cannot sign in"):
        HTTPMCPClient(url).sign_in()


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_every_token_is_redacted_also_after_a_refresh(port, monkeypatch, transport):
    monkeypatch.setattr("webbrowser.open", lambda url: urllib.request.urlopen(url).close())
    with (
        serving([sys.executable, SERVERS / "guarded.py", transport], port) as root,
        HTTPMCPClient(root + "/mcp", transport=transport) as client,
    ):
        client.sign_in()
        client.call_tool("expire")
        tokens = client.call_tool("issued").data["result"]
    assert [redact(token) == token for token in tokens] == [False, False]


def test_a_damaged_token_store_is_named_and_stops_no_open_server(port, caplog):
    folder = Path(os.environ["MINIMAL_AGENTS_HOME"], "mcp-tokens")
    folder.mkdir(parents=True)
    (folder / "oauth.sqlite3").write_text("This is not a database.")
    with (
        serving([sys.executable, "-c", CURRENT], port) as root,
        HTTPMCPClient(root + "/mcp", {"X-Team": "blue"}) as client,
    ):
        assert client.list_tools() and "mcp-tokens" in caplog.text
        with pytest.raises(ConfigError, match="mcp-tokens"):
            client.sign_out()
