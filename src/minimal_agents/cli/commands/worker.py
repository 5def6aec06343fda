"""The `worker` command."""

import asyncio
import contextlib
import signal
from argparse import Namespace

from ...temporal import Workers
from ..output import say
from .run import open_service


def work(arguments: Namespace) -> None:
    with open_service(arguments) as (agent, settings):
        workers = Workers(agent, arguments.temporal, queue=arguments.queue)
        workers._settings = settings
        asyncio.run(_until_stopped(workers, arguments))


async def _until_stopped(workers: Workers, arguments: Namespace) -> None:
    await workers._client()
    working = asyncio.ensure_future(workers.work(jobs=arguments.jobs))
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: working.get_loop().call_soon_threadsafe(working.cancel))
    say(f"Working on the queue {workers._queue} at {arguments.temporal}.")
    with contextlib.suppress(asyncio.CancelledError):
        await working
