"""Levels of access, and the sandbox that a session keeps."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from minimal_agents.cli.rewind_summary import describe_rewind
from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.tools import ToolError
from minimal_agents.core.rewind import rewind_in_detail
from minimal_agents.core.session import runner_of
from minimal_agents.paths import home
from minimal_agents.permission.always import project_rules, propose_rules, save_project_rules
from minimal_agents.permission.policy import Policy
from minimal_agents.permission.rules import read_rule, why_never_matches
from minimal_agents.tools.builtin import command_tool, file_tools
from minimal_agents.tools.builtin.files.workspace import Workspace
from minimal_agents.tools.builtin.shell import explanations
from minimal_agents.tools.builtin.shell.command import command_tools, describe_sandbox, watch_output
from minimal_agents.tools.direct import DirectContext, run_directly
from tests.support.programs import require
from tests.support.scripts import call, results, scripted, tool_names
from tests.tools.builtin.test_command import put

GIT = "git -c user.name=t -c user.email=t@t.invalid"


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("project", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    require(not command_tool(tmp_path / "project").confirm, "bubblewrap is missing or cannot start")
    return tmp_path / "project"


def shell(folder, **options):
    """Run commands as one session does."""
    tool, notes = command_tools(folder, **options)[0], {}
    return lambda command, access="write": (
        run_directly(tool, {"command": command, "access": access}, notes).text
    )


def outside(command, folder):
    return subprocess.check_output(command, shell=True, cwd=folder, text=True)


def verdict(tool, access, mode="ask", allow=(), ask=(), deny=(), untrusted=(), command="pip x"):
    meaning = tool.meaning_of({"command": command, "access": access})
    return Policy.read(mode, allow, ask, deny).judge(tool, meaning, untrusted).action


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mode": "read-only", "allow": ["run_command:full"]}, "allow deny deny deny"),
        ({}, "allow ask ask ask"),
        ({"mode": "auto"}, "allow allow ask ask"),
        ({"allow": ["run_command", "run_command(pip *)", "*", "zone:*"]}, "allow allow ask ask"),
        ({"allow": ["run_command(access=*)"]}, "allow allow ask ask"),
        ({"allow": ["run_command(access=network)"]}, "allow ask allow ask"),
        ({"allow": ["run_command:network(pip *)"]}, "allow allow allow ask"),
        ({"allow": ["run_command:full(git *)"]}, "allow ask ask ask"),
        ({"allow": ["run_command:full(pip *)"], "command": "pip x; rm y"}, "allow ask ask ask"),
        ({"allow": ["zone:commands:full"], "untrusted": ["a page"]}, "allow allow ask ask"),
        ({"allow": ["run_command:full"], "ask": ["run_command(pip *)"]}, "ask ask ask ask"),
        ({"allow": ["run_command:full"], "deny": ["run_command(pip *)"]}, "deny deny deny deny"),
        ({"mode": "auto", "deny": ["run_command:network"]}, "allow allow deny deny"),
    ],
)
def test_the_verdict_at_each_level(root, settings, expected):
    tool, levels = command_tool(root, access=True), ("read", "write", "network", "full")
    assert " ".join(verdict(tool, access, **settings) for access in levels) == expected


def test_levels_are_offered_only_when_asked_for(root):
    tool = command_tool(root)
    assert list(tool.get_schema()["properties"]) == ["command", "timeout"]
    assert Policy("read-only").bars(tool)
    assert not run_directly(tool, {"command": "true", "access": "full"}).ok
    assert "no levels" in why_never_matches(read_rule("run_command:full"), [tool], True)


def test_without_a_sandbox_read_is_not_believed(root, monkeypatch):
    unconfined = command_tool(root, access=True, sandbox=False)
    assert verdict(unconfined, "read") == "ask" and Policy("read-only").bars(unconfined)
    monkeypatch.setenv("PATH", "")
    tool = command_tool(root, access=True)
    assert verdict(tool, "read", "auto") == "ask"
    assert "apt install" in tool.preview_call({"command": "ls"}, DirectContext())
    assert "no sandbox" in describe_sandbox(tool)


async def test_read_never_asks_and_changes_nothing(root):
    put(root / "a", "kept")
    slow = call("run_command", command="sleep 9", access="read", timeout=0.05)
    write = call("run_command", command="cat a; echo > a; echo > ~/.bashrc", access="read")
    agent, backend = scripted([slow, slow, write, "Done."], command_tools(root), mode="read-only")
    session = agent.session()
    assert (await session.send("Go")).status == "done"
    text = results(backend)[-1]["text"]
    assert "kept" in text and text.count("Read-only") == 2 and 'access="write"' in text
    assert tool_names(backend) == ["run_command", "job"]
    assert session.rewind(dry_run=True).cannot_undo == []


@pytest.mark.parametrize("network", [False, True])
def test_which_levels_reach_the_network(root, network):
    run = shell(root, network=network)
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        texts = [run(command, access) for access in ("read", "write", "network")]
    assert [text == "Exit code 0" for text in texts] == [False, network, True]
    assert 'access="network"' in texts[0]


async def test_a_commit_takes_one_yes_in_a_subfolder(root, tmp_path):
    put(tmp_path / "home/.gitconfig", "[user]\nname = Maria\nemail = m@t.invalid")
    put(root / "app/a", "one")
    outside("git init -q", root)
    commit = "git add . && git commit -qm one"
    replies = [call("run_command", command=commit, access=a) for a in ("write", "full")]
    agent, backend = scripted([*replies, "Done."], command_tools(root / "app"), mode="auto")
    session = agent.session()
    (asked,) = (await session.send("Go")).pending
    assert 'access="full"' in results(backend)[0]["text"]
    assert "outside the sandbox" in asked.question and "credentials" in asked.preview
    await session.approve()
    assert outside("git log --format=%an", root) == "Maria\n"
    plan = rewind_in_detail(runner_of(session), None, dry_run=True)
    assert f"$ {commit}\n    A commit that it made stays" in describe_rewind(plan, "s", False)
    assert "to .git or outside" in session.rewind().cannot_undo[0]


def test_a_subfolder_sees_its_repository_but_not_the_secrets(root):
    put(root / "node_modules/.bin/greet", "#!/bin/sh\necho greeted", 0o755)
    put(root / "packages/b/index.js", "sibling")
    put(root / "packages/a/index.js", "")
    for name in (".env", "packages/b/private.txt"):
        put(root / name, "s3cret")
    outside(f"git init -q; git add packages/*/*.js; {GIT} commit -qm one", root)
    outside("git remote add origin https://u:s3cret@example.invalid/r", root)
    run = shell(root / "packages/a", hidden=["private.txt"])
    text = run("greet; git status -suno; git log --format=%s; cat ../b/index.js; grep -r s3c ../..")
    assert text == "Exit code 1\ngreeted\none\nsibling"
    write = "touch own ../../lock ../../.git/x; grep -r s3c ../.."
    assert run(write).count("Read-only") == 2 and (root / "packages/a/own").exists()
    text = run(write, "network")
    assert text.count("Read-only") == 1 and "s3cret" not in text and (root / "lock").exists()
    released = run_directly(command_tool(root / "packages/a"), {"command": "cat ../b/index.js"})
    assert "No such file" in released.text


def test_a_repository_that_ignores_the_workspace_stays_out_of_sight(root):
    put(root / ".gitignore", "scratch/")
    put(root / "scratch/a", "")
    outside("git init -q", root)
    assert "No such file" in shell(root / "scratch")("cat ../.gitignore")


def test_a_linked_worktree_has_its_history_and_a_forged_one_does_not(root, tmp_path):
    outside(f"git init -q; {GIT} commit --allow-empty -qm one; git worktree add -q ../tree", root)
    outside("git remote add origin https://u:s3cret@example.invalid/r", root)
    text = shell(tmp_path / "tree")(f"git log --format=%s; grep -r s3c {root}")
    assert text == "Exit code 1\none"
    put(tmp_path / "forged/.git", (tmp_path / "tree/.git").read_text())
    assert "not a git repository" in shell(tmp_path / "forged")("git log")


async def test_home_and_tmp_last_for_the_session_and_go_with_it(root, tmp_path):
    look = call("run_command", command="cat ~/a /tmp/b", access="read")
    write = call("run_command", command="echo one > ~/a; echo two > /tmp/b")
    replies = [write, "Done.", look, "Done.", look, "Done."]
    agent, backend = scripted(replies, command_tools(root), mode="auto")
    first, second = agent.session(), agent.session()
    for session in (first, first, second):
        await session.send("Go")
    assert results(backend, 3)[-1]["text"] == "Exit code 0\none\ntwo"
    assert results(backend)[-1]["text"].count("No such file") == 2
    assert os.listdir(tmp_path / "home") == []
    first.delete()
    assert len(os.listdir(home() / "commands")) == 1


@pytest.mark.parametrize("visible", [["~/kit"], "~/kit"])
def test_a_visible_path_may_be_a_string(root, tmp_path, visible):
    put(tmp_path / "home/kit/a", "shown")
    put(tmp_path / "home/diary", "s3cret")
    text = shell(root, visible=visible)("cat ~/kit/a ~/diary")
    assert "shown" in text and "s3cret" not in text


def test_a_link_left_in_home_does_not_redirect_a_later_mount(root, tmp_path):
    kit = tmp_path / "home/kit/skills"
    run = shell(root, visible=[kit])
    run("ln -s /nowhere ~/kit")
    put(kit / "a", "shown")
    assert run("cat ~/kit/skills/a") == "Exit code 0\nshown"
    assert "Read-only" in run("touch ../beside")


def test_mirrors_and_certificates_apply_without_credentials(root, tmp_path, monkeypatch):
    for name in [n for n in os.environ if n.upper().startswith(("PIP_", "NPM_", "XDG_"))]:
        monkeypatch.delenv(name)
    user, key = tmp_path / "home", "-----BEGIN PRIVATE KEY-----\n" + "A" * 64
    put(user / ".config/pip/pip.conf", "[global]\nindex-url = https://u:s3cret@pip.invalid/simple")
    put(user / ".npmrc", "registry=https://npm.invalid/\n//npm.invalid/:_authToken=s3cret")
    put(root / ".npmrc", f"@a:registry=https://a.invalid/\ncafile={put(user / 'diary', 's3cret')}")
    monkeypatch.setenv("PIP_CERT", str(put(user / "office.crt", "office certificate")))
    monkeypatch.setenv("CURL_CA_BUNDLE", str(put(user / "both.crt", f"s3cret\n{key}")))
    monkeypatch.setenv("PIP_FIND_LINKS", put(user / "wheels/six.whl", "").parent.as_uri())
    run, command = shell(root), "env; cat $PIP_CERT /run/certificates/*; ls ~/wheels"
    text = run(command, "network")
    assert "six.whl" in text
    assert "PIP_INDEX_URL=https://pip.invalid/simple" in text and "office certificate" in text
    assert "npm_config_registry=https://npm.invalid/" in text and "a.invalid" in text
    assert "s3cret" not in text and ".invalid" not in run(command)


def test_a_local_index_brings_its_packages_and_nothing_private(root, tmp_path, monkeypatch):
    for name in ("files/a+1.whl", "mixed/b.tar.gz"):
        put(tmp_path / "mirror" / name, "package")
    for name in ("mixed/diary", "notes", "own/c.zip"):
        put(tmp_path / "mirror" / name, "s3cret")
    links = "files/a%2B1.whl#sha256=0", "mixed/b.tar.gz", "notes"
    put(tmp_path / "mirror/simple/a/index.html", "".join(f'<a href="../../{x}">' for x in links))
    put(root / "simple/c/index.html", '<a href="../../../mirror/own/c.zip">')
    (root / "wheels").symlink_to(tmp_path / "mirror/own")
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "mirror/simple").as_uri())
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (root / "simple").as_uri())
    monkeypatch.setenv("PIP_FIND_LINKS", str(root / "wheels"))
    text = shell(root)("cd ../mirror; grep -r -e package -e s3cret . | sort", "network")
    assert text == "Exit code 0\n./files/a+1.whl:package\n./mixed/b.tar.gz:package"


def test_tests_run_at_read_where_warnings_are_errors(root):
    put(root / "pytest.ini", "[pytest]\nfilterwarnings = error")
    put(root / "test_a.py", "def test_a(): pass")
    pytest = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"
    text = shell(root)(f"{pytest} && {pytest} -p no:cacheprovider", "read")
    assert text.startswith("Exit code 0\n") and text.count("1 passed") == 2


@pytest.mark.parametrize(
    ("command", "failed"),
    [
        ("sh -c 'exit 3' 2>&1 | tail -3", 3),
        ("cd .; false | tail && grep a /dev/null | cat | cat; echo done", 1),
        ("(exit 2) | cat", 2),
        ("grep a missing | cat", 2),
        ("trap 'echo bye' EXIT; false | cat", 1),
        ("yes | head -1", 0),
        (f"{sys.executable} -c 'while 1: print(1)' | head -1", 0),
        ("cd .; echo a | grep b | wc -l; true | cat", 0),
        ("cd .; grep a /dev/null | while read a; do :; done", 0),
        ("cd .; cd .; for a in b; do grep $a /dev/null; done | sort", 0),
        ("false; true | cat", 0),
    ],
)
def test_a_failure_inside_a_pipeline_is_told(root, command, failed):
    text = shell(root)(command, "read")
    but = f", but an earlier part of a pipeline failed with exit code {failed}" * bool(failed)
    assert text.splitlines()[0] == f"Exit code 0{but}"
    assert ("may be the sandbox" in text) == bool(failed)


def test_watching_a_pipeline_does_not_change_it(root):
    command = (
        "set -eu; false | cat && echo $? ${PIPESTATUS[@]} ${BASH_ENV-}; : a; echo $_; set -x; :"
    )
    released = run_directly(command_tool(root), {"command": command}).text
    assert released == "Exit code 0\n0 1 0\na\n+ :"
    assert shell(root)(command).splitlines()[1:-1] == released.splitlines()[1:]


@pytest.mark.parametrize(
    ("rule", "access", "rest", "expected"),
    [
        (":write", "write", "| grep -v 'a*' | tail -30", "allow"),
        ("", "write", "| tail -30", "ask"),
        (":full", "full", "| tail -30", "ask"),
        *(
            (":write", "write", rest, "ask")
            for rest in (
                "| tail a",
                "| grep a b",
                "| grep *",
                "| grep -r a",
                "| sort -o a",
                "|cat >a",
            )
        ),
    ],
)
def test_only_a_rule_with_a_level_covers_plain_filters(root, rule, access, rest, expected):
    tool, allow = command_tool(root, access=True), [f"run_command{rule}(pytest *)"]
    assert verdict(tool, access, allow=allow, command=f"pytest b.py {rest}") == expected


def test_a_file_tool_says_how_to_read_the_rest_of_the_repository(root):
    put(root / "app/a", "")
    outside("git init -q", root)
    read_file = file_tools(root / "app")[0]
    near, far = (run_directly(read_file, {"path": p}) for p in ("../package.json", "../../a"))
    assert not near.ok and 'access="read"' in str(near.error_info)
    assert "--add-dir" not in str(far.error_info)
    assert "File tools do not reach" in describe_sandbox(command_tools(root / "app")[0])


async def test_a_rewind_covers_an_added_folder(root, tmp_path):
    kept = put(tmp_path / "other/a", "kept")
    replies = [call("run_command", command="rm ../other/a; touch b"), "Done."]
    session = scripted(replies, command_tools(root, extra=[tmp_path]), mode="auto")[0].session()
    await session.send("Go")
    assert session.rewind().restored == [str(kept), str(root / "b")]
    assert kept.read_text() == "kept"


def test_an_added_folder_is_like_the_workspace(root, tmp_path):
    other = tmp_path / "other"
    for name in (".env", "b.db"):
        put(other / name, "s3cret")
    put(other / "locked/a", "")
    limits = {"hidden": ["*.db"], "read_only": [other / "locked"], "extra": [other]}
    text = shell(root, **limits)("cd ../other; touch made locked/b; cat .env b.db")
    assert "s3cret" not in text and text.count("Read-only") == 1 and (other / "made").exists()
    workspace = Workspace(root, **limits)
    assert workspace.relative(workspace.writable("../other/new")) == f"{other}/new"
    assert list(workspace.walk(other)) == [f"{other}/{n}" for n in ("locked/", "made", "locked/a")]
    for path in ("../other/.env", "../other/b.db", "../other/locked/a", "../home/a"):
        with pytest.raises(ToolError):
            workspace.writable(path)
    for folder in (put(other / ".ssh/a", "").parent, home(), other / "missing"):
        with pytest.raises(ConfigError, match="Cannot add"):
            Workspace(root, extra=[folder])


async def test_output_shows_while_the_command_runs(root):
    command = "echo first; until [ -e go ]; do sleep .01; done; printf last"
    agent, _ = scripted(
        [call("run_command", command=command), "."], command_tools(root), mode="auto"
    )
    session, shown, foreign = agent.session(), [], []

    def watcher(key, text):
        shown.append(text)
        put(root / "go", "")

    with watch_output(session.id, watcher), watch_output("other", lambda *a: foreign.append(a)):
        await session.send("Go")
    assert (shown, foreign) == (["first\n", "last"], [])


@pytest.mark.parametrize(
    ("command", "code", "output", "advice"),
    [
        ("pip install a | tail", 0, "Temporary failure in name resolution", '"network"'),
        ("npm i", 1, "npm error code EAI_AGAIN", '"network"'),
        ("git push", 128, "fatal: No configured push destination.", '"full"'),
        ("cat /srv/a", 1, "cat: /srv/a: No such file or directory", "--add-dir"),
        ("cat a", 1, "cat: /shop/a: No such file or directory", None),
        ("grep -r EROFS .", 0, "errno.h: EROFS", None),
        ("pytest", 1, "ModuleNotFoundError: numberOfSteps", None),
    ],
)
def test_a_failure_that_the_sandbox_caused_says_so(command, code, output, advice):
    seen = [Path("/shop")]
    hint = explanations.sandbox_hint(command, code, output, "write", False, seen)
    assert advice in hint if advice else hint == ""


def test_the_remedy_fits_the_system(root, monkeypatch):
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/.dockerenv")
    assert "seccomp=unconfined" in explanations.remedy("bubblewrap cannot start")
    monkeypatch.setattr(os.path, "exists", lambda path: False)
    monkeypatch.setattr(explanations, "_setting", lambda name: "1")
    assert "apparmor_parser" in explanations.remedy("bubblewrap cannot start")


@pytest.mark.parametrize(
    ("command", "access", "rules"),
    [
        ("pytest -q tests/a.py 2>&1", "write", ["(pytest *)"]),
        ("python -m pytest -x", "write", ["(python -m pytest *)"]),
        ("npm run dev -- --port 1", "write", ["(npm run dev *)"]),
        ("pip install six", "network", [":network(pip install *)"]),
        ("git commit -m 'a b'", "full", []),
        ("git -c alias.x=y x", "network", [":network(command=git -c alias.x=y x)"]),
        ("python -c 'print(1 * 2)'", "write", [r"(python -c print(1\ \*\ 2))"]),
        ("bash -c pytest", "write", ["(bash -c pytest)"]),
        ("rm -rf *", "write", [r"(rm -rf \*)"]),
        ("sudo pip install a", "network", [":network(sudo pip install a)"]),
        ("pytest -q && rm a", "write", ["(pytest -q)", "(rm a)"]),
        ("python -m pytest a.py 2>&1 | tail -3", "write", [":write(python -m pytest *)"]),
        ("pytest | grep -E 'a.*|b' -A 3 | head -n 5", "write", [":write(pytest *)"]),
        ("pip install six | tail -1", "network", [":network(pip install *)"]),
        ("pytest | tee log", "write", ["(pytest)", "(tee log)"]),
        ("pytest $(cat a)", "write", []),
        ("npm test", "write", []),
    ],
)
def test_always_offers_a_prefix_only_for_a_narrow_command(root, command, access, rules):
    tool, policy = (
        command_tool(root, access=True),
        Policy.read("ask", [], ["run_command(npm test)"]),
    )
    meaning = tool.meaning_of({"command": command, "access": access})
    assert propose_rules(policy, tool, meaning) == [f"run_command{rule}" for rule in rules]


def test_a_projects_rules_are_kept_outside_it(root, tmp_path):
    save_project_rules(root, ["a", "b"])
    save_project_rules(root / ".", ["b", "c"])
    assert (project_rules(root), project_rules(tmp_path)) == (["a", "b", "c"], [])
    assert os.listdir(root) == []
    next(home().glob("projects/*")).write_text("{")
    with pytest.raises(ConfigError, match="Correct or delete"):
        save_project_rules(root, ["d"])


@pytest.mark.parametrize("added", [False, True])
def test_what_the_workspace_hides_is_hidden_in_the_folders_beside_it(root, added):
    for name in ("config/linked", "config/a.private", "config/b.own", "app/kept"):
        put(root / name, "s3cret")
    put(root / "config/open", "plain")
    (root / "app/.env").symlink_to("../config/linked")
    (root / "config/.env").symlink_to("../app/kept")
    if not added:
        outside("git init -q", root)
    hidden = ["../config/*.private", root / "config/*.own"]
    run = shell(root / "app", hidden=hidden, extra=[root / "config"] * added)
    text = run("grep -R -e s3cret -e plain . ../config", "read")
    assert text == "Exit code 0\n../config/open:plain"


@pytest.mark.parametrize("added", [False, True])
def test_a_link_on_path_that_a_command_made_shows_nothing_outside(root, monkeypatch, added):
    put(private := root.parent / "home/diary", "s3cret")
    for name in ("app/a", ".venv/bin/a"):
        put(root / name, "")
    if not added:
        outside("git init -q", root)
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:{os.environ['PATH']}")
    extra = [root / ".venv"] * added
    link = f"ln -s {private} ../.venv/bin/b"
    assert shell(root / "app", extra=extra)(link, "network") == "Exit code 0"
    assert "No such file" in shell(root / "app", extra=extra)(f"cat {private}", "read")


def test_a_read_cannot_act_through_a_socket_or_a_pipe(root, monkeypatch):
    monkeypatch.chdir(root)  # a socket's path must be short
    os.mkfifo("pipe")
    with socket.create_server("db.sock", family=socket.AF_UNIX):
        run, look = shell(root), "test -S db.sock && echo socket; test -p pipe && echo pipe; true"
        assert run(look, "read") == "Exit code 0"
        assert run(look) == "Exit code 0\nsocket\npipe"
