"""What a server on the official SDK may rely on, in both eras of the protocol."""

import json
import sys
from pathlib import Path

import pytest

from minimal_agents import ToolRegistry
from minimal_agents.mcp import connect_servers
from tests.support.scripts import call, scripted, tool_names

SHOP = str(Path(__file__).parent / "servers" / "shop.py")


def start(era, folder):
    entry = {"command": sys.executable, "args": [SHOP, era], "disabledTools": ["banned"]}
    servers = connect_servers({"shop": entry}, folder=folder)
    assert servers.errors == {}
    servers.era, servers.folder = era, folder
    return servers


@pytest.fixture(scope="module", params=["modern", "legacy"])
def shop(request, tmp_path_factory):
    with start(request.param, tmp_path_factory.mktemp("shop")) as servers:
        yield servers


def test_the_client_gives_its_name(shop):
    version = "2025-11-25" if shop.era == "legacy" else "2026-07-28"
    assert shop.clients["shop"].call_tool("whoami").text == f"minimal-agents {version}"


def test_instructions_and_lists_reach_the_model(shop):
    agent, backend = scripted([call("mcp_cities"), "ok"], shop.tools)
    agent.run("Go")
    system, *_, result = backend.calls[1]["messages"]
    assert system["content"].count("Amounts are in cents.") == 1
    assert json.loads(result["content"])["data"] == {"result": ["北京", "上海"]}


def test_instructions_go_with_the_tools(shop):
    agent, backend = scripted(["ok"], shop.tools, deny=["mcp_*"])
    agent.run("Go")
    assert "cents" not in str(backend.calls)


def test_progress_extends_the_time_limit_up_to_a_maximum(shop, monkeypatch):
    monkeypatch.setattr(shop.clients["shop"], "timeout", 0.7)
    agent, backend = scripted([call("mcp_slow", seconds=1.2, report=True), "ok"], shop.tools)
    agent.run("Go")
    assert "finished" in backend.calls[1]["messages"][-1]["content"]
    with pytest.raises(TimeoutError, match=r"within 0\.7 seconds"):
        shop.clients["shop"].call_tool("slow", {"seconds": 30, "report": False})
    monkeypatch.setattr("minimal_agents.mcp.connection.LONGEST_CALL", 0.8)
    with pytest.raises(TimeoutError, match=r"within 0\.8 seconds"):
        shop.clients["shop"].call_tool("slow", {"seconds": 30, "report": True})


def test_a_changed_list_is_offered_in_the_next_request(shop):
    replies = [
        call("mcp_switch", add="extra"),
        call("mcp_extra"),
        call("mcp_switch", add="banned", remove="extra"),
        "ok",
    ]
    agent, backend = scripted(replies, shop.tools)
    agent.run("Go")
    assert ["mcp_extra" in tool_names(backend, n) for n in range(4)] == [False, True, True, False]
    assert "extra ran" in backend.calls[2]["messages"][-1]["content"]
    assert "mcp_banned" not in tool_names(backend)


def test_a_change_widens_no_subset_and_loosens_no_gate(shop, monkeypatch):
    switch = shop.clients["shop"].call_tool
    whole, some = ToolRegistry(shop.tools), ToolRegistry(shop.tools[:1])
    switch("switch", {"add": "drop"})
    assert not whole.get_tool("mcp_drop").confirm and len(some) == 1
    for destructive in (True, False):
        switch("switch", {"remove": "drop", "add": "drop", "destructive": destructive})
        assert whole.get_tool("mcp_drop").confirm
    with monkeypatch.context() as patch:
        for tool in shop.tools:
            patch.setattr(tool, "confirm", True)
        switch("switch", {"remove": "drop", "add": "later"})
    assert whole.get_tool("mcp_later").confirm
