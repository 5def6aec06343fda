"""Waits for a store to reach the disk."""

import asyncio
import time
import weakref

from ..contracts.store import Store
from ..threads import in_thread

_QUICK_SECONDS = 0.002
# How long each store's syncs have lately taken. The memory of a slow one fades.
_seconds: weakref.WeakKeyDictionary[Store, float] = weakref.WeakKeyDictionary()


async def sync(store: Store) -> None:
    """A trip to a thread costs more than a quick disk's sync, so only a slow disk gets one."""
    if _seconds.get(store, _QUICK_SECONDS) >= _QUICK_SECONDS:
        return await in_thread(_timed, store)
    await asyncio.sleep(0)  # other runs commit meanwhile, and one sync covers them all
    return _timed(store)


def _timed(store: Store) -> None:
    began = time.perf_counter()
    store.sync()
    _seconds[store] = max(time.perf_counter() - began, _seconds.get(store, 0) / 2)
