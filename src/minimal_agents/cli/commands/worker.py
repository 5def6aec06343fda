"""The `worker` command."""

import asyncio
import contextlib
import signal
from argparse import Namespace
from typing import Any

from ...temporal.workers import Workers, connect
from ..output import say
from .run import open_service


def work(arguments: Namespace) -> None:
    with open_service(arguments) as (agent, settings):
        workers = Workers(agent, arguments.temporal, queue=arguments.queue)
        asyncio.run(_until_stopped(workers, settings, arguments))


async def _until_stopped(workers: Workers, settings: dict[str, Any], arguments: Namespace) -> None:
    queue, address = await connect(workers, settings)
    working = asyncio.ensure_future(workers.work(jobs=arguments.jobs))
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: working.get_loop().call_soon_threadsafe(working.cancel))
    say(f"Working on the queue {queue} at {address}.")
    with contextlib.suppress(asyncio.CancelledError):
        await working
