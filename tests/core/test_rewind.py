import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from minimal_agents import tool
from minimal_agents.cli import main
from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.tools import ToolContext
from minimal_agents.paths import home
from minimal_agents.tools.builtin import file_tools
from minimal_agents.tools.builtin.files import snapshots, workspace
from minimal_agents.tools.builtin.files.restoration import Restoration
from minimal_agents.tools.builtin.files.snapshots import name_of
from minimal_agents.tools.builtin.files.workspace import Workspace
from tests.support.command import as_json, command
from tests.support.ordinary_user import as_ordinary_user
from tests.support.scripts import call, of_type, scripted
from tests.support.services import until

EDIT = call("edit_file", path="a", old="one", new="two")
KEY = b"-----BEGIN PRIVATE KEY-----\n" + b"A" * 64


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a").write_bytes(b"one\r\n")
    return tmp_path / "work"


def agent_for(root, replies, store=None):
    recorder = snapshots.Snapshots(Workspace(root))

    @tool
    async def shell(script: str, context: ToolContext):
        async with recorder.around(context.idempotency_key):
            subprocess.run(["sh", "-ec", script], cwd=root, check=True)

    @tool
    def mail(to: str):
        return "sent"

    return scripted(replies, [*file_tools(root), shell, mail], store=store, mode="auto")[0]


def worked(root, *calls, store=None):
    session = agent_for(root, [*calls, "Done."], store).session("s")
    assert asyncio.run(session.send("Go")).status == "done"
    assert all(event.response.ok for event in of_type(session, "tool_finished"))
    return session


def tree(root):
    return {
        p: (p.lstat().st_mode, os.readlink(p) if p.is_symlink() else p.is_file() and p.read_bytes())
        for p in root.rglob("*")
    }


def test_every_byte_mode_link_and_folder_comes_back(root):
    setup = """git init -q . ; git init -q sub; echo '* text eol=lf' > .gitattributes
        echo out > .gitignore; mkdir -p out d/e empty; echo 1 > out/x; echo 2 > d/e/f
        echo 3 > sub/g; echo 4 > '订 单'; ln -s a link"""
    subprocess.run(["sh", "-ec", setup], cwd=root, check=True)
    before = tree(root)
    script = """chmod +x a; rm -r d empty link '订 单'; ln -s sub d; mkdir link; echo 5 > link/h
        echo 6 > out/x; echo 7 > sub/g"""
    create = call("write_file", path="new/deep/b", content="b")
    session = worked(root, EDIT, create, call("shell", script=script))
    after = tree(root)
    assert "-two\n+one\n" in session.rewind(dry_run=True).diff
    assert tree(root) == after
    report = session.rewind()
    assert (report.kept, report.cannot_undo, tree(root)) == ([], [], before)


def test_later_edits_are_kept_and_other_effects_listed(root):
    create = call("write_file", path="d/b", content="b")
    session = worked(root, EDIT, create, call("mail", to="ops"))
    (root / "a").write_text("mine")
    (root / "d/c").write_text("mine")
    report = session.rewind()
    assert report.kept == [str(root / "a"), str(root / "d")]
    assert report.restored == [str(root / "d/b")]
    assert [line.partition("(")[0] for line in report.cannot_undo] == ["mail"]
    assert (root / "a").read_text() == "mine"


def test_a_call_is_undone_whole_and_earlier_ones_stand(root):
    session = worked(root, EDIT, call("edit_file", path="a", old="two", new="three"))
    second = of_type(session, "tool_started")[1].seq
    assert session.rewind(second).to == second - 1
    assert (root / "a").read_bytes() == b"two\r\n"
    with pytest.raises(ConfigError, match="already rewound"):
        session.rewind(second)
    session.rewind()
    assert (root / "a").read_bytes() == b"one\r\n"


def test_the_agents_history_follows(root):
    agent = agent_for(root, ["Hello.", EDIT, "Done.", "Again."])
    agent.run("Hi")
    agent.run("Edit")
    agent._own_session.rewind()
    assert len(agent.history) == 2
    assert agent.run("Once more") == "Again."


def test_a_sub_agents_calls_are_undone_or_listed(root):
    worker = agent_for(root, [EDIT, call("mail", to="ops"), "Edited."])
    tools = [worker.as_tool(name="worker", description="Edits files.")]
    session = scripted([call("worker", task="Edit"), "Done."], tools, mode="auto")[0].session()
    assert asyncio.run(session.send("Go")).status == "done"
    report = session.rewind()
    assert report.restored == [str(root / "a")]
    assert [line.partition("(")[0] for line in report.cannot_undo] == ["mail"]


def test_secrets_are_never_copied_and_uncopied_files_never_removed(root):
    (root / ".env").write_bytes(b"TOKEN=1")
    (root / "notes").write_bytes(KEY)
    report = worked(root, call("shell", script="mv notes moved; mv .env plain")).rewind()
    assert snapshots.get_blobs([name_of(KEY), name_of(b"TOKEN=1")]) == {}
    assert len(report.cannot_undo) == 4
    assert (root / "plain").exists()
    assert (root / "moved").read_bytes() == KEY


def test_without_git_tools_work_and_rewind_says_so(root, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (line,) = worked(root, EDIT).rewind().cannot_undo
    assert "git" in line
    assert (root / "a").read_bytes() == b"two\r\n"


def test_the_state_before_a_call_survives_a_crash(root):
    program = """if True:
        import asyncio, os
        from minimal_agents.tools.builtin.files.snapshots import Snapshots, Workspace
        async def main():
            async with Snapshots(Workspace(".")).around("k"):
                os.rename("a", "b")
                os._exit(0)
        asyncio.run(main())"""
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True)
    os.utime(home() / "snapshots/k.open", (0, 0))  # so that b looks like a person's later work
    (root / "mine").mkdir()
    plan = Restoration(snapshots.changes_of("k"))
    plan.apply()
    assert (root / "a").read_bytes() == b"one\r\n"
    assert plan.kept == [root / "b", root / "mine"]


def killed_at(root, store, calls, point):
    """Run the calls in a process that dies just before or after its nth atomic replacement."""
    program = """if True:
        import asyncio, itertools, json, os, sys
        from minimal_agents.tools.builtin import file_tools
        from tests.support.scripts import scripted
        root, store, calls, point = sys.argv[1:]
        replace, points = os.replace, itertools.count()
        def maybe_die():
            if next(points) == int(point):
                os._exit(9)
        os.replace = lambda *paths: (maybe_die(), replace(*paths), maybe_die())
        agent, _ = scripted([*json.loads(calls), "."], file_tools(root), store=store, mode="auto")
        asyncio.run(agent.session("s").send("Go"))"""
    line = [sys.executable, "-c", program, root, store, json.dumps(calls), str(point)]
    assert subprocess.run(line, cwd=Path(__file__).parents[2]).returncode == 9


@pytest.mark.parametrize("point", range(1, 10))  # a write replaces four records and the file
@pytest.mark.parametrize("resumed", [False, True])
def test_a_rewind_is_exact_wherever_a_write_was_killed(root, tmp_path, point, resumed):
    before, store = tree(root), tmp_path / "s.db"
    path = "a" if resumed else "new/deep/b"
    read, write = call("read_file", path="a"), call("write_file", path=path, content="two")
    killed_at(root, store, [read, write], point)
    next_edit = call("edit_file", path=path, old="two", new="three")
    session = agent_for(root, [next_edit, "Done."], store).session("s")
    assert not list(root.rglob("*.tmp"))
    if resumed:
        assert asyncio.run(session.resume()).status == "done"
        assert (root / path).read_text() == "three"
    report = session.rewind()
    assert (report.kept, report.cannot_undo, tree(root)) == ([], [], before)


def test_an_edit_just_after_a_crash_is_the_users(root, tmp_path):
    killed_at(root, tmp_path / "s.db", [EDIT], 7)
    assert (root / "a").read_bytes() == b"two\r\n"
    (root / "a").write_text("mine")
    report = agent_for(root, [], tmp_path / "s.db").session("s").rewind()
    assert (report.kept, (root / "a").read_text()) == ([str(root / "a")], "mine")


def test_a_killed_command_is_undone_with_the_edits_after_it(root, tmp_path):
    program = """if True:
        import asyncio, sys
        from tests.core.test_rewind import agent_for, call
        script = "echo two > a; kill -9 $PPID"
        agent = agent_for(sys.argv[1], [call("shell", script=script)], sys.argv[2])
        asyncio.run(agent.session("s").send("Go"))"""
    line = [sys.executable, "-c", program, root, tmp_path / "s.db"]
    assert subprocess.run(line, cwd=Path(__file__).parents[2]).returncode == -9
    time.sleep(1.1)  # a change from now on cannot be the command's
    edit = call("edit_file", path="a", old="two", new="three")
    session = agent_for(root, [edit, "Done."], tmp_path / "s.db").session("s")
    asyncio.run(session.resume())
    asyncio.run(session.deny())
    assert (root / "a").read_text() == "three\n"
    assert (session.rewind().kept, (root / "a").read_bytes()) == ([], b"one\r\n")


def test_read_only_folders_go_and_come_back_for_an_ordinary_user(root, tmp_path):
    subprocess.run("mkdir old; touch old/f; chmod 555 old", shell=True, cwd=root, check=True)
    before = tree(root)
    script = "chmod 755 old; rm -r old; mkdir -p new/deep; touch new/deep/g; chmod -R a-w new"
    worked(root, call("shell", script=script), store=tmp_path / "s.db")
    rewind = """if True:
        import runpy, sys
        sys.argv[1:] = "rewind s --store s.db --yes".split()
        runpy.run_module("minimal_agents", run_name="__main__")"""
    assert "Cannot be undone" not in as_ordinary_user(rewind, tmp_path)
    assert tree(root) == before


def test_deleting_a_session_removes_only_its_own_copies(root):
    first = worked(root, EDIT)
    second = worked(root, call("write_file", path="a", content="three"))
    second.fork().delete()
    first.delete()
    assert snapshots.get_blobs([name_of(b"one\r\n")]) == {}
    second.rewind()
    assert (root / "a").read_bytes() == b"two\r\n"


def test_the_command_only_previews_until_told_yes(root, tmp_path):
    worked(root, EDIT, store=tmp_path / "s.db")
    rewind = "rewind", "s", "--store", tmp_path / "s.db"
    preview = command(*rewind)
    assert (preview.returncode, (root / "a").read_bytes()) == (3, b"two\r\n")
    assert "-two\n+one\n" in preview.stdout
    assert as_json(*rewind, "--yes")["restored"] == [str(root / "a")]
    assert command(*rewind, "--yes").returncode == 2


def test_the_command_asks_on_a_terminal(root, tmp_path):
    worked(root, EDIT, store=tmp_path / "s.db")
    keyboard, terminal = pytest.importorskip("pty").openpty()
    for answer, code, text in ((b"n\n", 3, b"two\r\n"), (b"y\n", 0, b"one\r\n")):
        os.write(keyboard, answer)
        done = command("rewind", "s", "--store", tmp_path / "s.db", stdin=terminal)
        assert (done.returncode, (root / "a").read_bytes()) == (code, text)
    os.close(keyboard)
    os.close(terminal)


@pytest.fixture
def settle(monkeypatch):
    """Wait until what has been written is old enough for its listing to be remembered."""
    for module in (snapshots, workspace):
        monkeypatch.setattr(module, "SETTLED_NS", 30_000_000)

    def wait():
        start = time.time()
        until(lambda: time.time() > start + 0.03)

    return wait


def test_a_remembered_folder_is_read_again_when_it_changes(root, settle):
    (root / "build/deep").mkdir(parents=True)
    (root / ".gitignore").write_text("build/")
    (root / "build/notes").write_text("harmless")
    settle()
    place = Workspace(root)
    assert list(place.survey()) == list(place.survey()) and place.protected() == ([], [])
    (root / "build/notes").write_bytes(KEY)
    (root / "build/deep/.env").touch()
    assert place.protected()[0] == [root / "build/deep/.env", root / "build/notes"]


def test_a_file_moved_out_of_a_large_ignored_tree_is_not_removed(root, settle, monkeypatch):
    monkeypatch.setitem(snapshots._BUDGET, True, 0)
    (root / "data").mkdir()
    (root / ".gitignore").write_text("data/")
    (root / "data/only").write_text("one")
    settle()
    replies = [call("shell", script="true"), "Done.", call("shell", script="mv data/only b; : > a")]
    session = agent_for(root, [*replies, "Done."]).session()
    asyncio.run(session.send("Look"))
    (root / "data/only").write_text("changed by the user")
    settle()
    asyncio.run(session.send("Move"))
    assert len(session.rewind().cannot_undo) == 2
    assert (root / "b").read_text() == "changed by the user"
    assert (root / "a").read_bytes() == b"one\r\n"


def test_a_preview_puts_the_edit_first_and_counts_packages(root, tmp_path, monkeypatch, capsys):
    (root / "old").touch()
    script = "mkdir -p .venv/x; for n in $(seq 30); do seq 9 > .venv/x/$n; done; rm old; : > .env"
    calls = call("shell", script=script), EDIT, call("mail", to="b")
    worked(root, *calls, store=tmp_path / "s.db")
    monkeypatch.chdir(root)
    main(["rewind", "s", "--store", str(tmp_path / "s.db")])
    diffs, _, rest = capsys.readouterr().out.partition("[Diffs")
    assert "-two" in diffs and ".venv" not in diffs
    assert rest.splitlines() == [
        " that are not shown: 30. `minimal-agents rewind s --to 0 --json` has them all.]",
        *("To change back:", "  a", "To bring back:", "  old"),
        *("To delete:", "  .venv", "  .venv/x/ (31 paths)"),
        *("Cannot be undone:", "  mail(to='b')"),
        "  .env: it was not copied (too large, secret or special)",
        "The conversation goes back to event 0.",
    ]
