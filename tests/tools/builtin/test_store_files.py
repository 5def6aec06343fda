"""A store may lie in the workspace. No built-in tool shows, changes or opens its files."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from minimal_agents import ConfigError
from minimal_agents.tools import ToolRegistry
from minimal_agents.tools.builtin import command_tool, database_tool, file_tools
from tests.support.programs import require
from tests.support.scripts import call, results, scripted

NAMES = ["shop.db", "shop.db-wal", "shop.db-shm", "shop.db-journal", "shop.db-writers/1", "soft"]
OTHER_PROCESS = """if True:
    import asyncio, sys
    from minimal_agents import MinimalAgent, ScriptedLLMBackend
    agent = MinimalAgent("a", ScriptedLLMBackend(["Noted."]), store="shop.db")
    asyncio.run(agent.session().send("s3cret"))
    print(flush=True)
    sys.stdin.read()"""


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "notes").write_text("plain")
    return [*file_tools(tmp_path), command_tool(tmp_path)]


@pytest.fixture(params=["here", "elsewhere"])
async def names(request, tmp_path, tools):
    """Open a store after the tools were made, and yield the paths that lead to its files."""
    (tmp_path / "soft").symlink_to("shop.db-wal")
    if request.param == "here":
        agent, _ = scripted(["Noted."], store=tmp_path / "shop.db")
        await agent.session().send("s3cret")
        os.link(tmp_path / "shop.db-wal", tmp_path / "hard")
        yield [*NAMES, "hard"]
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OTHER_PROCESS], cwd=tmp_path, **pipes) as other:
        other.stdout.readline()
        yield NAMES


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The names of the workspace's files that have been opened."""
    seen, original = set(), os.open

    def watching(path, *more, **options):
        if os.path.dirname(path).startswith(str(tmp_path)):
            seen.add(os.path.basename(path))
        return original(path, *more, **options)

    monkeypatch.setattr(os, "open", watching)
    return seen


async def test_file_tools_neither_show_nor_open_a_store(tools, names, opened):
    run = ToolRegistry(tools).execute_tool
    assert run("list_files", {}).text == "notes"
    found = run("search", {"pattern": "s3cret|plain", "encoding": "utf-8"})
    assert found.text == "notes:1: plain"
    for path in names:
        for name, more in (
            ("read_file", {}),
            ("search", {"pattern": "s"}),
            ("write_file", {"content": ""}),
            ("edit_file", {"old": "s", "new": ""}),
        ):
            assert "session store" in run(name, {"path": path, **more}).text
    assert opened == {"notes"}


async def test_commands_and_rewind_leave_a_store_alone(tmp_path, tools, names, opened):
    require(not tools[-1].confirm, "bubblewrap is missing or cannot start")
    script = "grep -aRc s3cret . | grep -v :0; rm -rf * 2>/dev/null; ls shop.db shop.db-wal"
    agent, backend = scripted([call("run_command", command=script), "Done."], tools, mode="auto")
    session = agent.session()
    await session.send("Go")
    assert results(backend)[0]["text"] == "Exit code 0\nshop.db\nshop.db-wal"
    assert session.rewind().restored == [str(tmp_path / "notes")]
    assert opened == {"notes"}


async def test_a_store_is_no_database_for_the_tool(tmp_path, names):
    with pytest.raises(ConfigError, match="session store"):
        database_tool(tmp_path / "shop.db")


async def test_a_file_that_becomes_a_store_is_no_longer_queried_or_rewound(tmp_path, tools):
    write = call("write_file", path="shop.db", content="")
    session = scripted([write, "Done."], tools, mode="auto")[0].session()
    await session.send("Go")
    query = database_tool(tmp_path / "shop.db")
    agent, _ = scripted(["Noted."], store=tmp_path / "shop.db")
    assert (
        "session store"
        in ToolRegistry([query]).execute_tool(query.name, {"sql": "VALUES (1)"}).text
    )
    report = session.rewind()
    assert (report.restored, report.kept, agent.run("Hi")) == ([], [], "Noted.")


def test_files_that_only_resemble_a_store_stay_visible(tmp_path, tools):
    (tmp_path / "notes-writers").mkdir()
    (tmp_path / "notes-writers/ada.md").touch()
    with closing(sqlite3.connect(tmp_path / "data.db")) as connection:
        connection.execute("CREATE TABLE t(a)")
    listed = ToolRegistry(tools).execute_tool("list_files", {}).text
    assert listed.split() == ["data.db", "notes", "notes-writers/ada.md"]
