"""Events for tests of a store, and programs that use a store in another process."""

import subprocess
import sys

from minimal_agents.contracts.events import RunStarted

IMPORTS = """
import contextlib, os, sys
from minimal_agents import SessionBusy, StoreError
from minimal_agents.contracts.events import RunStarted
from minimal_agents.stores import nonblocking
from minimal_agents.stores.opening import open_store
from minimal_agents.stores.sqlite.store import SQLiteStore

def started(seq=1, text="task"):
    return RunStarted("a", text, seq=seq, time=float(seq), step="1")
"""


def started(seq=1, text="task"):
    return RunStarted("a", text, seq=seq, time=float(seq), step="1")


def python(code, *arguments, wait=True, **options):
    line = [sys.executable, "-c", IMPORTS + code, *map(str, arguments)]
    if wait:
        return subprocess.run(line, capture_output=True, text=True, timeout=60, **options)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(line, text=True, **pipes, **options)
