import asyncio
import gc
import json
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import MinimalAgent, ScriptedLLMBackend, ToolRegistry
from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.text import redact
from minimal_agents.folder import AgentFolder
from minimal_agents.mcp import (
    HTTPMCPClient,
    MCPToolAdapter,
    MCPToolSpec,
    StdioMCPClient,
    connect_servers,
    register_mcp_tools,
)
from minimal_agents.mcp.adapter import assign_names
from minimal_agents.permission.policy import Policy
from tests.support.scripts import call, scripted

AWKWARD = str(Path(__file__).parent / "servers" / "awkward.py")


def awkward(*faults, **options):
    return StdioMCPClient(command=sys.executable, args=[AWKWARD, *faults], **options)


def entry(*faults, tools=("search",), **env):
    env = {"TOOLS": json.dumps(tools), **env}
    return {"command": "python3", "args": [AWKWARD, *faults], "env": env}


def pids_of(client):
    return json.loads(client.call_tool("pids").text)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def all_end(pids):
    deadline = time.monotonic() + 20
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def noisy():
    with awkward("noisy") as client:
        yield client


def test_noise_a_full_stderr_and_a_long_line_do_no_harm(noisy):
    long = "长" * 500_000
    assert noisy.call_tool("answer", {"content": [text(long)]}).text == long


@pytest.mark.parametrize(
    ("result", "ok", "said", "data"),
    [
        ({"content": [], "structuredContent": {"n": 1}}, True, '{"n": 1}', {"n": 1}),
        ({"content": [text('{"n":1}')], "structuredContent": {"n": 1}}, True, '{"n":1}', {"n": 1}),
        ({"content": [text("5")], "structuredContent": {"result": 5}}, True, "5", {"result": 5}),
        (
            {"content": [text("no")], "structuredContent": {"n": 1}, "isError": True},
            False,
            "no",
            {"n": 1},
        ),
        ({"content": []}, True, "The tool returned nothing.", {}),
    ],
)
def test_every_part_of_a_result_is_kept(noisy, result, ok, said, data):
    response = noisy.call_tool("answer", result)
    assert (response.ok, response.text, response.data) == (ok, said, data)


def test_the_model_gets_a_list_as_data_and_a_long_value_only_once(noisy):
    def message(texts, value):
        result = {"content": list(map(text, texts)), "structuredContent": {"result": value}}
        return json.loads(noisy.call_tool("answer", result).to_message())

    assert message(["北京", "上海"], ["北京", "上海"])["data"] == {"result": ["北京", "上海"]}
    rows = [{"city": "北京", "n": n} for n in range(200)]
    texts = [json.dumps(row, indent=2, ensure_ascii=False) for row in rows]
    assert message(texts, rows) == {"status": "success", "data": {"result": rows}}
    assert "And more" in message([*texts, "And more"], rows)["text"]


def test_a_malformed_result_is_an_unknown_outcome_and_the_server_stays(noisy):
    before = pids_of(noisy)
    with pytest.raises(ConnectionError, match="cannot be read"):
        noisy.call_tool("answer", {"content": 5})
    assert pids_of(noisy) == before


def test_a_call_that_kills_the_server_is_not_resent_and_the_next_reconnects(tmp_path):
    with awkward("parent", cwd=tmp_path) as client:
        first = pids_of(client)
        with pytest.raises(ConnectionError, match=r"(?s)may have run.*out of cheese.*exit code 7"):
            client.call_tool("die")
        assert pids_of(client) != first
    assert (tmp_path / "effects").read_text() == "x"
    assert all_end(first)


async def test_an_agent_asks_before_it_repeats_a_call_that_was_lost(tmp_path):
    with connect_servers({"a": entry(tools=["die"])}, folder=tmp_path) as servers:
        llm = ScriptedLLMBackend([{"tool_calls": [{"name": "mcp_die", "arguments": {}}]}] * 2)
        result = await MinimalAgent("a", llm, tools=servers.tools).session().send("Go")
    assert [waiting.tool for waiting in result.pending] == ["mcp_die"]
    assert (tmp_path / "effects").read_text() == "x"


def test_a_server_that_died_while_idle_is_started_again():
    with awkward() as client:
        first = pids_of(client)
        subprocess.run(["kill", "-9", str(first[0])], check=True)
        while not client._connection._link.ending.is_set():
            time.sleep(0.02)
        assert pids_of(client) != first


def test_a_call_has_a_deadline():
    with awkward(timeout=1) as client:
        with pytest.raises(TimeoutError, match="1 seconds"):
            client.call_tool("hang")
        assert pids_of(client)


def test_servers_start_together_and_bad_ones_do_not_stop_the_rest(tmp_path):
    block = {
        "a": entry("meet", tools=["one"]) | {"route_keywords": {"one": ["一"]}},
        "b": entry("meet", tools=["two"]),
        "off": entry() | {"disabled": True},
        "mute": entry("mute") | {"start_timeout": 0.5},
        "absent": {"command": "./nothing"},
        "no file": {"command": "python", "args": ["nothing.py"]},
        "typo": {"command": "python", "args": "server.py"},
        "empty": {},
    }
    with connect_servers({"mcpServers": block}, folder=tmp_path) as servers:
        assert [(t.server, t.name) for t in servers.tools] == [("a", "mcp_one"), ("b", "mcp_two")]
    causes = {
        "mute": "start_timeout",
        "absent": "There is no program",
        "no file": "There is no file",
        "typo": "args",
        "empty": "`command`",
    }
    assert servers.errors.keys() == causes.keys()
    assert all(cause in servers.errors[name] for name, cause in causes.items()), servers.errors


def test_two_servers_cannot_share_a_name():
    with pytest.raises(ConfigError, match="Rename"):
        connect_servers([{"name": "a"}, {"name": "a"}])


@pytest.mark.parametrize("faults", [["parent"], ["parent", "stubborn"]])
def test_closing_ends_the_whole_tree_for_good(faults):
    with awkward(*faults) as client:
        pids = pids_of(client)
        assert all(map(alive, pids))
    assert all_end(pids)
    with pytest.raises(ConnectionRefusedError, match="closed"):
        client.list_tools()


def test_a_server_lives_as_long_as_its_tools():
    registry = ToolRegistry()
    register_mcp_tools(awkward("parent"), registry)
    gc.collect()
    pids = json.loads(registry.execute_tool("mcp_pids").text)
    assert all(map(alive, pids))
    del registry
    time.sleep(0.1)  # for the loop to let go of the call
    gc.collect()
    assert all_end(pids)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_no_process_outlasts_the_agent(ending):
    program = f"""
import os, sys
from minimal_agents.mcp import StdioMCPClient
client = StdioMCPClient(sys.executable, [{AWKWARD!r}, "parent", "stubborn"])
print(client.call_tool("pids").text, flush=True)
{ending}"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    assert all_end(json.loads(done.stdout))


@pytest.mark.parametrize("fault", ["paged", "circular", "endless"])
def test_pages_give_every_tool_once(fault):
    with awkward(fault) as client:
        assert [spec.name for spec in client.list_tools()] == ["answer", "die", "hang", "pids"]


async def test_clients_close_in_any_order_from_any_task():
    first, second = awkward(), awkward()
    pids = await asyncio.gather(*(asyncio.to_thread(pids_of, c) for c in (first, second)))
    await asyncio.to_thread(first.close)
    assert pids_of(second) == pids[1]
    second.close()
    assert all_end(pids[0] + pids[1])


def test_clashing_tools_are_qualified_and_reach_their_own_server(tmp_path):
    block = {"a": entry(tools=["search", "own", "mine"], WHO="a"), "b": entry(WHO="b")}
    with connect_servers(block, folder=tmp_path, taken=["mcp_mine"]) as servers:
        assert {tool.name: tool.run({}).text for tool in servers.tools} == {
            "mcp_a_search": "a:search",
            "mcp_own": "a:own",
            "mcp_a_mine": "a:mine",
            "mcp_b_search": "b:search",
        }
        policy = Policy.read("auto", [], ["mcp_search"], ["mcp_a_own"])
        actions = [policy.judge(tool, {}).action for tool in servers.tools]
        assert actions == ["ask", "deny", "allow", "ask"]  # rules know both forms of a name


def test_registering_a_second_server_replaces_nothing():
    registry, env = ToolRegistry(), {"TOOLS": '["search"]'}
    with awkward(name="a", env=env) as a, awkward(name="b", env=env) as b:
        names = [register_mcp_tools(client, registry) for client in (a, b, a)]
    assert names == [["mcp_search"], ["mcp_b_search"], ["mcp_search"]]


words = st.text("aA-_.查询", max_size=3) | st.just("long" * 20)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(words, words), max_size=12))
def test_names_are_always_legal_and_distinct(pairs):
    tools = [MCPToolAdapter(None, MCPToolSpec(name)) for _, name in pairs]
    for tool, (server, _) in zip(tools, pairs, strict=True):
        tool.server = server
    assign_names(tools, ["mcp_a"])
    assert all(re.fullmatch(r"mcp[\w-]{1,61}", tool.name, re.ASCII) for tool in tools)
    assert len({t.name.lower().replace("-", "_") for t in tools} - {"mcp_a"}) == len(tools)


def test_hints_decide_how_a_tool_is_gated_and_missing_ones_follow_the_specification(tmp_path):
    harmless = {"destructiveHint": False, "openWorldHint": False}
    expected = {  # the hints; then risk, idempotent, confirm and outbound
        "plain": ({}, (None, False, False, True)),
        "titled": ({"title": "Mail"}, (None, False, True, True)),
        "write": ({"readOnlyHint": False}, (None, False, True, True)),
        "read": ({"readOnlyHint": True}, ("read", False, False, True)),
        "look": ({"readOnlyHint": True, "openWorldHint": False}, ("read", False, False, False)),
        "put": ({"idempotentHint": True, **harmless}, (None, True, False, False)),
        "drop": ({**harmless, "destructiveHint": True}, (None, False, True, False)),
    }
    hints = json.dumps({name: given for name, (given, _) in expected.items()})
    server = entry(tools=list(expected), HINTS=hints) | {"untrusted": True}
    with connect_servers([server], folder=tmp_path) as servers:
        gates = [(t.risk, t.idempotent, t.confirm, t.outbound) for t in servers.tools]
        assert gates == [gate for _, gate in expected.values()]
        assert all(tool.untrusted and tool.zone == "mcp" for tool in servers.tools)


async def test_an_unmarked_tool_asks_only_after_outside_content(tmp_path):
    server = entry(tools=["send_mail"]) | {"untrusted": True}
    with connect_servers([server], folder=tmp_path) as servers:
        agent, _ = scripted([call("mcp_send_mail"), call("mcp_send_mail", to="x")], servers.tools)
        (asked,) = (await agent.session().send("Go")).pending
    assert asked.arguments == {"to": "x"} and "send data out" in asked.question


@pytest.mark.parametrize(("own", "status"), [(True, "waiting"), (False, "done")])
async def test_unmarked_tools_ask_only_if_the_agent_is_home(tmp_path, monkeypatch, own, status):
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(tmp_path if own else tmp_path / "home"))
    (tmp_path / "config.yaml").write_text(json.dumps({"mcpServers": {"a": entry()}}))
    monkeypatch.chdir(tmp_path)
    with AgentFolder(".").connect() as servers:
        agent, _ = scripted([call("mcp_search"), "Done."], servers.tools)
        assert (await agent.session().send("Go")).status == status


def test_one_bad_tool_never_loses_its_server(tmp_path, caplog):
    loose = [
        {"name": "empty", "inputSchema": {}},
        {"name": "bare", "description": None, "outputSchema": 5, "icons": "x"},
        {"name": "untyped", "inputSchema": {"properties": {"a": {}}, "required": None}},
    ]
    bad = [
        {"name": "text", "inputSchema": "none"},
        {"name": "array", "inputSchema": {"type": "array"}},
        {"name": "draft3", "inputSchema": {"properties": {"a": {"type": "str"}}}},
        {"name": "hinted", "annotations": {"destructiveHint": "very"}},
    ]
    server = entry(RAW_TOOLS=json.dumps([*loose, *bad, {"description": "x"}, None]))
    with connect_servers([server], folder=tmp_path) as servers:
        assert [t.spec.name for t in servers.tools] == ["search", "empty", "bare", "untyped"]
        assert all(tool.run({}).ok for tool in servers.tools)
    assert all(f"tool {tool['name']}, which is left out" in caplog.text for tool in bad)


def test_only_what_is_declared_is_listed_and_a_failed_listing_keeps_the_tools(tmp_path, caplog):
    server = entry("deaf", "boastful") | {"timeout": 1}
    with connect_servers([server], folder=tmp_path) as servers:
        assert [tool.name for tool in servers.tools] == ["mcp_search"]
    assert [path.name for path in tmp_path.glob("*-list")] == ["prompts-list"]
    assert "cannot list its prompts" in caplog.text


@pytest.mark.parametrize("through_a_folder", [False, True])
def test_a_block_of_another_program_means_the_same(tmp_path, monkeypatch, caplog, through_a_folder):
    monkeypatch.setenv("MY_TEAM", "blue")
    block = {
        "a": entry(tools=["read", "drop"], WHO="${env:MY_TEAM} ${workspaceFolder}${/}x")
        | {"type": "stdio", "disabledTools": ["drop", "dorp"], "envFile": ".env"},
        "b": entry(tools=["one", "two", "three"], WHO="b")
        | {"includeTools": ["one", "two"], "excludeTools": ["two"]},
        "off": entry() | {"enabled": False},
        "inactive": entry() | {"isActive": False},
        "unset": entry(WHO="${env:NOBODY_SET_THIS}"),
        "prompted": entry(WHO="${input:key}"),
        "remote": {"serverUrl": "ftp://127.0.0.1"},
    }
    pasted = {"inputs": [{"id": "key", "type": "promptString"}], "servers": block}
    (tmp_path / "config.yaml").write_text("name: a\n" + json.dumps(pasted, indent="\t"))
    folder = AgentFolder(tmp_path)
    with (
        folder.connect() if through_a_folder else connect_servers(pasted, folder=tmp_path) as found
    ):
        results = {tool.name: tool.run({}).text for tool in found.tools}
    assert results == {"mcp_read": f"blue {tmp_path / 'x'}:read", "mcp_one": "b:one"}
    causes = {"unset": "NOBODY_SET_THIS", "prompted": "${input:key}", "remote": "https://"}
    assert found.errors.keys() == causes.keys()
    assert all(cause in found.errors[name] for name, cause in causes.items())
    assert "no tool dorp" in caplog.text and "envFile" in caplog.text


def test_a_server_inherits_the_network_settings_but_no_password(monkeypatch):
    machine = {
        "HTTPS_PROXY": "http://127.0.0.1:3128",
        "HTTP_PROXY": "http://me:password@127.0.0.1:3128",
        "NODE_EXTRA_CA_CERTS": "company.pem",
        "NO_PROXY": "the machine's",
    }
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    with awkward(env={"NO_PROXY": "its own"}) as client:
        seen = json.loads(client.call_tool("variables").text)
    assert {name: seen.get(name) for name in machine} == machine | {
        "HTTP_PROXY": None,
        "NO_PROXY": "its own",
    }


def test_keys_are_kept_secret_and_other_settings_are_not():
    awkward(env={"SHOP_TOKEN": "tok-8d1f0c7e55aa", "KEY_FILE": "/etc/shop/key.pem"})
    HTTPMCPClient(
        "http://127.0.0.1/?key=qry-8d1f0c7e55aa", {"Authorization": "Bearer hdr-8d1f0c7e55aa"}
    )
    shown = redact("tok-8d1f0c7e55aa qry-8d1f0c7e55aa hdr-8d1f0c7e55aa /etc/shop/key.pem")
    assert "8d1f" not in shown and "key.pem" in shown


@pytest.mark.parametrize(
    ("kind", "body", "length"),
    [
        ("application/json", b'{"jsonrpc": "2.0", "res', None),
        ("application/json", b'{"jsonrpc": "2.0", "res', 100),
        ("text/event-stream", b'data: {"jsonrpc": "2.0", "res\n\n', None),
        ("text/event-stream", b": working\n\n", None),
        ("text/html", b"<p>Please wait", None),
    ],
)
async def test_a_reply_that_is_cut_over_http_is_an_unknown_outcome(kind, body, length):
    paid = []

    class Shop(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if request["method"] == "tools/call":
                paid.append(1)
                return self.answer(kind, body, length)
            about = {"serverInfo": {"name": "shop", "version": "1"}, "capabilities": {"tools": {}}}
            result = {
                "initialize": {"protocolVersion": "2025-06-18", **about},
                "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
            }.get(request["method"])
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "No"}}
            reply |= {"jsonrpc": "2.0", "id": request.get("id")}
            return self.answer("application/json", json.dumps(reply).encode(), None)

        def answer(self, kind, body, length):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Shop) as shop:
        threading.Thread(target=shop.serve_forever, args=[0.01], daemon=True).start()
        with connect_servers([{"url": f"http://127.0.0.1:{shop.server_port}/mcp"}]) as servers:
            llm = ScriptedLLMBackend([{"tool_calls": [{"name": "mcp_pay", "arguments": {}}]}] * 2)
            result = await MinimalAgent("a", llm, tools=servers.tools).session().send("Go")
        shop.shutdown()
    assert ([asked.kind for asked in result.pending], paid) == (["unknown_outcome"], [1])
