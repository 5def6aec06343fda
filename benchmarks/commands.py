"""What a command costs in a workspace of 50,000 files: python benchmarks/commands.py"""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from minimal_agents.tools.builtin import command_tool
from minimal_agents.tools.direct import DirectContext

TRACKED, IGNORED, IN_A_FOLDER = 2_000, 48_000, 10


def fill(folder, count):
    for number in range(count):
        file = folder / f"{number // 100}/{number // IN_A_FOLDER}/{number}.js"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"export const value = {number};\n" * 20)


def cpu_seconds(tool):
    """Of this process and its children, for one command that changes one file."""
    before = sum(os.times()[:4])
    response = asyncio.run(tool.execute_call({"command": "date >> src/log"}, DirectContext()))
    assert response.text == "Exit code 0", response.text
    return sum(os.times()[:4]) - before


for ignored in ("node_modules", "build"):  # installed packages are not searched for private keys
    with tempfile.TemporaryDirectory() as top:
        os.environ["MINIMAL_AGENTS_HOME"] = f"{top}/home"
        root = Path(top, "project")
        fill(root / "src", TRACKED)
        fill(root / ignored, IGNORED)
        (root / ".gitignore").write_text(f"{ignored}/\n")
        time.sleep(2)  # nothing is remembered of a file that has only just changed
        tool = command_tool(root)
        first, *later = (cpu_seconds(tool) for _ in range(6))
        print(f"{ignored}/: first command {first:.2f} s, then {statistics.median(later):.2f} s")
