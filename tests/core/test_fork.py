"""An agent that was used before `fork`, as under gunicorn's --preload."""

import subprocess
import sys

from tests.support.model_server import ModelServer

PROGRAM = """
import os, sys
from minimal_agents import HelloAgentsLLM, MinimalAgent
agent = MinimalAgent("a", HelloAgentsLLM(model="m", base_url=sys.argv[1]), store="a.db")
print(agent.run("warm"), flush=True)
for work in (False, True):
    if os.fork() == 0:
        sys.exit(print(agent.run("child")) if work else None)
    os.wait()
    print(agent.run("parent"), flush=True)
"""


def test_the_parent_still_reaches_its_model_after_a_child_exits(tmp_path):
    with ModelServer(lambda body: body["messages"][-1]["content"]) as server:
        line = [sys.executable, "-c", PROGRAM, server.url]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["warm", "parent", "child", "parent"], "")
