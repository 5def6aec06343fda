import json
import re
import signal
import socket
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.command import COMMAND, as_json, command, served_by
from tests.support.model_server import ModelServer, Raw, error
from tests.support.scripts import call


def test_run_answers_on_stdout_and_show_has_the_exact_request(tmp_path):
    (tmp_path / "笔记.txt").write_text("门牌是 42", encoding="utf-8")
    with ModelServer([call("read_file", path="笔记.txt"), "42"]) as server:
        done = command("run", "门牌?", "--session", "s", *served_by(server), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "42\n")
    assert "read_file" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["笔记.txt"]
    assert [(s["id"], s["status"]) for s in as_json("sessions")] == [("s", "done")]
    assert "门牌是 42" in command("show", "s").stdout
    lines = command("show", "s", "--json").stdout.splitlines()
    assert [json.loads(line)["seq"] for line in lines] == list(range(1, len(lines) + 1))
    shown, sent = as_json("show", "s", "--request", 2), server.requests[1]
    assert [m["content"] for m in shown["messages"]] == [m["content"] for m in sent["messages"]]


def test_a_session_remembers_its_settings(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.executescript("CREATE TABLE orders (region); INSERT INTO orders VALUES ('north')")
    with ModelServer(["hi", call("query_database", sql="SELECT * FROM orders"), "north"]) as server:
        first = as_json("run", "hi", "--db", "shop.db", *served_by(server), cwd=tmp_path)
        second = as_json("run", "regions?", "--session", first["session"])
    assert first.keys() == {"status", "text", "session", "usage", "pending", "thinking", "skill"}
    assert (second["text"], second["usage"]["input_tokens"]) == ("north", 20)
    assert "orders(region" in str(server.requests[0]["tools"])
    assert "north" in server.requests[2]["messages"][-1]["content"]


def test_a_limit_exits_4_with_the_partial_answer(tmp_path):
    with ModelServer([call("calculator", expression="1"), "So far, 1."]) as server:
        done = command("run", "go", "--max-turns", 1, *served_by(server), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (4, "So far, 1.\n")


@pytest.mark.parametrize(
    ("reply", "remedy"),
    [
        (error(401, "Incorrect API key"), "LLM_API_KEY"),
        (error(404, "The model `scripted` does not exist", code="model_not_found"), "scripted"),
    ],
    ids=["wrong key", "unknown model"],
)
def test_a_refusal_is_one_sentence_and_the_run_resumes(tmp_path, reply, remedy):
    with ModelServer([reply, "Hello."]) as server:
        done = command("run", "hi", "--session", "s", *served_by(server), cwd=tmp_path)
        assert (done.returncode, done.stdout) == (1, "")
        assert remedy in done.stderr.splitlines()[0]
        assert command("resume", "s").stdout == "Hello.\n"


def test_an_unreachable_url_is_named_and_can_be_corrected(tmp_path):
    with socket.socket() as silent, ModelServer(["Hello."]) as server:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        failed = as_json("run", "hi", "--model", "m", "--base-url", url, cwd=tmp_path)
        assert (failed["status"], url[7:-3] in failed["text"]) == ("failed", True)
        assert command("resume", failed["session"], "--base-url", server.url).stdout == "Hello.\n"


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["run", "hi", "--model", "m", "--store", "file/s.db"], 1, "folder that you can write to"),
        (["run", "hi", "--model", "m", "--workspace", "nowhere"], 2, "not a folder"),
        (["run", "hi", "--model", "m", "--db", "nothing.db"], 2, "nothing.db"),
        (["run", "hi", "--base-url", "http://127.0.0.1:1"], 2, "--model"),
        (["run", " "], 2, "empty"),
        (["run", "hi", "--model", "m", "--workspace", "~nobody9/x"], 2, "~nobody9"),
        (["sessions", "--store", "typo.db"], 2, "no store"),
        (["show", "a\nb"], 2, "printable"),
        (["show", "nobody"], 2, "no session"),
    ],
)
def test_bad_usage_is_one_sentence(tmp_path, arguments, code, cause):
    (tmp_path / "file").touch()
    done = command(*arguments, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1)
    assert cause in done.stderr


def test_ctrl_c_exits_130_and_the_session_continues(tmp_path):
    def interrupt(request):
        process.send_signal(signal.SIGINT)
        return Raw(then="hang")

    with ModelServer([interrupt, "Hello."]) as server:
        arguments = [*COMMAND, "run", "hi", "--json", *served_by(server)]
        process = subprocess.Popen(arguments, cwd=tmp_path, stdout=-1, stdin=subprocess.DEVNULL)
        result = json.loads(process.communicate()[0])
        assert (process.returncode, result["status"]) == (130, "cancelled")
        assert command("resume", result["session"]).stdout == "Hello.\n"


def test_control_sequences_are_shown_and_not_obeyed(tmp_path):
    with ModelServer(["\x1b[2Jgone"]) as server:
        assert command("run", "hi", *served_by(server), cwd=tmp_path).stdout == "\\x1b[2Jgone\n"


def test_the_store_is_hidden_from_tools_inside_the_workspace(tmp_path):
    with ModelServer([call("list_files"), "ok"]) as server:
        command("run", "hi", "--store", "log.db", *served_by(server), cwd=tmp_path)
    assert "log.db" not in server.requests[1]["messages"][-1]["content"]


def test_a_strategy_replays_and_forks_from_the_command(tmp_path):
    with ModelServer(["1. a", "A", "Summary.", "Another."]) as server:
        command(
            "run", "T", "--session", "s", "--strategy", "plan", *served_by(server), cwd=tmp_path
        )
        assert command("replay", "s").returncode == 0
        events = [json.loads(line) for line in command("show", "s", "--json").stdout.splitlines()]
        last_ask = [event["seq"] for event in events if event["type"] == "model_asked"][-1]
        branch = command("fork", "s", "--at", last_ask).stdout.strip()
        assert command("resume", branch).stdout == "Another.\n"
    assert command("delete", branch).returncode == 0
    assert [session["id"] for session in as_json("sessions")] == ["s"]


def test_replay_names_the_waiting_runs_that_todays_agent_would_strand(tmp_path):
    config = "name: a\nsub_agents:\n  - {name: helper, strategy: minimal}\n"
    for name in ("kept", "changed"):
        (folder := tmp_path / name).mkdir()
        (folder / "config.yaml").write_text(config + "builtin_tools: [write_file]\n")
        script = [call("helper", task="Write"), call("write_file", path="a", content="b")]
        with ModelServer(script) as server:
            flags = "--agent", folder, "--session", name, *served_by(server)
            assert command("run", "Go", *flags, cwd=tmp_path).returncode == 3
    assert command("replay", "--waiting").returncode == 0
    path = folder / "config.yaml"
    path.write_text(path.read_text().replace("minimal", "plan"))
    found = command("replay", "--waiting", "--json")
    assert (found.returncode, list(json.loads(found.stdout))) == (1, ["changed"])
    assert "1 of 2" in found.stderr


def test_cancel_withdraws_a_question(tmp_path):
    with ModelServer([call("write_file", path="a", content="b"), "Hello."]) as server:
        flags = "--session", "s", *served_by(server)
        assert command("run", "Write", *flags, cwd=tmp_path).returncode == 3
        assert command("cancel", "s").returncode == 0
        assert command("run", "Hi", *flags, cwd=tmp_path).stdout == "Hello.\n"
    assert not (tmp_path / "a").exists()


def test_the_printed_answer_names_its_question_and_a_person_can_give_a_result(tmp_path):
    slow = call("run_command", command="echo paid >> ledger; sleep 5", timeout=0.3)
    longer = call("run_command", command="echo paid >> ledger; sleep 5", timeout=9)
    with ModelServer([slow, longer, "Paid."]) as server:
        flags = "--session", "s", "--no-sandbox", *served_by(server)
        waiting = command("run", "pay", *flags, cwd=tmp_path)
        approve = re.search(r"minimal-agents (approve s --seq \d+)", waiting.stderr)[1].split()
        unknown = command(*approve)
        assert (unknown.returncode, command(*approve).returncode) == (3, 2)
        resolve = re.search(r"minimal-agents (resolve s --seq \d+)", unknown.stderr)[1].split()
        assert command(*resolve, '{"receipt":7}').stdout == "Paid.\n"
    assert json.loads(server.requests[-1]["messages"][-1]["content"])["data"] == {"receipt": 7}
    assert (tmp_path / "ledger").read_text() == "paid\n"
