"""What a long session and a large store cost a web backend: python benchmarks/reopen.py"""

import asyncio
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from minimal_agents import AgentConfig, MinimalAgent, tool
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.commands import Start
from minimal_agents.stores.opening import open_store

SAMPLE = 40  # turns


class Clerk:
    """Calls one tool, then answers."""

    def complete(self, messages, tools=None):
        if tools and messages[-1]["role"] == "user":
            return {"tool_calls": [{"name": "look", "arguments": {}}]}
        return {"content": "The parcel left our warehouse this morning."}


def agent(path):
    look = tool(lambda: "r" * 200, name="look", risk="read")
    config = AgentConfig(context_window=8000)
    return MinimalAgent("a", Clerk(), tools=[look], store=path, config=config)


async def turns(path, numbers):
    """CPU milliseconds a turn. Each has an idempotency key, and opens the session afresh."""
    made, began = agent(path), time.process_time()
    for number in numbers:
        runner = runner_of(made.session("chat"))
        await runner.submit(Start(f"Where is parcel {number}? " + "Please. " * 10, key=str(number)))
        assert (await runner.advance_as_worker()).status == "done"
        del runner
    return (time.process_time() - began) * 1000 / len(numbers)


def in_a_new_process(path, first):
    line = [sys.executable, __file__, str(path), str(first)]
    return float(subprocess.check_output(line))


def listing(path, count):
    """Milliseconds to list the latest session among `count` copies of one."""
    with closing(sqlite3.connect(path)) as db, db:
        copy = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
            INSERT OR IGNORE INTO sessions (id, seq, status, title, updated)
            SELECT 's' || i, seq, status, title, updated - i FROM n, sessions WHERE id = 'chat'"""
        db.execute(copy, [count])
    store, seconds = open_store(path), []
    for _ in range(200):
        began = time.perf_counter()
        store.sessions(1)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1000


def main(path):
    done = 0
    for mark in (10, 100, 500, 2000):
        asyncio.run(turns(path, range(done, mark)))
        print(f"after {mark:,} turns: {in_a_new_process(path, mark):.1f} ms a turn", flush=True)
        done = mark + SAMPLE
    for count in (100, 100_000):
        print(f"listing one of {count:,} sessions: {listing(path, count):.3f} ms")


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(turns(":memory:", range(3)))  # imports
        first = int(sys.argv[2])
        print(asyncio.run(turns(sys.argv[1], range(first, first + SAMPLE))))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder, "log.db"))
