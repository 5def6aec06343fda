"""Schedules: tasks that come back at the times of a cron expression. `scheduler.py` runs them.

A schedule is a timer in one inbox that belongs to no session. Each of its times is a *slot*, and
what became of a slot is logged in a session whose id is made of the name and that time.
"""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.store import Entry, Store
from ..log.state import State, digest
from ..stores.codec import as_stored
from .runner import Runner

INBOX = "\tschedules"  # a session's id is printable, so none can have this one
MISSED_UNTIL = "missed_until"  # the note that a missed slot's log has, with the end of the gap
MAX_SCHEDULES = 200  # in one store
MAX_TASK = 100_000  # characters
LONGEST_DELAY = 24 * 60  # minutes

_KEY = "scheduled slot "
# The settings that a worker chooses for itself. Any other must equal the schedule's.
_WORKERS_OWN = (
    *("model", "base_url", "calling", "context_window", "max_turns", "memory", "code"),
    *("menu", "chosen_menu", "strategy", "began_as", "served", "schedule"),
)


class Schedule(Struct, frozen=True, omit_defaults=True):
    name: str
    cron: str
    time_zone: str
    task: str
    max_delay: int  # minutes by which a slot may start late
    settings: dict[str, Any] = {}  # the command's flags: the agent folder, workspace and gates
    agent_name: str = ""  # or else the name of the agent in a program that runs it
    script: str = ""  # the text of a script, which runs in place of the task
    id: str = ""  # differs from that of an earlier schedule with this name
    last: float | None = None  # the latest slot that was started or missed
    last_run: float | None = None  # the latest slot that was started

    def slots(self, after: float) -> Iterator[float]:
        """Yield its times that come after this one, in order."""
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        for moment in CronSim(self.cron, datetime.fromtimestamp(after, ZoneInfo(self.time_zone))):
            if moment.timestamp() > after:  # in an hour that repeats, cronsim can go back
                yield (after := moment.timestamp())

    def session_of(self, slot: float) -> str:
        return f"{self.name}-{datetime.fromtimestamp(slot, UTC):%Y%m%dT%H%MZ}"

    def key_of(self, slot: float) -> str:
        """The idempotency key of a slot's run, whether it is started or logged as missed."""
        return _KEY + self.session_of(slot)

    def local(self, moment: float) -> str:
        from zoneinfo import ZoneInfo

        return f"{datetime.fromtimestamp(moment, ZoneInfo(self.time_zone)):%Y-%m-%d %H:%M %Z}"


class SlotInfo(Struct, frozen=True):
    time: float
    session: str
    status: str  # a session's status, "missed", or "deleted"
    text: str  # the answer, or why there is none


class ScheduleInfo(Struct, frozen=True):
    schedule: Schedule
    next: float | None  # it is in the past if that slot can still start
    last: SlotInfo | None
    missed_since: float | None  # slots from then on have passed, and no worker has logged that yet
    has_worker: bool


def worker_kind(agent_name: str, settings: Mapping[str, Any]) -> str:
    """Return a name that is equal only for the same agent, in the same places, with the same gates.

    Schedules are stored under it, and one worker of each kind holds the lease of that name.
    """
    kept = {
        key: sorted(value) if isinstance(value, list | tuple) else value
        for key, value in settings.items()
        if key not in _WORKERS_OWN
    }
    logged = as_stored(ev.Recorded("" if settings else agent_name, kept))
    return f"{INBOX} {digest(json.dumps([logged.name, logged.value], sort_keys=True))}"


def may_advance(started: ev.RunStarted, agent: str, settings: Mapping[str, Any]) -> bool:
    """A slot's run, and its background calls, go on only in the kind of worker that began it."""
    if not (started.key.startswith(_KEY) or "schedule" in started.settings):
        return True
    return worker_kind(started.agent, started.settings) == worker_kind(agent, settings)


def add_schedule(store: Store, schedule: Schedule) -> ScheduleInfo:
    """Check a schedule and store it. Its first slot is the next one from now."""
    _check(schedule)
    if (due := next(schedule.slots(time.time()), None)) is None:
        raise ConfigError(f"The cron expression {schedule.cron!r} names no time that will come.")
    if len(store.inbox(INBOX)) >= MAX_SCHEDULES:
        raise ConfigError(f"A store holds {MAX_SCHEDULES} schedules at most. Remove one first.")
    entry = entry_for(msgspec.structs.replace(schedule, id=uuid.uuid4().hex), due)
    store.post(INBOX, worker_kind(schedule.agent_name, schedule.settings), entry)
    for stored in store.inbox(INBOX):
        if schedule_in(stored).id == schedule_in(entry).id:
            return _info(store, stored)
    raise ConfigError(f"There is already a schedule {schedule.name!r}. To change it, remove it.")


def remove_schedule(store: Store, name: str) -> None:
    """Remove a schedule. Its sessions stay, and a run that has started goes on."""
    if all(entry.key != name for entry in store.inbox(INBOX)):
        raise ConfigError(f"There is no schedule {name!r}; `schedule list` shows those there are.")
    store.update_inbox(INBOX, [name], (), ())


def list_schedules(store: Store) -> list[ScheduleInfo]:
    """Return the store's schedules by name, each with its next time and last outcome."""
    return [_info(store, entry) for entry in sorted(store.inbox(INBOX), key=lambda e: e.key)]


def entry_for(schedule: Schedule, due: float | None) -> Entry:
    stored = as_stored(ev.Recorded(schedule.name, msgspec.to_builtins(schedule)))
    return Entry(schedule.name, "timer", due=due, value=stored.value)


def schedule_in(entry: Entry) -> Schedule:
    return msgspec.convert(entry.value, Schedule)


def _check(schedule: Schedule) -> None:
    from zoneinfo import available_timezones

    from cronsim import CronSim, CronSimError

    if not re.fullmatch(r"\w[\w.-]{0,63}", schedule.name):
        raise ConfigError(
            f"A schedule's name is up to 64 letters, digits, '.', '_' and '-', and begins with a "
            f"letter or digit. {schedule.name!r:.80} is not."
        )
    if not schedule.task.strip():
        raise ConfigError("The task is empty; say what you want done.")
    if len(schedule.task) + len(schedule.script) > MAX_TASK:
        raise ConfigError(f"A schedule's task or script may have {MAX_TASK:,} characters at most.")
    if not 1 <= schedule.max_delay <= LONGEST_DELAY:
        raise ConfigError(
            f"--max-delay is from 1 to {LONGEST_DELAY:,} minutes, not {schedule.max_delay}."
        )
    # "localtime" would be another zone on each machine.
    if schedule.time_zone not in (zones := available_timezones() - {"localtime"}):
        from difflib import get_close_matches

        wanted = schedule.time_zone.lower().replace(" ", "_")
        same = [zone for zone in sorted(zones) if f"/{zone.lower()}".endswith(f"/{wanted}")]
        near = same or get_close_matches(schedule.time_zone, zones, 1, 0.8)
        fix = f"Did you mean {near[0]}?" if near else "Write a name such as Europe/Berlin or UTC."
        raise ConfigError(f"There is no time zone {schedule.time_zone!r:.80}. {fix}")
    try:
        if (fields := len(schedule.cron.split())) != 5:
            raise CronSimError(f"It has {fields} field{'s' * (fields != 1)}")
        CronSim(schedule.cron, datetime.now(UTC))
    except (CronSimError, TypeError, ValueError, AssertionError) as error:
        cause = error if isinstance(error, CronSimError) else "It cannot be read"
        raise ConfigError(
            f"{schedule.cron!r:.80} is no cron expression. {cause}. Write minute, hour, day of "
            "month, month and day of week, in quotes, as in '30 9 * * MON-FRI'."
        ) from None


def _info(store: Store, entry: Entry) -> ScheduleInfo:
    schedule, due, missed_since = schedule_in(entry), entry.due, None
    if due is not None and due <= (too_late := time.time() - schedule.max_delay * 60):
        missed_since, due = due, next(schedule.slots(too_late), None)
    last = None if schedule.last is None else _slot_info(store, schedule, schedule.last)
    has_worker = store.is_held(worker_kind(schedule.agent_name, schedule.settings))
    return ScheduleInfo(schedule, due, last, missed_since, has_worker)


def _slot_info(store: Store, schedule: Schedule, slot: float) -> SlotInfo:
    session = schedule.session_of(slot)
    is_held, state = store.is_held(session), Runner(store, session).state()
    if ended := state.run.ended:
        return SlotInfo(slot, session, "missed" if _is_missed(state) else ended.status, ended.text)
    if state.is_open:
        return SlotInfo(slot, session, "running" if is_held else "interrupted", "")
    return SlotInfo(slot, session, "rewound" if state.seq else "deleted", "")


def _is_missed(state: State) -> bool:
    """Whether the slot was missed, and nobody has run it by hand since."""
    return MISSED_UNTIL in state.run.noted and not state.run.steps and not state.run.finished
