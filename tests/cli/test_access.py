"""The command's defaults for commands, added folders and a project's saved rules."""

import json
import shutil

import pytest
from openpyxl import Workbook

from minimal_agents.permission.always import save_project_rules
from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer, error
from tests.support.programs import require
from tests.support.scripts import call


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    for name in ("work", "other"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def run(script, *flags):
    with ModelServer([*script, "ok"]) as server:
        done = in_process("run", "go", "--json", *served_by(server), *flags)
    assert "Warning" not in done.stderr
    return json.loads(done.stdout), server.requests


def test_a_read_runs_unasked_and_a_released_allow_rule_does_not_leave_the_sandbox():
    require(shutil.which("bwrap"), "bubblewrap is not installed")
    script = [call("run_command", command="echo $((6*7))", access=a) for a in ("read", "full")]
    result, requests = run(script, "--mode=auto", "--allow=run_command")
    assert "in a sandbox with no network" in requests[0]["messages"][0]["content"]
    assert "42" in requests[1]["messages"][-1]["content"]
    assert result["pending"][0]["arguments"]["access"] == "full"


def test_an_agent_folder_keeps_its_one_level_of_access(work):
    (work.parent / "other/config.yaml").write_text("builtin_tools: [run_command]")
    save_project_rules(work, ["run_command:network(pip install *)", "write_file"])
    (tool,) = run([], "--agent=../other")[1][0]["tools"]
    assert tool["function"]["parameters"]["properties"].keys() == {"command", "timeout"}


def test_saved_rules_apply_to_their_own_project_alone(work):
    save_project_rules(work, ["write_file(path=a)"])
    script = [call("write_file", path="a", content="b")]
    assert run(script)[0]["status"] == "done"
    assert run(script, "--workspace=../other")[0]["status"] == "waiting"
    assert "projects" in in_process("config").stdout.partition("write_file(path=a)")[2]


def test_doctor_gives_the_remedy_for_a_missing_sandbox(work, monkeypatch):
    monkeypatch.setenv("PATH", str(work))
    with ModelServer([error(401, "Bad key")]) as server:
        found = json.loads(in_process("doctor", "--json", *served_by(server)).stdout)
    assert "apt install bubblewrap" in next(f["detail"] for f in found if f["name"] == "sandbox")


def test_a_case_that_approves_everything_stays_in_the_sandbox(work):
    require(shutil.which("bwrap"), "bubblewrap is not installed")
    (work / "cases.yaml").write_text("- {input: go, approve: ['*']}")
    script = [call("run_command", command="true", access=level) for level in ("network", "full")]
    with ModelServer([*script, "ok"]) as server:
        done = in_process("eval", "cases.yaml", "--no-examples", *served_by(server))
    assert "Warning" not in done.stderr and "fetch_url" not in str(server.requests[0]["tools"])
    assert str(server.requests[-1]["messages"]).count("may not run") == 2


@pytest.mark.parametrize("menu", ["short", "full"])
def test_an_added_folder_is_open_to_the_tools_after_an_approval_too(work, menu):
    (other := work.parent / "other").joinpath("a.txt").write_text("seven")
    script = [call("read_file", path="../other/a.txt")]
    script += [call("write_file", path=str(other / "b.txt"), content="eight"), "ok"]
    with ModelServer(script) as server:
        flags = "--session=s", "--add-dir=../other", "--menu", menu, *served_by(server)
        assert in_process("run", "go", *flags).returncode == 3
        assert in_process("approve", "s").stdout == "ok\n"
    assert "seven" in server.requests[1]["messages"][-1]["content"]
    assert (other / "b.txt").read_text() == "eight"


def test_a_workbook_and_a_gbk_file_are_joined_and_saved_with_one_question(work):
    book = Workbook()
    for row in (["region", "n"], ["华东", 2], ["华东", 3]):
        book.active.append(row)
    book.save(work / "orders.xlsx")
    (work / "heads.csv").write_text("region,head\n华东,张伟明\n华北,李晓华\n", "gbk")
    sql = "SELECT head, sum(n) AS n FROM orders JOIN heads USING (region) GROUP BY 1"
    script = [call("read_file", path="heads.csv"), call("save_query", path="out.csv", sql=sql)]
    with ModelServer([*script, "ok"]) as server:
        in_process("run", "go", "--session=s", "--db=orders.xlsx", *served_by(server))
        assert in_process("approve", "s").stdout == "ok\n"
    assert (work / "out.csv").read_text("utf-8-sig").split() == ["head,n", "张伟明,5"]
    assert "examples" not in str([request["tools"] for request in server.requests])
    assert in_process("replay", "s").returncode == 0


@pytest.mark.parametrize(
    ("mode", "rule"),
    [
        ("ask", "--deny=read_file(x)"),
        ("read-only", "--ask=read_*(x)"),
        ("ask", "--ask=zone:data"),
    ],
)
def test_a_command_does_not_get_round_a_rule_that_guards_reading(work, mode, rule):
    (work / "x").write_text("s3cret")
    result, requests = run(
        [call("run_command", command="cat x", access="read")], rule, "--mode", mode
    )
    assert "s3cret" not in str(requests)
    assert result["status"] == ("waiting" if mode == "ask" else "done")
