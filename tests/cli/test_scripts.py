"""`--code`, `run --script` and `show --script`."""

import json

import pytest

from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call

WRITE = 'for n in range(15):\n    write_file(f"{n}.txt", "你好")\nprint("written")'


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_models_script_can_be_saved_and_run_again_with_no_model(tmp_path):
    with ModelServer([call("run_code", code=f"```python\n{WRITE}\n```"), "Done."]) as server:
        waiting = in_process("run", "Write", "--code", "--session", "s", *served_by(server))
        assert (waiting.returncode, "and 10 more" in waiting.stderr) == (3, True)
        assert "15. write_file(path='14.txt'" in in_process("show", "s").stdout
        assert in_process("approve", "s").stdout == "Done.\n"
    saved = in_process("show", "s", "--script").stdout
    (tmp_path / "again").mkdir()
    (tmp_path / "saved.py").write_text(saved, "utf-16", newline="\r\n")  # as PowerShell's > does

    again = ["run", "--script", "saved.py", "--workspace", "again"]
    assert in_process(*again, "--session", "t").returncode == 3
    done = in_process("approve", "t")
    assert (done.stdout, "model" in done.stderr) == ("written\n", False)
    assert (tmp_path / "again/14.txt").read_text("utf-8") == "你好"
    assert in_process("replay", "t").returncode == 0


def test_a_saved_script_obeys_the_rules_and_a_failure_says_what_happened(tmp_path):
    (tmp_path / "s.py").write_text(WRITE, "utf-8")
    done = in_process("run", "--script", "s.py", "--mode", "auto", "--deny", "write_file(2.txt)")
    assert (done.returncode, len(list(tmp_path.glob("*.txt")))) == (1, 2)
    assert "Line 2" in done.stderr and "- write_file(path='1.txt'" in done.stderr


def test_a_rehearsal_is_one_line_and_approved_changes_are_not_shown_again(tmp_path):
    for n in range(3):
        (tmp_path / f"{n}.in").write_text("oak\nelm\n")
    (tmp_path / "s.py").write_text('for n in range(3):\n  write_file(f"{n}", read_file(f"{n}.in"))')
    asked = in_process("run", "--script", "s.py", "--session", "s").stderr
    assert asked.count("> read_file") == 1 and "A rehearsal of the script made 2 reads." in asked
    done = in_process("approve", "s").stderr
    assert "+oak" in asked and "+oak" not in done and "ok: 2 lines" in done


def test_a_missing_or_empty_script_is_named(tmp_path):
    (tmp_path / "empty.py").touch()
    for name, cause in (("none.py", "is not a file"), ("empty.py", "is empty")):
        done = in_process("run", "--script", name)
        assert (done.returncode, cause in done.stderr) == (2, True)
    assert json.loads(in_process("sessions", "--json").stdout) == []


@pytest.mark.parametrize("menu", ["short", "full"])
def test_a_script_gets_whole_files_lists_and_query_results(tmp_path, menu):
    (tmp_path / "many").mkdir()
    for n in range(300):
        (tmp_path / f"many/{n}.json").write_text(json.dumps({"n": n}))
    (tmp_path / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(20_000)))
    (tmp_path / "s.py").write_text("""
import json
print(len(list_files("many")), json.loads(read_file(list_files("many/7.*")[0])))
print(len(read_file("rows.csv").splitlines()), read_file("rows.csv", 2, 3).split())
print(len(search("n", "many")), search('"n": 7}', "many"))
print(len(query_database("SELECT n FROM rows WHERE n < 5000")["rows"]))
query_database("SELECT n FROM rows")
""")
    done = in_process("run", "--script", "s.py", "--db", "rows.csv", "--menu", menu, "--json")
    assert json.loads(done.stdout)["text"].splitlines()[:4] == [
        "300 {'n': 7}",
        "20001 ['0', '1']",
        "300 ['many/7.json:1: {\"n\": 7}']",
        "5000",
    ]
    assert "more than 10,000 rows" in done.stdout
