"""One measurement, in a process of its own: trial.py CONTESTANT URL STEPS RUNS WARM_UPS"""

import asyncio
import os
import resource
import sys
import time

import contestants

calls = []


def make_tool(number):
    def look_up(n: int) -> str:
        """Look up a record by its number."""
        calls.append(n)
        return f"{n:-<200}"

    look_up.__name__ = look_up.__qualname__ = f"tool_{number}"
    return look_up


async def main(name, url, steps, runs, warm_ups):
    build, tools = getattr(contestants, name), [make_tool(number) for number in range(10)]
    for _ in range(warm_ups):
        await build(url, "steps-5", tools, 7)()
    run = build(url, f"steps-{steps}", tools, steps + 2)
    calls.clear()
    began = time.process_time() if warm_ups else 0  # else the start of the process counts
    answers = await asyncio.gather(*(run() for _ in range(runs)))
    seconds = time.process_time() - began
    assert (set(answers), len(calls)) == ({"All done."}, steps * runs), (answers[0], len(calls))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), flush=True)
    os._exit(0)


asyncio.run(main(*sys.argv[1:3], *map(int, sys.argv[3:])))
