"""The `schedule` command, with `serve` in real processes."""

import contextlib
import json
import os
import shlex
import signal
import subprocess

import pytest

from minimal_agents.cli import main
from minimal_agents.cli.arguments import parser
from minimal_agents.cli.settings import settings_for
from minimal_agents.runtime.schedules import list_schedules, worker_kind
from minimal_agents.stores.opening import open_store
from tests.support.clock import COMMAND
from tests.support.command import served_by
from tests.support.model_server import ModelServer
from tests.support.obedient import Obedient
from tests.support.services import until

HOURLY = "add", "job", "0 * * * *", "write oak", "--tz", "Europe/Berlin"


@pytest.fixture
def schedule(capsys, clock, tmp_path, monkeypatch):
    """Run `schedule` in this process, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        assert main(["schedule", *map(str, words)]) == code
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def serve(schedule):
    with contextlib.ExitStack() as stack, ModelServer(Obedient()) as model:

        def start(*flags, die_after=""):
            line = [*COMMAND, "serve", "--port", "0", *served_by(model), *map(str, flags)]
            env = os.environ | {"DIE_AFTER": die_after}
            process = stack.enter_context(subprocess.Popen(line, env=env))
            stack.callback(process.kill)
            return process

        start.model = model
        yield start


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_slot_runs_once_although_its_workers_are_killed(
    kind, schedule, serve, clock, tmp_path, request
):
    url = request.getfixturevalue("postgres").new_database() if kind == "postgres" else "../s.db"
    (tmp_path / "work").mkdir()
    os.chdir("work")
    flags, store = ("--store", url, "--mode", "auto"), open_store(url)
    assert "Nothing runs it" in schedule(*HOURLY, *flags)
    clock.set("09:00")
    # The run has started, and the schedule's timer has not moved.
    assert serve(*flags, die_after="append 1").wait(60) == -signal.SIGKILL
    assert [info.status for info in store.sessions()] == ["interrupted"]
    assert "Nothing runs it" in schedule("list", "--store", url)

    serve(*flags)
    until(lambda: (last := list_schedules(store)[0].last) and last.status == "done")
    assert [info.id for info in store.sessions()] == ["job-20300107T0900Z"]
    assert (len(serve.model.requests), (tmp_path / "work/out.txt").read_text()) == (2, "oak")
    listed = schedule("list", "--store", url)
    assert "Next: 2030-01-07 11:00 CET" in listed and "Run by: minimal-agents serve" in listed
    assert "Last: 2030-01-07 10:00 CET, done, session job-20300107T0900Z" in listed
    assert "hunter2" not in listed


def test_a_server_with_other_gates_neither_starts_a_slot_nor_goes_on_with_one(
    schedule, serve, clock, tmp_path
):
    store = open_store(f"{os.environ['MINIMAL_AGENTS_HOME']}/sessions.db")
    schedule(*HOURLY)
    clock.set("09:00")
    assert serve(die_after="append 1").wait(60) == -signal.SIGKILL
    (tmp_path / "other").mkdir()
    schedule("add", "elsewhere", *HOURLY[2:], "--mode", "auto", "--workspace", "other")
    schedule("add", "its-own", "0 * * * *", "say hello", "--tz", "UTC", "--mode", "auto")
    serve("--mode", "auto")
    for done, moment in enumerate(("10:00", "11:00"), 1):
        clock.set(moment)
        until(lambda n=done: len(store.sessions(None, "done")) == n)
    others = {info.id: info.status for info in store.sessions() if "own" not in info.id}
    assert (others, len(serve.model.requests)) == ({"job-20300107T0900Z": "interrupted"}, 2)
    listed = json.loads(schedule("list", "--json"))
    assert [info["has_worker"] for info in listed] == [False, True, False]
    assert "Missed since 2030-01-07 11:00 CET" in schedule("list")


def test_the_command_that_list_names_would_run_the_schedule_with_any_model(schedule, tmp_path):
    (tmp_path / "my agent").mkdir()
    (tmp_path / "my agent/config.yaml").write_text("name: shop")
    flags = "--agent 'my agent' --db a.db --mode auto --allow 'run_command(ls *)' --ask a --deny b"
    flags += " --deny a --hide '*.key' --domain example.com --network --no-sandbox --store s.db"
    hint = schedule(*HOURLY, *shlex.split(flags)).partition("Start: minimal-agents ")[2]
    own = "--model m --base-url http://m --max-turns 3 --context-window 9000 --calling text"
    own += " --menu short --no-memory --strategy plan"
    served = parser().parse_args(shlex.split(f"{hint} {own}"))
    (info,) = list_schedules(open_store(served.store))
    assert worker_kind("shop", settings_for(served)[1]) == worker_kind("", info.schedule.settings)


def test_adding_for_a_program_listing_and_removing(schedule):
    assert "no schedules yet" in schedule("list")
    assert "leave out" in schedule(*HOURLY, "--program", "shop", "--mode", "auto", code=2)
    assert "not a folder" in schedule(*HOURLY, "--workspace", "missing", code=2)
    assert "work() of the agent 'shop'" in schedule(*HOURLY, "--program", "shop")
    assert "no schedule 'other'" in schedule("remove", "other", code=2)
    schedule("remove", "job")
    assert schedule("list", "--json") == "[]\n"
