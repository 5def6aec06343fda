"""Client CPU per step as a run grows, with the SQLite log on: python benchmarks/steps.py"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import model_server

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent, tool

REPEATS = 5


def make_tools(risk):
    def look_up(n: int) -> str:
        """Look up a record by its number."""
        return f"{n:<200}"

    return [tool(look_up, name=f"tool_{i}", risk=risk) for i in range(model_server.TOOLS)]


async def measure(url, steps, risk):
    """CPU and wall milliseconds a step."""
    with tempfile.TemporaryDirectory() as folder:
        agent = MinimalAgent(
            "benchmark",
            HelloAgentsLLM(model=f"steps-{steps}", base_url=url),
            tools=make_tools(risk),
            config=AgentConfig(max_tool_iterations=steps + 1),
            store=Path(folder, "log.db"),
        )
        cpu, wall = time.process_time(), time.perf_counter()
        result = await agent.session().send("Go.")
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert (result.status, result.usage.output_tokens) == ("done", 10 * (steps + 1)), result
    return cpu * 1000 / steps, wall * 1000 / steps


async def main(url):
    await measure(url, 20, None)  # imports, and the connection
    print("| Steps | Tools | CPU ms a step | Wall ms a step |\n|---|---|---|---|")
    for risk, label in (("read", "read-only"), (None, "unsafe to repeat")):
        for steps in (50, 200, 1000, 2000):
            runs = [await measure(url, steps, risk) for _ in range(REPEATS)]
            cpu, wall = map(statistics.median, zip(*runs, strict=True))
            print(f"| {steps:,} | {label} | {cpu:.2f} | {wall:.2f} |", flush=True)


if __name__ == "__main__":
    with model_server.running() as url:
        asyncio.run(main(url))
