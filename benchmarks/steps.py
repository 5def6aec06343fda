"""The CPU of a step as a run grows, and of its parts: python benchmarks/steps.py"""

import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import model_server

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent, threads, tool
from minimal_agents.log import journal
from minimal_agents.providers.http import transport
from minimal_agents.stores.sqlite.store import SQLiteStore

REPEATS, REPEATS_OF_PARTS = 3, 15


def make_tools(risk):
    def look_up(n: int) -> str:
        """Look up a record by its number."""
        return f"{n:<200}"

    return [tool(look_up, name=f"tool_{i}", risk=risk) for i in range(model_server.TOOLS)]


async def measure(url, steps, risk):
    """CPU milliseconds a step."""
    with tempfile.TemporaryDirectory() as folder:
        agent = MinimalAgent(
            "benchmark",
            HelloAgentsLLM(model=f"steps-{steps}", base_url=url),
            tools=make_tools(risk),
            config=AgentConfig(max_tool_iterations=steps + 1),
            store=Path(folder, "log.db"),
        )
        began = time.process_time()
        result = await agent.session().send("Go.")
        seconds = time.process_time() - began
    assert (result.status, result.usage.output_tokens) == ("done", 10 * (steps + 1)), result
    return seconds * 1000 / steps


async def as_a_run_grows(url):
    print("| Steps | CPU ms a step | With read-only tools |\n|---|---|---|")
    for steps in (50, 200, 1000, 2000):
        plain, reading = [
            statistics.median([await measure(url, steps, risk) for _ in range(REPEATS)])
            for risk in (None, "read")
        ]
        print(f"| {steps:,} | {plain:.2f} | {reading:.2f} |", flush=True)


async def by_part(url):
    """Take the parts away one after another. What each one saves is its cost."""

    async def nothing(store):
        pass

    async def on_the_loop(function, /, *args, **kwargs):
        return function(*args, **kwargs)

    request = b'"steps-50", "stream": true'
    streams = [model_server.reply(request + b', "role": "tool"' * n)[1].encode() for n in range(51)]
    replies = itertools.cycle(streams)

    async def without_http(endpoint, path, headers, body, reader, policy):
        for data in transport.EventStream().feed(next(replies)):
            reader.event(data)
        return reader.result()

    parts = {
        "The sync before the call": (journal, "_sync", nothing),
        "Four commits": (SQLiteStore, "append", lambda *_: False),
        "The tool's thread": (threads, "in_thread", on_the_loop),
        "The HTTP call": (transport, "post", without_http),
    }
    rounds = []
    for _ in range(REPEATS_OF_PARTS):
        with contextlib.ExitStack() as removed:
            rounds.append([await measure(url, 50, None)])
            for replacement in parts.values():
                removed.enter_context(patch.object(*replacement))
                rounds[-1].append(await measure(url, 50, None))
    left = [statistics.median(runs) for runs in zip(*rounds, strict=True)]
    print("\n| Part of a step | CPU ms |\n|---|---|")
    for number, label in enumerate(parts):
        print(f"| {label} | {left[number] - left[number + 1]:.2f} |")
    print(f"| The rest of the runtime | {left[-1]:.2f} |")
    print(f"| In all | {left[0]:.2f} |")


async def main(url):
    await measure(url, 20, None)  # imports, and the connection
    await as_a_run_grows(url)
    await by_part(url)


if __name__ == "__main__":
    with model_server.running() as url:
        asyncio.run(main(url))
