"""A run that waits for a signal or a time says which command makes it go on."""

import shlex
import time

import pytest

from minimal_agents.cli import folder_main
from minimal_agents.cli.arguments import parser
from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call

TOOL = """
from minimal_agents import tool
from minimal_agents.tools import Deferred

@tool(risk="read")
def order() -> Deferred:
    return Deferred("it came", timeout=3600)

TOOLS = [order]
"""


@pytest.mark.parametrize(("lead", "later"), [("Send it with", 0), ("After that time", 3601)])
def test_the_printed_command_ends_the_wait(tmp_path, monkeypatch, lead, later):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/order.py").write_text(TOOL)
    (tmp_path / "config.yaml").write_text("strategy: minimal")
    monkeypatch.chdir(tmp_path)
    with ModelServer([call("order"), "Done."]) as server:
        waiting = in_process("run", "go", "--agent", tmp_path, *served_by(server))
        assert waiting.returncode == 3 and "serve" not in waiting.stderr
        (line,) = (line for line in waiting.stderr.splitlines() if line.startswith(lead))
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + later)
        words = shlex.split(line.partition("minimal-agents")[2].replace("[VALUE]", "17"))
        assert in_process(*words).stdout == "Done.\n"


def test_the_help_names_each_kind_of_wait():
    assert "3 waiting for a person, a signal or a timer" in " ".join(parser().format_help().split())


def test_folder_main_takes_a_string(tmp_path, capsys):
    assert folder_main(str(tmp_path), ["--test", "--model", "openai:m"]) == 2
    assert "cases.yaml" in capsys.readouterr().err
