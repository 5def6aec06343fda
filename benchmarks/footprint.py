"""Log size, memory, start-up and the cost of syncing: python benchmarks/footprint.py"""

import asyncio
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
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


async def log_and_sync(url, store):
    measured, waits = agent(url, 200, store), []
    sync = measured._session_store.sync

    def timed_sync():
        began = time.perf_counter()
        sync()
        waits.append(time.perf_counter() - began)

    measured._session_store.sync = timed_sync
    await measured.session().send("Go.")
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    print(f"A 200-step log: {store.stat().st_size / 1e6:.2f} MB")
    print(f"Syncing before an unsafe effect: {statistics.median(waits) * 1000:.2f} ms of wall time")


async def memory(url, store):
    measured = agent(url, 1, store)
    for number in range(1, 10_001):
        assert (await measured.session().send("Go.")).status == "done"
        if number in (1000, 5000, 10_000):
            size = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
            print(f"Resident after {number:,} runs: {int(size) / 1024:.1f} MiB")


def start_up():
    seconds = []
    for _ in range(9):
        began = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "minimal_agents", "--help"])
        seconds.append(time.perf_counter() - began)
    print(f"--help: {statistics.median(seconds):.3f} s")


if __name__ == "__main__":
    with model_server.running() as url, tempfile.TemporaryDirectory() as folder:
        asyncio.run(log_and_sync(url, Path(folder, "one.db")))
        asyncio.run(memory(url, Path(folder, "many.db")))
    start_up()
