"""The `schedule` command, with `serve` in real processes."""

import contextlib
import json
import os
import shlex
import signal
import subprocess

import pytest
from msgspec.structs import replace

from minimal_agents.cli import main
from minimal_agents.cli.arguments import parser
from minimal_agents.cli.settings import settings_for
from minimal_agents.runtime.schedules import list_schedules, may_advance, worker_kind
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


def test_a_slot_runs_once_after_a_kill_and_only_with_its_own_gates(
    schedule, serve, clock, tmp_path, postgres
):
    store = open_store(url := postgres.new_database())
    asking, auto = ("--store", url), ("--store", url, "--mode", "auto")
    assert "Nothing runs it" in schedule(*HOURLY, *asking)
    clock.set("09:00")
    # The run has started, and the schedule's timer has not moved.
    assert serve(*asking, die_after="append 1").wait(60) == -signal.SIGKILL
    assert "Nothing runs it" in schedule("list", *asking)

    (tmp_path / "other").mkdir()
    schedule("add", "elsewhere", *HOURLY[2:], *auto, "--workspace", "other")
    schedule("add", "loose", "* * * * *", "say hello", "--tz", "UTC", *auto)
    serve(*auto)
    for done, moment in enumerate(("09:01", "09:02"), 1):
        clock.set(moment)
        until(lambda n=done: len(store.sessions(None, "done")) == n)
    listed = json.loads(schedule("list", "--json", *asking))
    assert [info["has_worker"] for info in listed] == [False, False, True]
    (started,) = store.read("job-20300107T0900Z")
    in_background = replace(started, key="call")  # such a call has its run's settings
    assert not may_advance(in_background, started.agent, started.settings | {"mode": "auto"})

    serve(*asking)
    until(lambda: (last := list_schedules(store)[1].last) and last.status == "waiting")
    assert (len(store.sessions()), len(serve.model.requests)) == (3, 3)
    listed = schedule("list", *asking)
    assert "Next: 2030-01-07 11:00 CET" in listed and "hunter2" not in listed
    assert "Last: 2030-01-07 10:00 CET, waiting, session job-20300107T0900Z" in listed
    clock.set("10:15")
    assert "Missed since 2030-01-07 11:00 CET" in schedule("list", *asking).split("\n\n")[0]


def test_a_scheduled_script_is_kept_as_it_was_and_runs_with_no_model(
    schedule, serve, clock, tmp_path
):
    (tmp_path / "job.py").write_text("write_file('out.txt', 'hello')")
    flags = "--store", "s.db", "--mode", "auto"
    schedule("add", "job", "0 * * * *", "--tz", "UTC", "--script", "job.py", *flags)
    (tmp_path / "job.py").unlink()
    clock.set("09:00")
    serve(*flags)
    store = open_store(tmp_path / "s.db")
    until(lambda: store.sessions(None, "done"))
    assert ((tmp_path / "out.txt").read_text(), serve.model.requests) == ("hello", [])


def test_the_command_that_list_names_would_run_the_schedule_with_any_model(schedule, tmp_path):
    (tmp_path / "my agent").mkdir()
    (tmp_path / "my agent/config.yaml").write_text("name: shop")
    flags = "--agent 'my agent' --db a.db --mode auto --allow 'run_command(ls *)' --ask a --deny b"
    flags += " --deny a --hide '*.key' --domain example.com --network --no-sandbox --store s.db"
    flags += " --add-dir 'my agent'"
    hint = schedule(*HOURLY, *shlex.split(flags)).partition("Start: minimal-agents ")[2]
    own = "--model m --base-url http://m --max-turns 3 --context-window 9000 --calling text"
    own += " --menu short --no-memory --strategy plan"
    served = parser().parse_args(shlex.split(f"{hint} {own}"))
    (info,) = list_schedules(open_store(served.store))
    assert worker_kind("shop", settings_for(served)[1]) == worker_kind("", info.schedule.settings)


def test_adding_for_a_program_listing_and_removing(schedule):
    assert "no schedules yet" in schedule("list")
    assert "leave out" in schedule(*HOURLY, "--agent-name", "shop", "--mode", "auto", code=2)
    assert "not a folder" in schedule(*HOURLY, "--workspace", "missing", code=2)
    assert "work() of the agent 'shop'" in schedule(*HOURLY, "--agent-name", "shop")
    assert "no schedule 'other'" in schedule("remove", "other", code=2)
    schedule("remove", "job")
    assert schedule("list", "--json") == "[]\n"
