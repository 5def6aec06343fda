"""Runs the command in a real process, or more cheaply in this one."""

import io
import json
import subprocess
import sys
from unittest import mock

from minimal_agents.cli import main

COMMAND = [sys.executable, "-m", "minimal_agents"]


def command(*arguments, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def in_process(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.multiple(sys, stdin=None, stdout=out, stderr=err):
        code = main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def as_json(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)


def served_by(server):
    return "--model", "scripted", "--base-url", server.url
