"""The commands that answer a question log who answered, and `show` prints it."""

import pytest

from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call

TOOL = """
from minimal_agents import tool

@tool(confirm=True)
def pay() -> str:
    raise ConnectionResetError

TOOLS = [pay]
"""


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        (["deny", "s", "--reason", "too much"], "denied by owner: too much"),
        (["resolve", "s", "Paid."], "resolved by owner: Paid."),
    ],
)
def test_show_says_who_answered(tmp_path, monkeypatch, answer, shown):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/pay.py").write_text(TOOL)
    (tmp_path / "config.yaml").write_text("strategy: minimal")
    monkeypatch.chdir(tmp_path)
    with ModelServer([call("pay"), call("pay"), "Done."]) as server:
        in_process("run", "pay", "--session", "s", "--agent", tmp_path, *served_by(server))
        assert in_process("approve", "s", "--by", "manager").returncode == 3
        assert in_process(*answer, "--by", "owner").stdout == "Done.\n"
    log = in_process("show", "s").stdout
    assert "approved by manager\n" in log and f"{shown}\n" in log
