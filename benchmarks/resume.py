"""Seconds to load a 10,000-event session and finish its run: python benchmarks/resume.py"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import model_server
from steps import make_tools

from minimal_agents import AgentBase, AgentConfig, HelloAgentsLLM

STEPS = 1430  # seven events each


class LoopThenAsk(AgentBase):
    async def solve(self, run, task):
        answer = await run.loop(task)
        await run.human("Finish?")
        return answer


def agent(url, store):
    llm = HelloAgentsLLM(model=f"steps-{STEPS}", base_url=url)
    config = AgentConfig(max_tool_iterations=STEPS + 1)
    return LoopThenAsk("benchmark", llm, tools=make_tools("read"), config=config, store=store)


async def main(url, store):
    first = agent(url, store).session()
    await first.send("Go.")
    seconds = []
    for _ in range(5):
        branch = first.fork().id
        began = time.perf_counter()
        result = await agent(url, store).session(branch).approve()
        seconds.append(time.perf_counter() - began)
        assert result.status == "done", result
    print(f"{len(first.events()):,} events: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    with model_server.running() as url, tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(url, Path(folder, "log.db")))
