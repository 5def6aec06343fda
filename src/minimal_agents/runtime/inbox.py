"""The inbox: what any process may send to a session, and what its runner does with that.

An entry is moved into the log with its key, and only afterwards removed. An entry whose key is in
the log is ignored, so each one is taken exactly once, wherever a process dies.
"""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.store import Entry, Store
from ..contracts.text import NOT_FROM_USER, clean
from ..log.journal import Journal
from ..log.state import State, start_key
from ..stores.codec import as_stored, encode
from ..stores.nonblocking import off_loop
from ..tools.results import to_plain

MAX_ENTRIES = 1000  # for one session
MAX_SIGNAL = 1_000_000  # characters of JSON
SERVED = "served"  # the setting that marks the runs and messages of `minimal-agents serve`
_RESTRICTIONS = ("deny", "ask", "hide")


def keeps_rules(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether the settings of one command have all the restrictions of another's."""
    keeps = all({*theirs.get(key, ())} <= {*ours.get(key, ())} for key in _RESTRICTIONS)
    return keeps and (theirs.get("mode") != "read-only" or ours.get("mode") == "read-only")


def untaken(state: State, entries: Sequence[Entry]) -> list[ev.RunStarted]:
    """Return the messages in the inbox that are not in the log yet."""
    return [entry.started for entry in entries if entry.started and entry.key not in state.keys]


def message(started: ev.RunStarted, steer: bool) -> Entry:
    started = as_stored(replace(started, key=started.key or uuid.uuid4().hex))
    return Entry(start_key(started.key), "steer" if steer else "queue", started=started)


def notify(store: Store, session: str, state: State, text: str, key: str) -> None:
    """Leave a notice that the model reads before its next call. It starts no run."""
    agent, metadata = state.run.started.agent, state.metadata
    said = f"{NOT_FROM_USER} {text}"
    started = ev.RunStarted(agent, said, key=f"notice {key}", metadata=metadata, notice=ev.Notice())
    if store.read(session, state.run.started.seq - 1):  # it is not deleted
        entry = Entry(start_key(started.key), "notice", started=as_stored(started))
        store.post(session, agent, entry)
        if not store.is_held(session):
            store.update_inbox(session, (), [entry.key], ())


def signal(name: str, value: Any, key: str, metadata: dict[str, Any] | None) -> Entry:
    if not (isinstance(name, str) and name):
        raise ConfigError(f"A signal's name is text, not {name!r:.80}.")
    stored = as_stored(ev.Recorded(name, to_plain(value)))
    if len(encode(stored)) > MAX_SIGNAL:
        raise ConfigError(f"A signal may have {MAX_SIGNAL:,} characters of JSON. Send a reference.")
    key = f"signal {json.dumps([stored.name, clean(key) or uuid.uuid4().hex])}"
    return Entry(
        key, "signal", time.time(), name=stored.name, value=stored.value, metadata=metadata
    )


def cancel(state: State) -> Entry:
    return Entry(f"cancel {state.seq}", "cancel", seen=state.seq)


async def post(store: Store, session: str, agent: str, entry: Entry) -> None:
    entries = await off_loop(store.inbox, session)
    for earlier in (other.started for other in entries if other.key == entry.key):
        if earlier and entry.started and earlier.input != entry.started.input:
            raise ConfigError(f"The idempotency key {earlier.key!r} was used for another input.")
    if len(entries) >= MAX_ENTRIES:
        raise SessionBusy(
            f"Session {session!r} has {MAX_ENTRIES:,} messages and signals that no run has taken. "
            "Let its run go on, or delete it."
        )
    await off_loop(store.post, session, agent, entry)


def is_cancelled(state: State, entries: Sequence[Entry]) -> bool:
    """Whether a cancel was sent for the latest run, and not before its last cancel."""
    run = state.run
    since = max(run.started.seq, run.cancelled_at + 1)
    return not run.finished and any(e.kind == "cancel" and e.seen >= since for e in entries)


def next_message(state: State, entries: Sequence[Entry]) -> ev.RunStarted | None:
    """Return the message that starts the next run, if one can start now.

    A steering message that came too late for its run is one too.
    """
    if state.is_open or state.run.is_waiting:
        return None
    new = (e for e in entries if e.kind != "notice" and e.key not in state.keys)
    return next((e.started for e in new if e.started), None)


def wakes(state: State, entries: Sequence[Entry]) -> bool:
    """Whether a waiting run can go on: its timer is due, or something has come for it."""
    run = state.run
    if not (run.ended and run.ended.status == "waiting"):
        return False
    if run.wake_time is not None and run.wake_time <= time.time():
        return True
    return any(_is_awaited(state, entry) for entry in entries if entry.key not in state.keys)


def has_work(state: State, entries: Sequence[Entry]) -> bool:
    """Whether `Runner.advance` has anything to do."""
    now = time.time()
    due = any(e.due is not None and e.due <= now and e.kind != "notice" for e in entries)
    return state.is_open or due or wakes(state, entries) or bool(next_message(state, entries))


def _is_awaited(state: State, entry: Entry) -> bool:
    run = state.run
    if entry.owner not in (None, state.metadata):
        return False
    if entry.kind == "signal":
        return any(wait.signal == entry.name for wait in run.waits)
    # A steering message withdraws the question about a model's call that has not started.
    steps = (run.steps[asked.step] for asked in run.pending if run.is_agents_own(asked.step))
    calls = (step.opened for step in steps if not step.started)
    return entry.kind == "steer" and any(getattr(c, "slot", None) is not None for c in calls)


async def set_timer(journal: Journal, agent: str) -> None:
    """Do this before the end of a waiting run is committed, so that no crash loses its timer."""
    if (due := journal.state.run.wake_time) is not None:
        with journal.storing():
            timer = Entry(f"timer {due}", "timer", due=max(due, 1.0))
            await off_loop(journal.store.post, journal.session, agent, timer)


def unpark(store: Store, session: str, entries: Sequence[Entry]) -> None:
    """Do this before a waiting run changes, so that no crash leaves its queue with no worker."""
    if parked := [entry.key for entry in entries if entry.started and entry.due is None]:
        store.update_inbox(session, (), (), parked)


async def tidy(store: Store, session: str, state: State) -> bool:
    """Remove the entries that are used up, and park those that nothing can be done with yet.

    Return whether any other is left.
    """
    entries = await off_loop(store.inbox, session)
    remove, park, accepted = list[str](), list[str](), (None, owner(state, entries))
    for entry in entries:
        if entry.kind == "timer":
            remove += [] if entry.key == f"timer {state.run.wake_time}" else [entry.key]
        elif entry.kind == "cancel":
            remove += [] if is_cancelled(state, [entry]) else [entry.key]
        elif entry.key in state.keys or entry.owner not in accepted:
            remove.append(entry.key)
        elif entry.due == 0 and not (state.is_open or wakes(state, [entry])):
            park += [] if next_message(state, [entry]) else [entry.key]
    if remove or park:
        await off_loop(store.update_inbox, session, remove, park, ())
    return any(entry.due == 0 and entry.key not in (*remove, *park) for entry in entries)


def owner(state: State, entries: Sequence[Entry]) -> dict[str, Any] | None:
    """Return the session's metadata. Before its first run, take it from the inbox."""
    named = (entry.owner for entry in entries if entry.owner is not None)
    return state.metadata if state.seq else next(named, None)
