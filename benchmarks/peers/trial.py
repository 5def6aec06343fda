"""One measurement, in a process of its own: trial.py CONTESTANT URL STEPS RUNS WARM_UPS

It prints its CPU seconds and its peak MiB. A contestant may have a number, as in bare_loop:4.
"""

import asyncio
import contextlib
import os
import resource
import sys
import time

import contestants


def make_tools(effect):
    def make(number):
        def look_up(n: int) -> str:
            """Look up a record by its number."""
            effect(n)
            return f"{n:-<200}"

        look_up.__name__ = look_up.__qualname__ = f"tool_{number}"
        return look_up

    return [make(number) for number in range(10)]


def build(contestant, url, steps, tools):
    name, *numbers = contestant.split(":")
    return getattr(contestants, name)(url, f"steps-{steps}", tools, steps + 2, *map(int, numbers))


async def main(name, url, steps, runs, warm_ups):
    calls, warm = [], []
    tools = make_tools(calls.append)
    for number in range(warm_ups):
        os.mkdir(folder := f"warm-up-{number}")  # so that its store is another
        with contextlib.chdir(folder):
            warm.append(build(name, url, 5, tools))  # kept, so that its clean-up is not measured
            await warm[-1]()
    run = build(name, url, steps, tools)
    calls.clear()
    began = time.process_time() if warm_ups else 0  # else the start of the process counts
    answers = await asyncio.gather(*(run() for _ in range(runs)))
    seconds = time.process_time() - began
    assert (set(answers), len(calls)) == ({"All done."}, steps * runs), (answers[0], len(calls))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3], *map(int, sys.argv[3:])))
