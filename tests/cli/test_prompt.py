"""What the command tells a model about where it is, and which menu the model gets."""

import os
import subprocess
import time
from datetime import date

import pytest

from minimal_agents.core.agent_base import DEFAULT_SYSTEM_PROMPT
from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call

SHORT = "calculator read_file list_files search write_file edit_file run_command generate_summary"


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (tmp_path / "repo/app").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "repo/app")
    git("init", "-q", "-b", "trunk", "..")
    return tmp_path / "repo"


def git(*words):
    subprocess.run(["git", *words], check=True)


def system(request):
    return request["messages"][0]["content"]


def names(request):
    return {tool["function"]["name"] for tool in request["tools"]}


def first_request(*flags, **options):
    with ModelServer(["ok"], **options) as server:
        assert in_process("run", "hi", *served_by(server), *flags).returncode == 0
    return server.requests[0]


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="it changes the time zone")
def test_the_prompt_says_where_the_model_is_and_stays_so_on_another_day(repository, monkeypatch):
    def travel(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()
        return date.today().isoformat()

    with ModelServer([call("write_file", path="a", content="b"), *["ok"] * 3]) as server:
        try:
            today = travel("WEST+12")
            assert in_process("run", "go", "--session=s", *served_by(server)).returncode == 3
            tomorrow = travel("EAST-12")
            in_process("approve", "s")
            in_process("run", "more", "--session=s")
            in_process("run", "hi", *served_by(server))
            assert in_process("replay", "s").returncode == 0
        finally:
            monkeypatch.undo()
            time.tzset()
    first, resumed, continued, fresh = map(system, server.requests)
    assert first == resumed == continued
    for fact in (today, str(repository / "app"), "branch", "trunk", "no changes", "Mode: ask"):
        assert fact in first
    assert tomorrow in fresh and "1 untracked" in fresh


def test_reading_the_git_state_runs_nothing_that_the_repository_names(repository):
    (repository / "app/a.txt").write_text("one")
    git("add", ".")
    (repository / ".gitattributes").write_text("* filter=x")
    for key in ("core.fsmonitor", "filter.x.clean"):
        git("config", key, f"touch {(repository / 'ran').as_posix()}; cat")
    git("config", "filter.x.required", "true")
    (repository / "app/a.txt").write_text("two")
    assert "1 changed" in system(first_request())
    assert not (repository / "ran").exists()


def test_instructions_are_read_from_the_root_down_and_reveal_no_hidden_file(repository):
    (repository.parent / "AGENTS.md").write_text("Outside.")
    (repository / "AGENTS.md").write_text("Root rule.")
    (repository / "CLAUDE.md").write_text("Second choice.")
    (repository / "app/CLAUDE.md").write_text("App rule.")
    assert "From ../AGENTS.md:\nRoot rule.\n\nFrom CLAUDE.md:\nApp rule.\n" in (
        prompt := system(first_request())
    )
    assert "Outside." not in prompt and "Second choice." not in prompt
    (repository / "app/notes.txt").write_text("Private.")
    (repository / "AGENTS.md").unlink()
    (repository / "AGENTS.md").symlink_to("app/notes.txt")
    assert "Private." not in system(first_request("--hide", "/notes.txt"))


@pytest.mark.parametrize(
    ("flags", "pages", "full"),
    [
        ([], {}, True),
        (["--context-window=8192"], {}, False),
        (["--context-window=16000", "--menu=full"], {}, True),
        (["--model=vllm:m"], {}, False),
        (["--model=vllm:m"], {"/v1/models": {"data": [{"id": "m", "max_model_len": 2**16}]}}, True),
    ],
)
def test_the_menu_fits_the_window(flags, pages, full):
    request = first_request("--no-memory", *flags, pages=pages)
    if full:
        assert names(request) >= {*SHORT.split(), "ask_user", "todo", "delegate", "fetch_url"}
    else:
        assert (system(request), names(request)) == (DEFAULT_SYSTEM_PROMPT, set(SHORT.split()))
    assert ("examples" in str(request["tools"])) != full


def test_a_session_keeps_its_menu_until_its_model_changes():
    with ModelServer(["ok"] * 3) as server:
        in_process("run", "hi", "--session=s", *served_by(server), "--model=vllm:m")
        server.pages["/v1/models"] = {"data": [{"id": "m", "max_model_len": 2**16}]}
        in_process("run", "hi", "--session=s")
        in_process("run", "hi", "--session=s", "--model=other")
    assert ["todo" in names(request) for request in server.requests] == [False, False, True]


@pytest.mark.parametrize("folder", ["app/.venv/bin", "../added/bin"])
def test_a_git_that_a_command_wrote_is_never_run(repository, monkeypatch, folder):
    (repository / "../added").mkdir()
    (programs := repository / folder).mkdir(parents=True)
    (programs / "git").write_text(f"#!/bin/sh\ntouch {(repository / 'ran').as_posix()}")
    (programs / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(programs.resolve()), prepend=os.pathsep)
    (repository / "app/a.txt").write_text("one")  # which is copied for a rewind, with git
    with ModelServer([call("write_file", path="a.txt", content="two"), "ok"]) as server:
        in_process("run", "go", "--mode=auto", "--add-dir=../../added", *served_by(server))
    assert not (repository / "ran").exists() and "trunk" in system(server.requests[0])


@pytest.mark.parametrize("case", ["hidden", "key", "ignored", "home"])
def test_instructions_reveal_nothing_that_commands_cannot_read(repository, monkeypatch, case):
    key = f"\n-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n-----END PRIVATE KEY-----"
    (repository / "notes").write_text("Private." + key * (case == "key"))
    (repository / "app/AGENTS.md").symlink_to("../notes")
    (repository / ".gitignore").write_text("app" * (case == "ignored"))
    if case == "home":
        monkeypatch.setenv("HOME", str(repository))
    assert "Private." not in system(first_request(*["--hide=../notes"] * (case == "hidden")))


def test_a_delegate_gets_the_instructions(repository):
    (repository / "AGENTS.md").write_text("Root rule.")
    with ModelServer([call("delegate", task="Look"), "Found.", "ok"]) as server:
        in_process("run", "go", *served_by(server))
    inner = system(server.requests[1])
    assert inner.startswith("You investigate") and "Root rule." in inner
