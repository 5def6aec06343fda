"""Memory, start-up and the cost of syncing: python benchmarks/footprint.py"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import model_server
from steps import make_tools

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent


def agent(url, steps, store):
    llm, config = (
        HelloAgentsLLM(f"steps-{steps}", base_url=url),
        AgentConfig(max_tool_iterations=999),
    )
    return MinimalAgent("benchmark", llm, tools=make_tools(None), config=config, store=store)


def print_row(what, figure):
    print(f"| {what} | {figure} | `footprint.py` |", flush=True)


async def syncing(url, store):
    measured, waits = agent(url, 200, store), []
    sync = measured._session_store.sync

    def timed_sync():
        began = time.perf_counter()
        sync()
        waits.append(time.perf_counter() - began)

    measured._session_store.sync = timed_sync
    await measured.session().send("Go.")
    what = "Syncing before an unsafe effect, median wall time; it depends on the disk"
    print_row(what, f"{statistics.median(waits) * 1000:.2f} ms")


async def memory(url, store):
    measured, sizes = agent(url, 1, store), []
    for number in range(1, 10_001):
        assert (await measured.session().send("Go.")).status == "done"
        if number in (1000, 5000, 10_000):
            size = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
            sizes.append(f"{int(size) / 1024:.1f}")
    what = "Resident memory after 1,000, 5,000 and 10,000 runs in one process"
    print_row(what, f"{', '.join(sizes)} MiB")


def start_up():
    seconds = []
    for _ in range(9):
        began = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "minimal_agents", "--help"])
        seconds.append(time.perf_counter() - began)
    print_row("`--help`, wall time", f"{statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    print("| What | Figure | Script in `benchmarks/` |\n|---|---|---|")
    with model_server.running() as url, tempfile.TemporaryDirectory() as folder:
        asyncio.run(syncing(url, Path(folder, "one.db")))
        asyncio.run(memory(url, Path(folder, "many.db")))
    start_up()
