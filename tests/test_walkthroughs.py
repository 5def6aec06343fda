"""The pages that a reader follows step by step, in real processes and with scripted models."""

import json
import re
import runpy
import shlex
import shutil
import signal
import subprocess

import openpyxl
import pytest
from fastapi.testclient import TestClient

from minimal_agents.stores.opening import open_store
from tests.support import clock as clocked
from tests.support.manual import ROOT, fenced, follow, section, start, type_command
from tests.support.model_server import ModelServer
from tests.support.programs import require
from tests.support.services import until

RECIPES = ROOT / "docs/recipes.md"


def wants(name, **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def commands(text):
    blocks = [block for language, block in fenced(text) if language == "sh"]
    return "".join(blocks).splitlines()


def shell(command, folder, code=0):
    with start(command, folder) as process:
        printed = process.stdout.read()
    assert process.returncode == code, printed
    return printed


def results(model):
    messages = model.requests[-1]["messages"]
    return [json.loads(message["content"]) for message in messages if message["role"] == "tool"]


@pytest.fixture
def scripted(monkeypatch, request):
    """Start a model, and name it in the environment."""

    def started(*replies):
        model = ModelServer(replies).__enter__()
        request.addfinalizer(model.__exit__)
        monkeypatch.setenv("LLM_BASE_URL", model.url)
        monkeypatch.setenv("LLM_MODEL_ID", "scripted")
        return model

    return started


@pytest.fixture
def refund_py(tmp_path):
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples/refund.py", tmp_path / "examples")
    return tmp_path / "examples/refund.py"


def test_the_readmes_program_is_killed_and_pays_once(refund_py, tmp_path):
    readme = (ROOT / "README.md").read_text("utf-8")
    assert ("python", refund_py.read_text("utf-8")) in fenced(readme)
    assert follow(readme, tmp_path) == [-signal.SIGKILL, 0, 0]
    assert (tmp_path / "bank.txt").read_text() == "Paid 17\n"


def test_git_ignores_what_the_readmes_program_writes(refund_py, tmp_path):
    shutil.copy(ROOT / ".gitignore", tmp_path)
    type_command("python examples/refund.py", "Killed\n", tmp_path)
    assert (tmp_path / "bank.txt").exists()
    listing = "git init -q && git ls-files --others --exclude-standard"
    seen = subprocess.check_output(listing, shell=True, cwd=tmp_path, text=True)
    assert seen.split() == [".gitignore", "examples/refund.py"]


def test_without_reconcile_the_readmes_program_waits_for_a_person(refund_py, tmp_path):
    refund_py.write_text(re.sub(r"@tool.*\n", "", refund_py.read_text()))
    type_command("python examples/refund.py", "Killed\n", tmp_path)
    type_command("python examples/refund.py", "refund: outcome unknown...", tmp_path)
    assert (tmp_path / "bank.txt").read_text() == "Paid 17\n"


def test_killed_between_calls_the_readmes_program_needs_no_reconcile(refund_py, tmp_path):
    source = re.sub(r"@tool.*\n|    os\.kill.*\n", "", refund_py.read_text())
    refund_py.write_text(source.replace('"Refunded."', "os.kill(os.getpid(), 9)"))
    type_command("python examples/refund.py", "Killed\n", tmp_path)
    refund_py.write_text(source)
    type_command("python examples/refund.py", "Refunded.\n", tmp_path)
    assert (tmp_path / "bank.txt").read_text() == "Paid 17\n"


def test_the_tutorial(tmp_path, monkeypatch):
    codes = follow((ROOT / "docs/tutorial.md").read_text("utf-8"), tmp_path)
    assert set(codes) == {0}
    with ModelServer([wants("refund", order="21", cents=5)]) as model:  # its last step
        monkeypatch.setenv("LLM_BASE_URL", model.url)
        monkeypatch.setenv("DEEPSEEK_API_KEY", "test")
        shown = "waiting\nquestion ...: refund {'order': '21', 'cents': 5}\n"
        type_command("python ask.py order-21 'Refund order 21'", shown, tmp_path)
    assert model.requests[0]["model"] == "deepseek-flash"


def test_the_agent_folder(tmp_path, scripted):
    page = (ROOT / "docs/agent-folder.md").read_text("utf-8")
    first, rest = page.split("\n## config.yaml\n")
    model = scripted("I will refund it.", wants("refund", order="17"), "Sorry. It is refunded.")
    assert follow(first, tmp_path) == [0, 0]
    run, approve = commands(first)
    assert "refund" in shell(run, tmp_path, code=3)
    assert "Sorry. It is refunded." in shell(approve, tmp_path)
    assert "Say sorry in one sentence" in json.dumps(model.requests[-1])
    assert results(model)[-1]["text"] == "Order 17 is refunded."

    follow(rest, tmp_path)
    scripted("A refund.")
    printed = shell("minimal-agents run 'refund 18' --agent bot", tmp_path, code=3)
    assert "order='18'" in printed
    model = scripted("A sum.", wants("calculator", expression="6 * 7"), "It is 42.")
    assert shell("python bot/main.py", tmp_path) == "It is 42.\n"
    assert "42" in results(model)[-1]["text"]
    assert "You work for our shop." in model.requests[-1]["messages"][0]["content"]


def test_the_backend_recipe(tmp_path, scripted, monkeypatch, capsys):
    small, large = (wants("refund", order="17", cents=cents) for cents in (500, 9000))
    model = scripted(small, "Done.", large, "Done again.")
    follow(section(RECIPES, "A web backend"), tmp_path)
    monkeypatch.chdir(tmp_path)
    with TestClient(runpy.run_path("app.py")["app"]) as client:
        for _ in range(2):
            answer = client.post("/chats/ann/messages/1?text=Refund 5").json()
            assert answer == {"status": "done", "answer": "Done."}
        answer = client.post("/chats/ann/messages/2?text=Refund 90").json()
        assert answer == {"status": "waiting", "answer": ""}
    assert capsys.readouterr().out == "Paid 500 cents for order 17\n"
    with TestClient(runpy.run_path("app.py")["app"]) as client:
        (waiting,) = client.get("/approvals").json()
        assert waiting["arguments"] == {"order": "17", "cents": 9000}
        assert client.post(f"{waiting['url']}?approve=true").json() == "done"
        assert client.post(f"{waiting['url']}?approve=true").status_code == 409
        answer = client.post("/chats/ann/messages/2?text=Refund 90").json()
    assert answer["answer"] == "Done again." and len(model.requests) == 4
    assert capsys.readouterr().out == "Paid 9000 cents for order 17\n"


def test_the_recipe_that_fixes_tests(tmp_path, scripted):
    require(shutil.which("bwrap"), "bubblewrap is not installed")
    (tmp_path / "src").mkdir()
    (code := tmp_path / "src/maths.py").write_text(broken := "def add(a, b):\n    return a - b\n")
    test = "from src.maths import add\n\ndef test_add():\n    assert add(1, 2) == 3\n"
    (tmp_path / "test_maths.py").write_text(test)
    edit = wants("edit_file", path="src/maths.py", old="a - b", new="sum([a, b])")
    read = wants("read_file", path="src/maths.py")
    check = wants("run_command", command="pytest")
    model = scripted(check, read, edit, check, "Fixed.")
    fix, rewind = commands(section(RECIPES, "Fix failing tests"))
    assert "Fixed." in shell(fix, tmp_path)
    before, *_, after = map(json.dumps, results(model))
    assert "1 failed" in before and "1 passed" in after
    shell(rewind, tmp_path)
    assert code.read_text() == broken

    scripted(wants("edit_file", path="test_maths.py", old="== 3", new="== -1"))
    shell(fix, tmp_path, code=3)
    assert (tmp_path / "test_maths.py").read_text() == test


def test_the_office_recipe(tmp_path, scripted):
    book = openpyxl.Workbook()
    for row in [("region", "amount"), ("North", 10), ("South", 5), ("North", 2.5)]:
        book.active.append(row)
    book.active.title = "orders"
    book.save(tmp_path / "sales.xlsx")
    sql = "SELECT region, SUM(amount) AS total FROM sales_orders GROUP BY region"
    save = wants("save_query", path="totals.xlsx", sql=sql)
    scripted(wants("read_file", path="sales.xlsx"), save, "Saved.")
    (command,) = commands(section(RECIPES, "Work with office files"))
    shell(command, tmp_path)
    rows = list(openpyxl.load_workbook(tmp_path / "totals.xlsx").active.values)
    assert rows == [("region", "total"), ("North", 12.5), ("South", 5)]

    model = scripted(wants("query_database", sql=sql.replace("sales_", "")), "North has 12.5.")
    shell(command.replace("--menu full", "--menu short --db sales.xlsx"), tmp_path)
    assert "12.5" in json.dumps(results(model)[-1])


def test_the_nightly_recipe(tmp_path, scripted, clock):
    (tmp_path / "orders.csv").write_text("order,cents\n17,1250\n")
    write = wants("write_file", path="report.md", content="One order.\n")
    scripted(wants("read_file", path="orders.csv"), write, "Written.")
    add, serve, look = (
        [*clocked.COMMAND, *shlex.split(command)[1:], "--store", "s.db"]
        for command in commands(section(RECIPES, "Run a job every night"))
    )
    subprocess.run(add, cwd=tmp_path, check=True)
    clock.set("2030-01-08 02:00+08:00")
    with subprocess.Popen([*serve, "--port", "0"], cwd=tmp_path) as server:
        try:
            until(lambda: open_store(tmp_path / "s.db").sessions(None, "done"))
        finally:
            server.kill()
    assert (tmp_path / "report.md").read_text() == "One order.\n"
    assert "done, session nightly-" in subprocess.check_output(look, cwd=tmp_path, text=True)


def test_the_recipe_in_place_of_a_graph(tmp_path, scripted):
    model = scripted("We have a new tea, and it is green.", "New tea!")
    follow(section(RECIPES, "Coming from LangGraph or pydantic-ai"), tmp_path)
    assert shell("python review.py", tmp_path) == "Published: New tea!\n"
    assert "Make it shorter." in model.requests[1]["messages"][-1]["content"]
