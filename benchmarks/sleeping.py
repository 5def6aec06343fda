"""What sleeping sessions cost a worker, and how soon it reacts: python benchmarks/sleeping.py"""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from minimal_agents import AgentBase, ScriptedLLMBackend

SLEEPERS, IDLE_SECONDS, SAMPLE = 10_000, 20, 20


class Sleeper(AgentBase):
    """Sleeps for as many seconds as its task says."""

    async def solve(self, run, task):
        await run.sleep(float(task))
        return "awake"


def agent(path):
    return Sleeper("sleeper", ScriptedLLMBackend([]), store=path)


async def work(path):
    """Print the share of a core that the idle worker uses, and go on working."""
    working = asyncio.create_task(agent(path).work())
    await asyncio.sleep(1)
    began = time.process_time()
    await asyncio.sleep(IDLE_SECONDS)
    print((time.process_time() - began) / IDLE_SECONDS, flush=True)
    await working


async def end_of(session):
    while not session.result or session.result.status != "done":
        await asyncio.sleep(0.02)
    return session.events()[-1].time


async def timer_delay(made):
    session = made.session()
    (wait,) = (await session.send(str(random.uniform(0.3, 0.8)))).waits
    return await end_of(session) - wait.until


async def message_delay(made, path):
    """The sender exits as soon as its message is stored, so only the worker can take it."""
    session = made.session()
    sent = subprocess.check_output([sys.executable, __file__, "send", str(path), session.id])
    return await end_of(session) - float(sent)


async def send(path, id):
    await agent(path).session(id).start("0", when_busy="queue")
    print(time.time(), flush=True)
    os._exit(0)


async def main(path):
    made = agent(path)
    for _ in range(SLEEPERS):
        assert (await made.session().send("259200")).status == "waiting"
    line = [sys.executable, __file__, "work", str(path)]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as worker:
        try:
            print(f"{SLEEPERS:,} asleep: {float(worker.stdout.readline()):.2%} of a core")
            timers = [await timer_delay(made) for _ in range(SAMPLE)]
            messages = [await message_delay(made, path) for _ in range(SAMPLE)]
        finally:
            worker.kill()
    for name, delays in (("a due timer", timers), ("a message", messages)):
        print(f"{name}: median {statistics.median(delays):.2f} s, slowest {max(delays):.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run({"work": work, "send": send}[sys.argv[1]](*sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(main(Path(folder, "log.db")))
