"""Tool calls that still run after a cancel or a time-out, because a thread cannot be killed.

While such a call runs, its effect may still land, so `reconcile` would prove nothing. The call
therefore holds a lease of its own, which any process can see and which ends with this process.
Its result is stored when it comes, and takes the place of running the call again.
"""

import asyncio
import contextlib
import os
import threading
import time
from typing import NamedTuple

import msgspec

from ..contracts import events as ev
from ..contracts.errors import StoreError
from ..contracts.text import clean
from ..contracts.tools import ToolResponse
from ..log.journal import Journal
from ..stores.nonblocking import off_loop
from ..threads import ThreadTracker
from ..tools.base import Tool
from ..tools.results import to_failure, to_response

MOST_FOR_A_TOOL = 64  # in one process; further calls of that tool are refused

running: dict[str, str] = {}  # the name of each abandoned call's tool, by its `attempt`

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)


class Late(NamedTuple):
    """What is known about a call that was cut short."""

    still_running: bool = False
    response: ToolResponse | None = None


async def abandon(
    journal: Journal, started: ev.ToolStarted, task: asyncio.Task[ToolResponse], work: ThreadTracker
) -> None:
    """Cancel a call as far as that is possible, and track whatever goes on running."""
    store, key, held = journal.store, started.attempt, list[str]()
    assert isinstance(work.owner, Tool)
    running[key] = work.owner.name

    def hold() -> None:
        store.acquire(_lease(key))
        held.append(_lease(key))

    def store_result() -> None:
        with contextlib.suppress(StoreError):
            response = _response(task, work)
            if response and store.read(journal.session, started.seq - 1):  # it is not deleted
                text = clean(msgspec.json.encode(response).decode())
                store.put_artifact(journal.session, _lease(key), text)
        for lease in held:
            store.release(lease)
        running.pop(key, None)

    def ended() -> None:
        if started.effect:
            threading.Thread(target=store_result, daemon=True).start()
        else:
            running.pop(key, None)

    work.begin()  # for the task
    task.add_done_callback(lambda _: work.end())
    task.cancel()
    work.begin()  # for the lease
    work.when_idle(ended)
    try:
        if started.effect:
            with contextlib.suppress(StoreError):  # then only this process knows of the call
                await off_loop(hold)
    finally:
        work.end()


async def look_up(journal: Journal, key: str, wait: float) -> Late:
    """Look for the call whose `attempt` is `key`, and wait up to `wait` seconds for its end."""
    store, deadline = journal.store, time.monotonic() + wait
    with journal.storing():
        while key in running or await off_loop(store.is_held, _lease(key)):
            if time.monotonic() >= deadline:
                return Late(still_running=True)
            await asyncio.sleep(0.02)
        text = await off_loop(store.get_artifact, journal.session, _lease(key))
    return Late(response=msgspec.json.decode(text, type=ToolResponse) if text else None)


def _lease(key: str) -> str:
    """Name a call's lease, and the artifact that holds its result."""
    return f"abandoned call {key}"


def _response(task: asyncio.Task[ToolResponse], work: ThreadTracker) -> ToolResponse | None:
    """Return the call's result, unless it left the outcome unknown."""
    if not task.cancelled() and not task.exception():
        response = task.result()
    elif work.outcome:
        value, error = work.outcome
        response = to_failure(error) if error else to_response(value)
    else:
        return None
    return None if (response.error_info or {}).get("cut_off") else response
