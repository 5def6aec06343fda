"""One session's log: its lease, its state, and the events that open and close its runs."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ..context.projection import shared_prefix
from ..contracts import events as ev
from ..contracts.errors import ConfigError, StoreError
from ..contracts.messages import Message
from ..contracts.result import Result
from ..contracts.store import Store
from ..log.state import State
from .driver import CANCELLED, Outcome
from .journal import Halted, Journal, Watcher
from .room import COMPACT_NOW


class SessionLog:
    def __init__(self, store: Store, session: str) -> None:
        self.store, self.session = store, session
        self.watchers: list[Watcher] = []
        self.open_journal: Callable[..., Journal] = Journal
        self._state = State()
        self.journal: Journal | None = None  # while this object is the writer
        self.lock = threading.RLock()

    def state(self) -> State:
        """The state, brought up to date with whatever other processes have written."""
        with self.lock:
            if not self.journal:
                self._catch_up()
            return self._state

    def _catch_up(self) -> None:
        known, self._state = self._state, State()  # if the fold fails, none of it is kept
        events = self.store.read(self.session, max(known.seq - 1, 0))
        deleted = known.seq and not (events and events.pop(0).time == known.time)
        if deleted or (known.seq and any(isinstance(event, ev.Rewound) for event in events)):
            known, events = State(), self.store.read(self.session)
        self._state = fold(known, events, self.session)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Journal]:
        """Hold the lease. What is added but not committed when the block fails is forgotten."""
        with self.lock, contextlib.ExitStack() as on_failure:
            self.store.acquire(self.session)
            on_failure.callback(self.store.release, self.session)
            journal = self.open_journal(self.store, self.session, self.state(), self.watchers)
            self.journal = journal
            on_failure.pop_all()
        try:
            with halts_explained(journal):
                yield journal
                journal.commit()
        except BaseException:
            self._state = State()
            raise
        finally:
            with self.lock:
                self.journal = None
                self.store.release(self.session)

    @contextlib.contextmanager
    def rewinding(self, to: int) -> Iterator[None]:
        """Hold the lease while the block undoes what it can, then take the conversation back."""
        with self.writing() as journal:
            yield
            journal.add(ev.Rewound(to))
            self._state = State()  # to be folded afresh

    def cancel(self) -> None:
        """End an unfinished run that nobody is advancing."""
        with self.writing() as journal:
            if journal.state.seq and not journal.state.run.finished:
                end_run(journal, CANCELLED)

    def fork(self, at: int | None, session: str) -> None:
        events = self.store.read(self.session)
        if not events:
            raise ConfigError(f"Session {self.session!r} is empty, so there is nothing to fork.")
        if at is not None and not 1 <= at <= len(events):
            raise ConfigError(
                f"Session {self.session!r} has events 1 to {len(events)}; cannot fork at {at}."
            )
        events = events[:at]
        with SessionLog(self.store, session).writing() as journal:
            if journal.state.seq:
                raise ConfigError(f"Session {session!r} already exists; choose another name.")
            for event in events:
                if isinstance(event, ev.ToolFinished) and event.artifact:
                    text = self.store.get_artifact(self.session, event.artifact)
                    self.store.put_artifact(session, event.artifact, text or "")
                journal.copy(event)
            journal.add(ev.Forked(self.session))


def fold(state: State, events: Sequence[ev.Event], session: str) -> State:
    for event in ev.without_rewound(events):
        try:
            state.apply(event)
        except (AssertionError, LookupError) as error:
            raise StoreError(
                f"The log of session {session!r} is damaged: event {event.seq} does not follow "
                "from those before it. Restore the store from a backup, or start a new session."
            ) from error
    return state


@contextlib.contextmanager
def halts_explained(journal: Journal) -> Iterator[None]:
    """Close the journal afterwards, and raise the error that halted it, if one did."""
    try:
        yield
    except Halted:
        assert journal.fault
        raise journal.fault from journal.fault.__cause__
    finally:
        journal.open = False


def start_run(journal: Journal, started: ev.RunStarted, history: list[Message] | None) -> None:
    run = journal.state.run
    if run.pending:
        raise ConfigError(
            f"Session {journal.session!r} is waiting for a person: {run.pending[0].question} "
            "Approve, deny or cancel that before you send more."
        )
    history = None if _carries_on(journal.state, history) else history
    journal.add(replace(started, history=history, step=str(int(run.started.step) + 1)))
    journal.commit()


def _carries_on(state: State, history: list[Message] | None) -> bool:
    """Whether the logged conversation is still what `agent.history` shows.

    A turn that gave no answer is not in the history. It stays in the conversation only if it
    started a tool, since the model must know what may have been done.
    """
    run = state.run
    ghost = state.seq and not run.finished and not any(s.started for s in run.steps.values())
    return history is None or (history == state.turns and not ghost)


def resume_run(journal: Journal, settings: dict[str, Any], answer: ev.HumanAnswered | None) -> None:
    """An answer goes to the question at its step or, with no step, to the first one."""
    run = journal.state.run
    waiting = [asked.step for asked in run.pending]
    if answer is not None and not waiting:
        raise ConfigError(f"Session {journal.session!r} is not waiting for an answer.")
    if answer is not None and answer.step and answer.step not in waiting:
        raise ConfigError(f"Step {answer.step} is not waiting; these are: {', '.join(waiting)}.")
    journal.add(ev.RunResumed(settings, step=run.started.step))
    if answer is not None:
        journal.add(replace(answer, step=answer.step or waiting[0]))


def ask_to_compact(journal: Journal) -> None:
    journal.add(ev.Noted(COMPACT_NOW, True))


def end_run(journal: Journal, outcome: Outcome) -> None:
    if journal.leaving and outcome.status == "cancelled":
        journal.commit()
        raise asyncio.CancelledError
    ended = ev.RunEnded(outcome.status, outcome.text, step=journal.state.run.started.step)
    if outcome.history is not None:
        keep = shared_prefix(journal.state.turns, outcome.history)
        ended = replace(ended, keep=keep, turn=outcome.history[keep:])
    journal.add(ended)
    journal.commit()


def result_of(state: State, session: str) -> Result | None:
    """How the latest run came out. None while it has not, as after a crash."""
    run = state.run
    if run.ended is None:
        return None
    return Result(
        run.ended.status,
        run.ended.text,
        session,
        run.tallies[run.started.step].usage,
        run.pending,
        thinking=run.notes.get("thinking", ""),
        skill=run.notes.get("skill", run.started.options.get("skill")),
    )
