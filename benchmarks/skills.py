"""What 500 skills add to start-up: a fresh process builds an agent and gets one scripted answer."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SKILLS, ROUNDS = 500, 7
PROGRAM = """
import sys
from minimal_agents import MinimalAgent, ScriptedLLMBackend
agent = MinimalAgent("a", ScriptedLLMBackend(["ok"]), skills=sys.argv[1:])
agent.run("hello")
print(len(agent.skills.list_skills()))
"""
TEXT = """---
name: skill-{n}
description: >-
  Prepares report {n} from a folder of spreadsheets. 用于整理第 {n} 类报表。
keywords: [report{n}, 报表{n}]
allowed-tools: Read, Grep
---
"""


def seconds(*folders: str) -> float:
    start = time.perf_counter()
    count = subprocess.check_output([sys.executable, "-c", PROGRAM, *folders])
    assert int(count) == SKILLS * len(folders)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as root:
    for n in range(SKILLS):
        Path(root, f"skill-{n}").mkdir()
        text = TEXT.format(n=n) + "Check every column before you add it up.\n" * 100
        Path(root, f"skill-{n}", "SKILL.md").write_text(text, "utf-8")
    added = [seconds(root) - seconds() for _ in range(ROUNDS)]
print(f"{SKILLS} skills add {statistics.median(added):.2f} s (median of {ROUNDS} pairs)")
