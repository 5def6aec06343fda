"""Follows a page of the manual as a reader does: saves its files, and types its commands.

A block whose first line is a comment such as `# shop.py` is saved under that name. A `console`
block holds commands after `$ `, each with its output. There, `...` stands for any text, `Killed`
for the end of a process by SIGKILL, and `^C` for Ctrl-C once the lines above it have appeared.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def fenced(text):
    """Return the language and the content of each code block."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def file_name(block):
    named = re.match(r"# ([\w/.-]+\.\w+)\n", block)
    return named and named[1]


def section(page, heading):
    return re.search(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", page.read_text("utf-8"))[1]


def start(command, folder):
    """Start a shell command, with this environment's programs first on the PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.Popen(
        ["bash", "-c", command],
        cwd=folder,
        env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `pytest &` ignores it
    )


def type_command(command, shown, folder):
    """Run a command, and check that it prints what the page shows. Return its exit code."""
    printed = ""
    with start(command, folder) as process:
        try:
            if shown.endswith("^C\n"):
                printed = "".join(process.stdout.readline() for _ in shown.splitlines()[1:])
                os.killpg(process.pid, signal.SIGINT)
                printed += "^C\n"
            printed += process.stdout.read()
            printed += "Killed\n" if process.wait() == -signal.SIGKILL else ""
        finally:
            process.kill()
    pattern = "(?s:.*)".join(map(re.escape, without_times(shown).split("...")))
    assert re.fullmatch(pattern, without_times(printed)), f"$ {command}\n{printed}"
    return process.returncode


def without_times(text):
    return re.sub(r" +\d+\.\ds\b", " 0.0s", text)


def follow(text, folder):
    """Save the files and type the `console` blocks, in order. Return the exit codes."""
    codes = []
    for language, block in fenced(text):
        if name := file_name(block):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(block, "utf-8")
        elif language == "console":
            for typed in re.split(r"(?m)^\$ ", block)[1:]:
                codes.append(type_command(*typed.split("\n", 1), folder))
    return codes
