"""The command, driven by acpx, a real client. It starts the agent again for each prompt."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from tests.support.command import COMMAND, served_by
from tests.support.model_server import ModelServer
from tests.support.programs import require
from tests.support.scripts import call, calls

NOISY_TOOL = """
import os, sys

def noisy() -> str:
    os.write(1, b"not JSON, and no end of line")
    return f"Read {sys.stdin.read()!r}."

TOOLS = [noisy]
"""


@pytest.fixture
def home():
    """acpx keeps a Unix socket in the home folder, and such a path has 107 bytes at most."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def test_acpx_drives_an_edit_and_the_session_outlives_a_killed_agent(tmp_path, home):
    acpx = require(shutil.which("acpx"), "acpx is not installed")
    (work := tmp_path / "work").mkdir()
    (folder := tmp_path / "agent" / "tools").mkdir(parents=True)
    (folder / "noisy.py").write_text(NOISY_TOOL)
    (folder.parent / "config.yaml").write_text("builtin_tools: [write_file, edit_file]")
    pids, script, ended = tmp_path / "pids", tmp_path / "start.sh", threading.Event()

    def die(_):
        for pid in pids.read_text().split():  # acpx would wait for a dead agent, so it goes too
            os.kill(int(pid), signal.SIGKILL)
        return "This comes too late."

    def cancel(_):
        run("cancel")
        ended.wait(60)
        return edit

    def run(*words):
        line = [acpx, "--agent", f"sh {script}", "--ttl", "60", *words]
        options = {"cwd": work, "env": os.environ | {"HOME": str(home)}, "timeout": 60}
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, **options)
        return done.stdout.decode()

    write = calls(call("noisy"), call("write_file", path="a.txt", content="oak"))
    edit = call("edit_file", path="a.txt", old="oak", new="elm")
    with ModelServer([write, die, edit, "It stays.", cancel]) as model:
        agent = shlex.join([*COMMAND, "acp", "--agent", str(folder.parent), *served_by(model)])
        script.write_text(f"echo $$ $PPID > {pids}; exec {agent}")
        run("sessions", "new")
        run("--approve-all", "prompt", "Write it")
        for lock in list(home.glob(".acpx/*/*.lock")):  # those of acpx's killed process
            lock.unlink()
        said = run("--deny-all", "prompt", "Change it")
        stopped = run("--approve-all", "prompt", "Change it after all")
        ended.set()
        with contextlib.suppress(ProcessLookupError):  # acpx's background process, if it is left
            os.kill(int(pids.read_text().split()[1]), signal.SIGTERM)
    assert "(failed)" in said and "It stays." in said and "[done] end_turn" in said
    assert "[done] cancelled" in stopped
    assert (work / "a.txt").read_text() == "oak"
    results = [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "tool"]
    texts = [json.loads(result)["text"] for result in results]
    assert texts == ["Read ''.", "Created a.txt.", "The user denied this call."]
