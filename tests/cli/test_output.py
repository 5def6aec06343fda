import json

import pytest

from tests.support.command import command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call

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
