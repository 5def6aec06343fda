"""Advances sessions in the background, and follows them from any process."""

import asyncio
import contextlib
import contextvars
import dataclasses
import itertools
import logging
import random
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import AgentError, SessionBusy, StoreError
from ..contracts.model import Delta
from ..contracts.result import Result
from ..contracts.store import Store
from ..log.state import State
from ..stores.nonblocking import off_loop
from ..threads import block_on, finish_at_exit, is_background_loop, running_loop
from . import inbox
from .runner import Runner
from .scheduler import Scheduler
from .schedules import may_advance
from .waits import describe_waits

POLL_SECONDS = 0.25  # for what other processes write
_POLLS_A_SWEEP = 8  # between looks for interrupted runs
_AT_ONCE = 200  # sessions that one process wakes
_IN_A_ROW = 20  # due sessions that it wakes before it asks again, as other workers take some too
_RETRIES, _RETRY_SECONDS = 150, 2  # while the store is locked or down
_FAULT_SECONDS = 60  # before a session that could not go on is tried again

_logger = logging.getLogger("minimal_agents")


class Worker:
    """Advances each session that it is told to wake on a task of this process."""

    def __init__(self) -> None:
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self.faults: dict[str, str] = {}  # why a run that is still open could not go on
        self.polled: set[str] = set()  # the sessions that only `poll` has asked for
        self.skipped: dict[str, float] = {}  # the sessions that `poll` passes over, and until when
        _workers.add(self)

    def wake(self, runner: Runner) -> None:
        """Have the session advanced. It is harmless if there is nothing to do."""
        self.polled.discard(runner.session)
        self.skipped.pop(runner.session, None)  # or a timer that its run now sets would be late
        task = self.tasks.get(runner.session)
        if not task or task.get_loop().is_closed():
            finish_at_exit(_stop_background_workers)
            self.faults.pop(runner.session, None)
            apart = contextvars.Context()  # it is no part of a run that the caller may be in
            self.tasks[runner.session] = asyncio.create_task(self._advance(runner), context=apart)

    async def close(self) -> None:
        """Let each step in flight finish, and leave the runs open."""
        tasks = [task for task in self.tasks.values() if task.get_loop() is running_loop()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _advance(self, runner: Runner) -> None:
        """After an outage of the store it goes on by itself, which answers no question."""
        session, failures = runner.session, 0
        try:
            while True:
                try:
                    if not await has_own_work(runner):
                        return
                    await runner.advance_as_worker()
                except SessionBusy:  # another process is advancing it, or only refusing a request
                    if session in self.polled:  # `poll` finds it again, if the other leaves it
                        return
                    await asyncio.sleep(POLL_SECONDS)
                except StoreError as error:
                    if (failures := failures + 1) > _RETRIES:
                        raise
                    _logger.warning("Session %s waits: %s", session, error)
                    await asyncio.sleep(_RETRY_SECONDS)
        except AgentError as error:
            self.faults[session] = str(error)
            _logger.error("Session %s stopped: %s", session, error)
        finally:
            del self.tasks[session]
            self.polled.discard(session)


async def has_own_work(runner: Runner) -> bool:
    """Whether the session has work that this process should do in the background."""
    return await runner.has_work() and not await _is_left_to_a_server(runner)


async def _is_left_to_a_server(runner: Runner) -> bool:
    """Whether this is a terminal's runner, and the session's next message was sent to a server.

    The terminal has other rules than the server. It starts the message only if its rules are the
    stricter ones, because the server then no longer continues the session.
    """
    if not runner.settings or runner.settings.get(inbox.SERVED):
        return False
    entries = await off_loop(runner.store.inbox, runner.session)
    message = inbox.next_message(await runner.refresh(), entries)
    if not (message and message.settings.get(inbox.SERVED)):
        return False
    ours, theirs = runner.settings, message.settings
    return inbox.keeps_rules(theirs, ours) or not inbox.keeps_rules(ours, theirs)


_workers = weakref.WeakSet[Worker]()


def _stop_background_workers() -> None:
    """The loop behind `agent.run` is on a daemon thread, so nothing else would wait for it."""
    for worker in list(_workers):
        if any(is_background_loop(task.get_loop()) for task in list(worker.tasks.values())):
            block_on(worker.close())


async def poll(
    store: Store,
    agent: str,
    open_session: Callable[[str], Runner],
    is_ours: Callable[[State], bool],
    wake: Callable[[Runner], Awaitable[None]],
    worker: Worker,
    settings: Mapping[str, Any] = {},
    start_slot: Callable[[Runner], Awaitable[None]] | None = None,
    takes_over: Callable[[Runner], Awaitable[bool]] | None = None,
) -> None:
    """Until cancelled, wake the agent's sessions that are due, have mail, or were interrupted.

    With `start_slot`, which is like `wake`, also run the schedules that have these `settings`.
    `takes_over` says whether to wake a session although its latest run is not ours.
    """

    async def may_wake(runner: Runner) -> bool:
        state = await runner.refresh()
        ours = is_ours(state) and may_advance(state.run.started, agent, settings)
        return ours or bool(takes_over and await takes_over(runner))

    scheduler = start_slot and Scheduler(store, agent, settings, open_session, start_slot)
    scheduling = asyncio.create_task(scheduler.run()) if scheduler else None
    try:
        await _Poller(store, agent, open_session, may_wake, wake, worker).run()
    finally:
        if scheduling:
            scheduling.cancel()
            await asyncio.wait([scheduling])


@dataclasses.dataclass
class _Poller:
    """Asks the store for sessions that have work and no writer, and wakes them."""

    store: Store
    agent: str
    open_session: Callable[[str], Runner]
    may_wake: Callable[[Runner], Awaitable[bool]]
    wake: Callable[[Runner], Awaitable[None]]
    worker: Worker

    async def run(self) -> None:
        warned = False
        for polls in itertools.count():
            try:
                more_are_due = await self._look(sweeps=polls % _POLLS_A_SWEEP == 0)
                warned = False
            except StoreError as error:
                if not warned:
                    _logger.warning("No session can be woken: %s", error)
                more_are_due, warned = False, True
            await asyncio.sleep(POLL_SECONDS / 10 if more_are_due else POLL_SECONDS)

    async def _look(self, sweeps: bool) -> bool:
        """Wake due sessions, and in a sweep interrupted ones. Return whether more may be due."""
        store, worker, now = self.store, self.worker, time.time()
        if len(worker.tasks) >= _AT_ONCE:  # it asks as soon as it has a place again
            return True
        worker.skipped = {id: until for id, until in worker.skipped.items() if until > now}
        limit = _AT_ONCE + len(worker.skipped)
        due = await off_loop(lambda: store.due(self.agent, now, limit, skip_held=True))
        interrupted = await off_loop(store.sessions, None, "interrupted") if sweeps else []
        random.shuffle(due)  # or all workers would race for the same session at each moment
        wakes_left = len(interrupted) + _IN_A_ROW
        for id in dict.fromkeys([*(info.id for info in interrupted), *due]):
            if id in worker.skipped or id in worker.tasks or len(worker.tasks) >= _AT_ONCE:
                continue
            try:
                if await self._try_to_wake(id):
                    wakes_left -= 1
            except AgentError as error:
                _logger.error("Session %s is left: %s", id, error)
                self._skip(id, _FAULT_SECONDS)
            if not wakes_left:
                return True
        return len(due) >= limit

    async def _try_to_wake(self, id: str) -> bool:
        if await off_loop(self.store.is_held, id):  # another worker has just taken it
            return False
        if not await self.may_wake(runner := self.open_session(id)):
            self._skip(id, _FAULT_SECONDS)
            return False
        worker = self.worker
        has_failed, was_woken = id in worker.faults, id in worker.tasks
        await self.wake(runner)
        if id not in worker.tasks:  # it was handed to another process
            self._skip(id, _RETRY_SECONDS)
        elif not was_woken:
            worker.polled.add(id)
            if has_failed:
                self._skip(id, _FAULT_SECONDS)
        return True

    def _skip(self, id: str, seconds: float) -> None:
        self.worker.skipped[id] = time.time() + seconds


async def follow(
    runner: Runner,
    after: int,
    deltas: Callable[[], Sequence[Delta]] = tuple,
    goes_on: Callable[[], bool | None] = lambda: None,
) -> AsyncGenerator[ev.Event | Delta | None]:
    """Yield stored, then live events and deltas until the session rests; None when idle.

    `deltas` gives those of replies in progress. If `goes_on` gives a bool, that decides the end.
    """
    live: asyncio.Queue[ev.Event | Delta] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def watch(item: ev.Event | Delta) -> None:
        if running_loop() is loop:
            live.put_nowait(item)
        else:
            loop.call_soon_threadsafe(live.put_nowait, item)

    async def is_busy() -> bool:
        if (decided := goes_on()) is not None:
            return decided
        has_work = await runner.has_work()
        return has_work or ((await runner.refresh()).seq > after and not runner.is_writing)

    runner.watchers.append(watch)
    earlier = deltas()
    try:
        stored = await off_loop(runner.store.read, runner.session, after)
        newer = [live.get_nowait() for _ in range(live.qsize())]  # they came during the read
        first = next((item.seq for item in newer if isinstance(item, ev.Event)), None)
        backlog = [*(e for e in stored if not first or e.seq < first), *earlier, *newer]
        while True:
            for item in backlog:
                if isinstance(item, ev.Event):
                    if item.seq != after + 1:
                        continue
                    after = item.seq
                yield item
            if live.empty() and not await is_busy() and live.empty():
                return
            backlog = []
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    backlog = [await live.get()]
            if not backlog or getattr(backlog[0], "seq", 0) > after + 1:
                backlog = [*await off_loop(runner.store.read, runner.session, after)]
            if not backlog:
                yield None
    finally:
        runner.watchers.remove(watch)


async def result_of(runner: Runner, started: int) -> Result | None:
    """Return how the run that began at event `started` has ended. It need not be the latest."""
    if (state := await runner.refresh()).run.started.seq == started:
        return runner.result(state)
    log = await off_loop(runner.store.read, runner.session)
    later = (e.seq for e in log[started:] if isinstance(e, ev.RunStarted | ev.Rewound))
    return runner.result(State().fold(log[: next(later, len(log) + 1) - 1], runner.session))


async def result_for(runner: Runner, key: str, advance: bool) -> Result:
    """Wait until the run that takes the message with this key rests, or an earlier run waits."""
    while True:
        if advance:
            with contextlib.suppress(SessionBusy):
                await runner.advance_as_worker()
        has_work, state = await runner.has_work(), await runner.checked_state()
        if taken := state.keys.get(key):
            result = await result_of(runner, taken[0])
            if result or state.run.started.seq != taken[0] or not state.is_open:
                return result or Result("failed", "The run was cut short.", runner.session)
        elif not (has_work or state.is_open):
            waiting = Result("waiting", describe_waits(state.run), runner.session)
            return runner.result(state) or waiting
        await asyncio.sleep(POLL_SECONDS / 5)
