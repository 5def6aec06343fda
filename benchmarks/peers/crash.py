"""A run that is killed inside an effect, or its restart: crash.py CONTESTANT URL start|resume

Each call of a tool adds its number to the file `effects`. The restart prints what it returned.
"""

import asyncio
import os
import signal
import sys

import trial

STEPS, KILLED_IN = 5, 2


async def main(name, url, phase):
    def effect(n):
        with open("effects", "a") as file:
            print(n, file=file)
        if phase == "start" and n == KILLED_IN:
            os.kill(os.getpid(), signal.SIGKILL)

    run = trial.build(name, url, STEPS, trial.make_tools(effect))
    print(await run("one", resume=phase == "resume"), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
