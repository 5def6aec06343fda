"""Deadlines for store operations, and calling a store without blocking the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..threads import in_thread

T = TypeVar("T")

DEADLINE_SECONDS = 10.0
_LONGEST_PAUSE = 0.1


class WouldWait(BaseException):
    """An operation inside `off_loop` has to wait, and has changed nothing.

    It is no `Exception`, so that the error handlers on its way let it pass.
    """


class _ThreadState(threading.local):
    may_wait = True


_thread = _ThreadState()


class Deadline:
    """The time that one operation may spend waiting. Create it before changing anything.

    Where waiting is not allowed, creating it raises `WouldWait`.
    """

    def __init__(self, seconds: float | None = None) -> None:
        if not _thread.may_wait:
            raise WouldWait
        self.seconds = DEADLINE_SECONDS if seconds is None else seconds
        self._start = time.monotonic()

    def remaining(self) -> float:
        return max(self._start + self.seconds - time.monotonic(), 0)

    def pause(self) -> bool:
        """Sleep before a retry, for longer as time passes. Return whether any time remains."""
        waited = time.monotonic() - self._start
        time.sleep(min(0.0005 + waited / 4, _LONGEST_PAUSE, self.remaining()))
        return self.remaining() > 0


def at_once(function: Callable[..., T], /, *args: Any) -> T:
    """Call a function that uses a store, or raise `WouldWait` if it would have to wait."""
    _thread.may_wait = False
    try:
        return function(*args)
    finally:
        _thread.may_wait = True


async def off_loop(function: Callable[..., T], /, *args: Any) -> T:
    """Call a function that uses a store: at once if it need not wait, and otherwise on a thread.

    The function may be called twice, so it must be one write, or any number of reads.
    A cancelled call first waits for its thread, so that no write arrives after it has ended.
    """
    try:
        return at_once(function, *args)
    except WouldWait:
        pass

    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def call() -> T:
        try:
            return function(*args)
        finally:
            loop.call_soon_threadsafe(ended.set)

    try:
        return await in_thread(call)
    except asyncio.CancelledError:
        while not ended.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await ended.wait()
        raise
