import json

import pytest

from tests.support.command import command, in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call
from tests.support.terminal import Terminal

NOISY = """
import subprocess, sys

def noisy() -> str:
    "Talks."
    print("from print")
    subprocess.run([sys.executable, "-c", "print('from a child')"])
    return "ok"

TOOLS = [noisy]
"""


@pytest.mark.parametrize("words", [("run", "go", "--json"), ("run", "go"), ("chat",)])
def test_what_a_tool_prints_goes_to_stderr(tmp_path, words):
    (tmp_path / "bot/tools").mkdir(parents=True)
    (tmp_path / "bot/config.yaml").write_text("name: bot")
    (tmp_path / "bot/tools/noisy.py").write_text(NOISY)
    with ModelServer([call("noisy"), "完成"]) as server:
        done = command(*words, "--agent", "bot", *served_by(server), input="go", cwd=tmp_path)
    answer = json.loads(done.stdout)["text"] + "\n" if "--json" in words else done.stdout
    assert answer == "完成\n"
    assert "from print\nfrom a child\n" in done.stderr


def test_run_shows_output_failures_diffs_and_the_jobs_that_it_stops(tmp_path):
    script = [
        call("run_command", command="seq 20000; exit 2"),
        call("write_file", path="a", content="oak\n"),
        call("run_command", command="echo up; sleep 600", background=True),
        "Done",
    ]
    with ModelServer(script) as server:
        flags = *served_by(server), "--no-sandbox", "--menu=full", "--mode=auto"
        shown = command("run", "go", *flags, cwd=tmp_path).stderr
    assert "\n  | 200\n  | ... 19,800 more lines\n  failed: Exit code 2\n" in shown
    assert "\n  ok: Created a.\n  @@ -0,0 +1 @@\n  +oak\n" in shown
    assert shown.count("Job 1 (echo up; sleep 600) was stopped") == 1


HINT = f"[{'The sandbox has no network. ' * 4}Ask for it.]"


@pytest.fixture
def office(tmp_path):
    """The flags for a model that reads, queries, fails a command and saves a table."""
    (tmp_path / "a.csv").write_text("name,n\noak,1\nelm,2\nTotal,3\n")
    (tmp_path / "b.json").write_text('{\n"name": 1\n}\n')
    (tmp_path / "hint").write_text(HINT)
    script = [
        call("read_file", path="b.json"),
        call("read_file", path="a.csv"),
        call("query_database", sql="SELECT * FROM a WHERE n > 0" + " AND n > 0" * 6),
        call("run_command", command="tail hint; exit 1"),
        call("save_query", path="c.csv", sql="SELECT * FROM a"),
        "Done",
    ]
    with ModelServer(script) as server:
        yield *served_by(server), "--no-sandbox", "--menu=full", "--allow=run_command"


def assert_is_for_a_person(shown):
    words = " ".join(shown.split())
    assert "3 lines" in words and "1 table, 2 rows" in words and words.count(" 2 rows") == 4
    assert words.count("line 4 'Total 3'") == words.count("oak | 1") == 1
    assert HINT in words.rpartition("Exit code 1")[2]
    assert "1|" not in words and "[Tables" not in words and '"columns"' not in words


def test_run_shows_sizes_notes_and_hints_and_a_preview_once(tmp_path, office):
    asked = in_process("run", "go", "--session", "s", "--workspace", tmp_path, *office)
    assert_is_for_a_person(asked.stderr + in_process("approve", "s").stderr)


def test_the_chat_shows_the_same_and_wraps_a_message_between_words(tmp_path, office):
    with Terminal(*office, cwd=tmp_path) as terminal:
        terminal.type("a" * 70 + " wraps-as-one-word\r")
        terminal.answer("y")
        terminal.shows("Done")
        assert_is_for_a_person(terminal.text)
        assert "a\n  wraps-as-one-word\n" in terminal.text


def shown_after(script, folder, *flags):
    with ModelServer(script) as server:
        place = "--session", "s", "--workspace", folder
        assert in_process("run", "Read a.txt", *place, *flags, *served_by(server)).returncode == 0
    return in_process("show", "s").stdout.splitlines()


def test_show_prints_a_thought_under_the_reply_that_has_one(tmp_path):
    action = {"thought": "I need 文件 a.txt.", "tool": "read_file", "arguments": {"path": "a.txt"}}
    script = [json.dumps(action), json.dumps({"thought": " ", "answer": "It is missing."})]
    lines = shown_after(script, tmp_path, "--calling", "reasoned")
    (at,) = (number for number, line in enumerate(lines) if "thought:" in line)
    assert lines[at - 1].endswith("wants read_file")
    assert lines[at] == " " * lines[at - 1].index("model (") + "thought: I need 文件 a.txt."


def test_show_keeps_long_reasoning_to_one_line_of_plain_text(tmp_path):
    reasoning = "\x1b[2JFirst,\n\r\u202ethen " + "more " * 500
    lines = shown_after([{"content": "Done", "reasoning": reasoning}], tmp_path)
    (line,) = (line.strip() for line in lines if "more" in line)
    assert line.startswith(r"thought: \x1b[2JFirst, \u202ethen more")
    assert line.endswith("...") and len(line) < 200
