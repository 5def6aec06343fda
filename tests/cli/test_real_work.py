"""Whole jobs from the command line, with a scripted model and real tools."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.command import as_json, command, served_by
from tests.support.model_server import ModelServer
from tests.support.programs import require
from tests.support.scripts import call


def told(server):
    messages = server.requests[-1]["messages"]
    return [json.loads(message["content"]) for message in messages if message["role"] == "tool"]


def contents(folder):
    return {
        path.relative_to(folder): (path.is_file() and path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
    }


@pytest.fixture
def project(tmp_path):
    require(shutil.which("bwrap"), "bubblewrap is not installed")
    folder = tmp_path / "project"
    folder.mkdir()
    source = "# 合计\r\ndef total(prices):\r\n    return sum(prices[1:])\r\n"
    (folder / "cart.py").write_bytes(b"\xef\xbb\xbf" + source.encode())
    test = "from cart import total\n\ndef test_total():\n    assert total([1, 2]) == 3\n"
    (folder / "test_cart.py").write_text(test)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return folder


def test_a_failing_test_is_repaired_in_the_sandbox_and_rewind_restores_every_byte(project):
    before, pytest_run = contents(project), call("run_command", command="python -m pytest -q")
    script = [
        call("read_file", path="test_cart.py"),
        pytest_run,
        call("search", pattern="def total"),
        call("read_file", path="cart.py"),
        call("edit_file", path="cart.py", old="prices[1:]", new="prices"),
        pytest_run,
        "Fixed: total skipped the first price.",
    ]
    with ModelServer(script) as server:
        task = "find out why this project's tests fail and fix them"
        result = as_json("run", task, "--mode", "auto", *served_by(server), cwd=project)
    _, failing, found, _, _, passing = told(server)
    assert result["status"] == "done"
    assert ("1 failed" in str(failing), "cart.py:2" in str(found)) == (True, True)
    assert "1 passed" in str(passing)
    assert (project / "cart.py").read_bytes().endswith(b"return sum(prices)\r\n")

    preview = command("rewind", result["session"])
    assert "+    return sum(prices[1:])" in preview.stdout + preview.stderr
    assert contents(project) != before
    assert command("rewind", result["session"], "--yes").returncode == 0
    assert contents(project) == before


def test_ask_mode_shows_the_diff_and_waits_for_another_process(project):
    script = [
        call("write_file", path="notes.txt", content="hello\n"),
        call("run_command", command="touch x"),
        "ok",
    ]
    with ModelServer(script) as server:
        asked = command("run", "go", "--session", "s", *served_by(server), cwd=project)
        assert (asked.returncode, "+hello" in asked.stderr) == (3, True)
        assert (command("resume", "s").returncode, (project / "notes.txt").exists()) == (3, False)
        assert "touch x" in as_json("approve", "s")["pending"][0]["preview"]
        assert command("deny", "s", "--reason", "不需要").stdout == "ok\n"
    assert ((project / "notes.txt").read_text(), (project / "x").exists()) == ("hello\n", False)
    assert "不需要" in told(server)[1]["text"]


def test_orders_are_counted_by_region_and_summarised(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db, db:
        db.execute("CREATE TABLE orders (region)")
        db.executemany("INSERT INTO orders VALUES (?)", [["华东"], ["华东"], ["North"]])
    script = [
        call("query_database", sql="SELECT region, count(*) FROM orders GROUP BY 1"),
        lambda body: call("generate_summary", data=body["messages"][-1]["content"]),
        "华东 has 2 orders and North has 1.",
        lambda body: json.loads(body["messages"][-1]["content"])["text"],
    ]
    with ModelServer(script) as server:
        task = "count the orders by region in this database and summarise"
        result = as_json("run", task, "--db", "shop.db", *served_by(server), cwd=tmp_path)
    assert told(server)[0]["data"]["rows"] == [["North", 1], ["华东", 2]]
    assert result["text"].startswith("华东 has 2 orders and North has 1.")
    assert result["usage"]["input_tokens"] == 40  # the call inside the tool is counted
