"""The command and the chat attend to calls that run in sessions of their own."""

import json

import pytest

from minimal_agents.cli.commands import run
from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call
from tests.support.terminal import Terminal

TOOL = '''
import pathlib, time
from minimal_agents import tool

@tool(background=True, risk="write")
def refund(order: int) -> str:
    """Refund an order."""
    while not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.01)
    return "paid back"

TOOLS = [refund]
'''
SCRIPT = [call("refund", order=17), "It is under way.", "It is refunded."]


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop/tools").mkdir(parents=True)
    (tmp_path / "shop/config.yaml").touch()
    (tmp_path / "shop/tools/refund.py").write_text(TOOL)
    return tmp_path / "shop"


def test_run_names_a_calls_question_and_approve_gives_the_reply(shop):
    (shop / "tools/go").touch()
    with ModelServer(SCRIPT) as server:
        asked = in_process("run", "go", "--json", "--agent", shop, *served_by(server))
        session = json.loads(asked.stdout)["session"]
        assert asked.returncode == 3 and "~" in session and session in asked.stderr
        assert in_process("approve", session).stdout == "It is refunded.\n"


def test_run_waits_for_a_call_that_is_running(shop, monkeypatch):
    def finish_calls(*given, finish=run.finish_calls):  # the call ends only after the first answer
        (shop / "tools/go").touch()
        return finish(*given)

    monkeypatch.setattr(run, "finish_calls", finish_calls)
    with ModelServer(SCRIPT) as server:
        done = in_process("run", "go", "--mode=auto", "--agent", shop, *served_by(server))
    assert (done.returncode, done.stdout) == (0, "It is under way.\nIt is refunded.\n")


def test_chat_asks_a_calls_question_and_goes_on_while_it_runs(shop):
    with (
        ModelServer([*SCRIPT[:2], "We open at 9.", SCRIPT[2]]) as server,
        Terminal("chat", "--agent", shop, *served_by(server), cwd=shop.parent) as terminal,
    ):
        terminal.type("go\r")
        terminal.answer("y")
        terminal.type("When do you open?\r")
        terminal.shows("We open at 9.")
        (shop / "tools/go").touch()
        terminal.shows("It is refunded.")
