"""Runs the command in a real process."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "minimal_agents"]


def command(*arguments, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def as_json(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)


def served_by(server):
    return "--model", "scripted", "--base-url", server.url
