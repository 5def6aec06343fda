"""Starts the slots of schedules that are due, or logs them as missed.

Any number of workers may do so at once, and any may die at any point. What becomes of a slot is
decided by the first commit to its session. The schedule's timer is moved only afterwards, to where
that log says, so a worker that comes second finds the decision and only moves the timer.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import SessionBusy, StoreError
from ..contracts.store import Entry, Store
from ..log.state import State
from ..stores.nonblocking import off_loop
from ..threads import in_thread
from .commands import Start
from .runner import Runner
from .schedules import INBOX, MISSED_UNTIL, Schedule, entry_for, schedule_in, worker_kind

LOOK_SECONDS = 2.0
_MOST_COUNTED = 1000  # missed slots

_logger = logging.getLogger("minimal_agents")


class Scheduler:
    """Runs the schedules of one agent. `settings` are the command's, and empty in a program."""

    def __init__(
        self,
        store: Store,
        agent: str,
        settings: Mapping[str, Any],
        open_session: Callable[[str], Runner],
        wake: Callable[[Runner], Awaitable[None]],
    ) -> None:
        self._settings = dict(settings)
        self._store, self._agent, self._open, self._wake = store, agent, open_session, wake
        self._kind = worker_kind(agent, settings)
        self._has_lease = False
        self._faults: dict[str, str] = {}  # the latest of each schedule, so that it is said once

    async def run(self) -> None:
        """Until cancelled, start what is due."""
        try:
            while True:
                with contextlib.suppress(StoreError):  # `poll` reports an outage
                    await self._show_presence()
                    await self.start_due()
                await asyncio.sleep(LOOK_SECONDS)
        finally:
            if self._has_lease:
                await off_loop(self._store.release, self._kind)

    async def _show_presence(self) -> None:
        """Hold the lease that tells `schedule list` of a worker, unless another worker does."""

        def acquire() -> None:
            self._store.acquire(self._kind)
            self._has_lease = True

        if not await off_loop(self._store.is_held, self._kind):
            if self._has_lease:  # it ran out while this process was frozen or cut off
                await off_loop(self._store.release, self._kind)
                self._has_lease = False
            with contextlib.suppress(SessionBusy):
                await off_loop(acquire)

    async def start_due(self) -> None:
        if not await off_loop(self._store.due, self._kind, time.time(), 1):
            return
        for entry in await off_loop(self._store.inbox, INBOX):
            try:
                schedule = schedule_in(entry)
                if worker_kind(schedule.agent_name, schedule.settings) == self._kind:
                    await self._catch_up(entry)
                self._faults.pop(entry.key, None)
            except SessionBusy:  # another worker is at the same slot
                pass
            except Exception as error:  # the other schedules must still run
                if self._faults.get(entry.key) != str(error):
                    _logger.error("The schedule %s is held up: %s", entry.key, error)
                self._faults[entry.key] = str(error)

    async def _catch_up(self, entry: Entry) -> None:
        while (slot := entry.due) is not None and slot <= time.time():
            schedule = schedule_in(entry)
            runner = self._open(schedule.session_of(slot))
            if not (await runner.refresh()).seq:
                runner.settings = self._settings and self._settings | {"schedule": schedule.name}
                await self._decide(schedule, slot, runner)
            state = await runner.refresh()
            if self._has_yet_to_begin(state):  # before the timer moves, so that no crash loses it
                await self._wake(runner)
            until = state.notes.get(MISSED_UNTIL)
            schedule = replace(schedule, last=slot, last_run=schedule.last_run if until else slot)
            moved = entry_for(schedule, next(schedule.slots(until or slot), None))
            if not await off_loop(self._store.replace_entry, INBOX, entry, moved):
                return  # it was removed, or another worker has moved it
            entry = moved

    def _has_yet_to_begin(self, state: State) -> bool:
        began_as = state.run.started.settings.get("began_as")
        return state.is_open and not state.run.steps and began_as == self._settings.get("began_as")

    async def _decide(self, schedule: Schedule, slot: float, runner: Runner) -> None:
        """Make the first commit to a slot's session, unless another worker does so first."""
        until, why = _gap(schedule, slot, time.time()) or (slot, await self._overlap(schedule))
        if why:
            ending = [ev.Noted(MISSED_UNTIL, until), ev.RunEnded("cancelled", f"Missed. {why}")]
        else:
            try:
                await runner.submit(_start_of(schedule, slot))
                return
            except StoreError:
                raise
            except Exception as error:  # such as a system_prompt function that raises
                ending = [ev.RunEnded("failed", f"The run could not start: {error!r}")]
        await in_thread(self._log_unstarted, schedule, slot, runner, ending)

    async def _overlap(self, schedule: Schedule) -> str:
        """Say why no slot can start, if the schedule's last run has not ended."""
        if schedule.last_run is None:
            return ""
        last = Runner(self._store, schedule.session_of(schedule.last_run))
        state = await last.refresh()
        if state.run.started.key != schedule.key_of(schedule.last_run):
            return ""  # it was deleted, or a person has gone on with the conversation
        if state.is_open:
            return f"The run before it, {last.session}, has not ended."
        if state.run.is_waiting:
            what = "a person" if state.run.pending else "a signal or a time"
            return f"The run before it, {last.session}, still waits for {what}."
        return ""

    def _log_unstarted(
        self, schedule: Schedule, slot: float, runner: Runner, ending: list[ev.Event]
    ) -> None:
        """Log a run that ends before its first step. A person can still resume it."""
        start = _start_of(schedule, slot)
        started = ev.RunStarted(
            self._agent,
            start.text,
            settings=runner.settings,
            key=start.key,
            is_script=start.is_script,
        )
        with runner.writing() as journal:
            if journal.state.seq:
                return
            for event in (started, *ending):
                journal.add(replace(event, step="1"))
        _logger.warning("Session %s: %s", runner.session, getattr(ending[-1], "text", ""))


def _start_of(schedule: Schedule, slot: float) -> Start:
    """Return the command that starts a slot's run. With its key, a second one starts nothing."""
    text = schedule.script or schedule.task
    return Start(text, key=schedule.key_of(slot), is_script=bool(schedule.script))


def _gap(schedule: Schedule, slot: float, now: float) -> tuple[float, str] | None:
    """If it is too late for a slot, return the time up to which slots are missed, and why.

    Of several slots that are due, only the latest can start, and only within `max_delay`.
    """
    recent = schedule.slots(max(slot - 1, now - schedule.max_delay * 60))
    latest = max(itertools.takewhile(lambda moment: moment <= now, recent), default=None)
    if latest is not None and latest <= slot:
        return None
    until = int(now) if latest is None else latest - 1
    later = itertools.takewhile(lambda moment: moment <= until, schedule.slots(slot))
    why = f"It was due at {schedule.local(slot)}, and no worker came until {schedule.local(now)}."
    if count := len(list(itertools.islice(later, _MOST_COUNTED))):
        more = f"{count:,}{' or more' * (count == _MOST_COUNTED)} later slot{'s' * (count > 1)}"
        why += f" That also missed {more}."
    return until, why
