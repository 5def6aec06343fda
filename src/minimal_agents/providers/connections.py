"""One pool of HTTP connections for each event loop, closed when that loop ends."""

import asyncio
import atexit
import contextlib
import os
from collections.abc import AsyncGenerator

import aiohttp

_Pool = tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]
_pools: dict[tuple[int, asyncio.AbstractEventLoop], _Pool] = {}  # a fork must not share sockets


async def session() -> aiohttp.ClientSession:
    key = os.getpid(), asyncio.get_running_loop()
    if key not in _pools:
        _drop_abandoned()
        client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        _pools[key] = client, _until_shutdown(key, client)
        await anext(_pools[key][1])
    return _pools[key][0]


async def _until_shutdown(
    key: tuple[int, asyncio.AbstractEventLoop], client: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    # A loop has no hook for its end, but `asyncio.run` closes its suspended generators.
    try:
        yield
    finally:
        _pools.pop(key, None)
        await client.close()


def _drop_abandoned() -> None:
    """On a loop that was closed by hand there is nothing to wait for, so one step closes all."""
    for (_, loop), (_, keeper) in list(_pools.items()):
        if loop.is_closed():
            with contextlib.suppress(StopIteration, RuntimeError):
                keeper.aclose().send(None)


@atexit.register
def _close_all() -> None:
    _drop_abandoned()
    for (pid, loop), (client, _) in list(_pools.items()):
        with contextlib.suppress(RuntimeError, TimeoutError):
            if pid == os.getpid() and loop.is_running():
                asyncio.run_coroutine_threadsafe(client.close(), loop).result(1)
            elif pid == os.getpid():
                loop.run_until_complete(client.close())
