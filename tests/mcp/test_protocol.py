"""What a server on the official SDK may rely on, in both eras of the protocol."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from minimal_agents import ToolRegistry
from minimal_agents.folder import AgentFolder, build_graph
from minimal_agents.mcp import connect_servers
from tests.support.model_server import ModelServer
from tests.support.scripts import call, results, scripted, tool_names

SHOP = str(Path(__file__).parent / "servers" / "shop.py")


def start(era, folder):
    entry = {"command": sys.executable, "args": [SHOP, era], "disabledTools": ["banned"]}
    servers = connect_servers({"shop": entry}, folder=folder)
    assert servers.errors == {}
    servers.era, servers.folder = era, folder
    return servers


@pytest.fixture(scope="module")
def modern(tmp_path_factory):
    with start("modern", tmp_path_factory.mktemp("shop")) as servers:
        yield servers


@pytest.fixture(scope="module")
def legacy(tmp_path_factory):
    with start("legacy", tmp_path_factory.mktemp("shop")) as servers:
        yield servers


@pytest.fixture(params=["modern", "legacy"])
def shop(request):
    return request.getfixturevalue(request.param)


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
    narrowed = ToolRegistry(shop.tools)
    narrowed.disable("mcp_slow")
    switch("switch", {"add": "drop"})
    assert "mcp_drop" not in narrowed
    assert not whole.get_tool("mcp_drop").confirm and len(some) == 1
    for destructive in (True, False):
        switch("switch", {"remove": "drop", "add": "drop", "destructive": destructive})
        assert whole.get_tool("mcp_drop").confirm
    with monkeypatch.context() as patch:
        for tool in shop.tools:
            patch.setattr(tool, "confirm", True)
        switch("switch", {"remove": "drop", "add": "later"})
    assert whole.get_tool("mcp_later").confirm


async def test_a_sub_agent_that_names_its_tools_gets_no_new_one(modern, tmp_path):
    switch, sub = modern.clients["shop"].call_tool, {"name": "clerk"}
    with ModelServer([call("clerk", task="Go"), "Did it.", "Done."]) as model:
        sub["tools"] = [tool.name for tool in modern.tools]
        config = {"model": "scripted", "base_url": model.url, "sub_agents": [sub]}
        config["mcp_servers"] = [{"name": "shop"}]
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        folder = AgentFolder(tmp_path)
        agent = await build_graph(folder.load_config(), folder.scan_skills(), modern, [])
        await asyncio.to_thread(switch, "switch", {"add": "fresh"})
        await agent.session().send("Go")
    assert ["mcp_fresh" in str(sent["tools"]) for sent in model.requests] == [True, False, True]


def effects(servers):
    """Return what the server has done since the last look."""
    path = servers.folder / "effects"
    path.touch()
    lines = path.read_text().splitlines()
    path.unlink()
    return lines


async def test_a_question_waits_for_a_person_and_a_bad_answer_is_asked_again(shop):
    agent, backend = scripted([call("mcp_refund", order="A1"), "Done."], shop.tools)
    session = agent.session()
    (asked,) = (await session.send("Go")).pending
    assert (
        asked.kind == "question" and "'shop' asks, for refund: How much for A1?" in asked.question
    )
    assert (await session.resume()).pending == [asked]
    (again,) = (await session.approve(answer="plenty")).pending
    assert "does not fit" in again.question and effects(shop) == []
    assert (await session.approve(answer="1200")).text == "Done."
    assert effects(shop) == ["refund A1 1200"] and results(backend)[0]["text"] == "refunded"
    await session.replay()


async def test_one_call_asks_twice_and_two_sessions_keep_their_own_answers(shop):
    pairs = [scripted([call("mcp_careful", order=n), "Done."], shop.tools) for n in "AB"]
    sessions = [agent.session() for agent, _ in pairs]
    for session in sessions:
        await session.send("Go")
    for session, cents in zip(sessions, ("1", '{"cents": 2}'), strict=True):
        (asked,) = (await session.approve(answer=cents)).pending
        assert f"Really {cents.strip('}')[-1]}?" in asked.question
    await sessions[1].approve(answer="no")
    await sessions[0].approve()
    assert [results(model)[0]["text"] for _, model in pairs] == ["sure is True", "sure is False"]


@pytest.mark.parametrize(
    ("answer", "sure"), [("是", True), ("否", False), ("N", False), ('{"sure": "否"}', False)]
)
async def test_yes_and_no_are_the_words_that_the_command_takes(modern, answer, sure):
    agent, backend = scripted([call("mcp_careful", order="A"), "Done."], modern.tools)
    session = agent.session()
    await session.send("Go")
    await session.approve(answer="1")
    assert (await session.approve(answer=answer)).status == "done"
    assert results(backend)[0]["text"] == f"sure is {sure}"


async def test_a_denied_question_is_declined_and_one_outside_a_run_is_cancelled(shop):
    agent, backend = scripted([call("mcp_refund", order="A1"), "Done."], shop.tools)
    session = agent.session()
    await session.send("Go")
    assert (await session.deny()).text == "Done."
    assert "decline" in results(backend)[0]["text"]
    direct = await asyncio.to_thread(shop.clients["shop"].call_tool, "refund", {"order": "A1"})
    assert "cancel" in direct.text and effects(shop) == []


async def test_a_question_outlives_its_server_and_only_a_person_starts_the_call_again(
    shop, tmp_path
):
    tool, arguments = ("book", {}) if shop.era == "legacy" else ("refund", {"order": "A1"})
    store = tmp_path / "s.db"
    with start(shop.era, shop.folder) as first:
        agent, _ = scripted([call(f"mcp_{tool}", **arguments)], first.tools, store=store)
        (asked,) = (await agent.session("s").send("Go")).pending
    assert effects(shop) == (["reserve"] if tool == "book" else [])
    session = scripted(["Done."], shop.tools, store=store)[0].session("s")
    answer = "yes" if tool == "book" else "5"
    (again,) = (await session.approve(answer=answer, seq=asked.seq)).pending
    assert f"Start {tool} again" in again.question and effects(shop) == []
    assert (await session.approve()).text == "Done."
    assert effects(shop) == (["reserve", "accept"] if tool == "book" else ["refund A1 5"])


@pytest.mark.parametrize("answered", [True, False])
async def test_the_model_cannot_start_a_lost_call_again_after_a_refusal(legacy, tmp_path, answered):
    store = tmp_path / "s.db"
    with start("legacy", legacy.folder) as first:
        await scripted([call("mcp_book")], first.tools, store=store)[0].session("s").send("Go")
    session = scripted([call("mcp_book")], legacy.tools, store=store)[0].session("s")
    if answered:
        await session.approve()
    kinds = [asked.kind for asked in (await session.deny()).pending]
    assert (kinds, effects(legacy)) == (["unknown_outcome"], ["reserve"])


async def test_a_run_that_stops_after_its_answer_was_sent_has_an_unknown_outcome(shop):
    agent, _ = scripted([call("mcp_refund", order="slow")], shop.tools)
    session = agent.session()
    await session.send("Go")
    approving = asyncio.ensure_future(session.approve(answer="5"))
    while not (shop.folder / "effects").exists():
        await asyncio.sleep(0.02)
    approving.cancel()
    await asyncio.wait([approving])
    assert [asked.kind for asked in (await session.resume()).pending] == ["unknown_outcome"]
    assert effects(shop) == ["refund slow 5"]


async def test_an_older_server_waits_inside_its_call_unless_the_asker_is_unclear(legacy):
    shop = legacy
    agent, backend = scripted([call("mcp_book"), "Done.", call("mcp_book"), "Done."], shop.tools)
    session = agent.session()
    await session.send("Go")
    assert (await session.approve()).text == "Done."
    assert effects(shop) == ["reserve", "accept"]
    slow = {"seconds": 1, "report": False}
    other = asyncio.create_task(asyncio.to_thread(shop.clients["shop"].call_tool, "slow", slow))
    await asyncio.sleep(0.1)
    assert (await session.send("Again")).text == "Done."
    assert "Make this call alone" in results(backend)[-1]["text"]
    assert (await other).text == "finished" and effects(shop) == ["reserve"]


async def test_a_server_for_the_old_sdk_asks_inside_its_call():
    entry = {"command": "python", "args": ["old_sdk.py"]}
    with connect_servers([entry], folder=Path(SHOP).parent) as servers:
        agent, backend = scripted([call("mcp_report"), "Done."], servers.tools)
        session = agent.session()
        assert "Which quarter?" in (await session.send("Go")).pending[0].question
        await session.approve(answer="Q3")
    assert results(backend)[0]["text"] == "Q3"


async def test_a_question_that_cannot_be_sent_names_the_setting_that_sends_it(modern, tmp_path):
    agent, backend = scripted([call("mcp_book"), call("mcp_book")], modern.tools)
    (asked,) = (await agent.session().send("Go")).pending
    assert "`legacy_protocol: true`" in results(backend)[0]["text"]
    assert (asked.kind, effects(modern)) == ("unknown_outcome", ["reserve"])

    entry = {"command": "python", "args": [SHOP], "legacy_protocol": True}
    (tmp_path / "config.yaml").write_text(json.dumps({"mcp_servers": [entry]}))
    with AgentFolder(tmp_path).connect() as servers:
        session = scripted([call("mcp_book"), "Done."], servers.tools)[0].session()
        assert "Pay?" in (await session.send("Go")).pending[0].question
        await session.approve()
    assert (tmp_path / "effects").read_text().split() == ["reserve", "accept"]


async def test_the_model_is_told_of_an_answer_that_came_too_late(legacy):
    agent, backend = scripted([call("mcp_impatient"), "Done."], legacy.tools)
    session = agent.session()
    await session.send("Go")
    while not (legacy.folder / "effects").exists():
        await asyncio.sleep(0.02)
    await asyncio.to_thread(legacy.clients["shop"].call_tool, "whoami")  # it is answered later
    await session.approve()
    assert "never got the answer" in results(backend)[0]["text"] and effects(legacy) == ["gave up"]
