"""The journal: appends a session's events, and looks up the steps that are already logged."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import AgentError, LogMismatch, StoreError
from ..contracts.model import Delta
from ..contracts.store import Entry, Store
from ..stores import group_commit
from ..stores.codec import as_stored
from ..stores.nonblocking import off_loop
from ..threads import in_thread
from .state import State, Step

E = TypeVar("E", bound=ev.Event)
Watcher = Callable[[ev.Event | Delta], None]

_QUICK_SYNC_SECONDS = 0.002
_sync_seconds: weakref.WeakKeyDictionary[Store, float] = weakref.WeakKeyDictionary()


class Suspended(BaseException):
    """The run has to wait. It is no `Exception`, so agents' own handlers let it pass."""


class Halted(BaseException):
    """No step can be taken: the store failed, the code differs from the log, or it is closed."""


class Journal:
    """The only writer of events. It lives for as long as the session's lease is held."""

    replaying = False
    _advice = (
        " Nothing was run. Agent code may depend only on its input and its steps' results, not on "
        "the time, on threads, or on what it left in `self`. "
        "Restore the code that wrote this log, or cancel the run and start again."
    )

    def __init__(
        self, store: Store, session: str, state: State, watchers: Sequence[Watcher] = ()
    ) -> None:
        self.store, self.session, self.state = store, session, state
        self.open = True
        self._fault: AgentError | None = None  # why it halted
        self._visited: set[str] = set()
        self._watchers = watchers
        self.committed = state.seq  # the last event that is in the store
        self.has_mail, self._looked = False, time.monotonic()  # as of the latest commit
        self._unwritten: list[ev.Event] = []
        self._artifacts: dict[str, str] = {}
        self._committing = asyncio.Lock()
        self._commits = 0  # how many commits are running or waiting for the lock
        self._only_writer: asyncio.Task[object] | None = None

    def add(self, event: E) -> E:
        """Apply an event to the state now, and write it at the next commit."""
        if not self.open or (self._only_writer and self._only_writer is not asyncio.current_task()):
            raise Halted
        event = as_stored(replace(event, seq=self.state.seq + 1, time=round(time.time(), 4)))
        self.state.apply(event)
        self._unwritten.append(event)
        return event

    def restrict_to(self, task: asyncio.Task[object]) -> None:
        """Let no other task add events from now on."""
        self._only_writer = task

    def annotate(self, event: ev.Event) -> None:
        """Like `add`, for an event that opens no step. A replay ignores it."""
        self.add(event)

    def copy(self, events: Sequence[ev.Event]) -> None:
        """Begin an empty log with the events of another."""
        self.state.fold(events, self.session)
        self._unwritten += events

    def add_artifact(self, name: str, text: str) -> None:
        """Store a text with the next commit, before the event that names it."""
        self._artifacts[name] = text

    async def commit(self) -> None:
        """Write the added events, so that they survive the death of this process.

        Any wait for the store happens on a thread. A cancel takes effect only after the write.
        """
        self._commits += 1
        try:
            async with self._committing:
                await self._commit_unwritten()
        finally:
            self._commits -= 1

    async def _commit_unwritten(self) -> None:
        events, artifacts = self._take_unwritten()
        try:
            if events and not artifacts and (group := group_commit.group_for(self.store)):
                await self._write_in_group(group, events)
            elif events:
                await off_loop(self._write, events, artifacts)
        finally:
            self._after_write(events)

    def flush(self) -> None:
        """Like `commit`, for code that may block."""
        events, artifacts = self._take_unwritten()
        if events:
            self._write(events, artifacts)
        self._after_write(events)

    @property
    def is_committing(self) -> bool:
        return self._commits > 0

    def _take_unwritten(self) -> tuple[list[ev.Event], dict[str, str]]:
        if not self.open:
            raise Halted
        taken, self._unwritten, self._artifacts = (self._unwritten, self._artifacts), [], {}
        return taken

    def _write(self, events: list[ev.Event], artifacts: dict[str, str]) -> None:
        try:
            for name, text in artifacts.items():
                self.store.put_artifact(self.session, name, text)
            self._written(events, self.store.append(self.session, events))
        except StoreError as error:
            self.open, self._fault = False, self._fault or error

    async def _write_in_group(self, group: group_commit.Group, events: list[ev.Event]) -> None:
        try:
            await group.append(self.session, events)
        finally:  # also after a cancel
            if self.session in group.stored:
                self._written(events, group.stored[self.session])
            else:
                await off_loop(self._write, events, {})

    def _written(self, events: list[ev.Event], has_mail: bool) -> None:
        self.has_mail, self.committed, self._looked = has_mail, events[-1].seq, time.monotonic()

    def _after_write(self, events: list[ev.Event]) -> None:
        if not self.open:
            raise Halted
        for event in events if self._watchers else ():
            self.notify(event)

    async def commit_durably(self) -> None:
        """Commit and sync, so that not even a power cut loses the start of an unsafe call."""
        await self.commit()
        if self.store.on_disk:
            with self.storing():
                await _sync(self.store)

    @property
    def may_have_mail(self) -> bool:
        """Whether the inbox is worth reading. Each commit says so, which saves most reads."""
        return not self.replaying and (self.has_mail or time.monotonic() - self._looked > 0.05)

    async def inbox(self) -> list[Entry]:
        """Return the entries of the session's inbox that are not in the log yet."""
        with self.storing():
            entries = await off_loop(self.store.inbox, self.session)
        state = self.state
        return [e for e in entries if e.key not in state.keys and e.owner in (None, state.metadata)]

    def notify(self, event: ev.Event | Delta) -> None:
        for watcher in list(self._watchers):
            try:
                watcher(event)
            except Exception:
                logging.getLogger("minimal_agents").exception("A watcher failed; the run goes on")

    def look_up(self, wanted: ev.Event) -> Step | None:
        """Return the logged step with this event's key, or None if the step is new.

        If the log has a different step there, the agent's code has changed and the journal halts.
        """
        if not self.open:
            raise Halted
        self._visited.add(wanted.step)
        step = self.state.run.steps.get(wanted.step)
        if step and not isinstance(step.opened, ev.LimitReached):
            logged, wanted = step.opened, as_stored(wanted)
            if _identity(logged) != _identity(wanted):
                detail = f"the log has {describe(logged)}, but the agent wants {describe(wanted)}"
                self.mismatch(wanted.step, detail)
        return step

    def check_nothing_skipped(self) -> None:
        """Halt if the agent's code has ended without asking for a step that the log has."""
        steps = self.state.run.steps
        for key, step in steps.items():
            # The steps inside a finished call are not asked for again.
            outer = (steps[k].ended for k in ev.lineage(key)[1:] if k in steps)
            if key not in self._visited and not (any(outer) or ev.is_named(key)):
                self.mismatch(key, f"the log has {describe(step.opened)}, but the agent has ended")

    def mismatch(self, step: str, detail: str) -> NoReturn:
        message = f"Session {self.session!r} differs from its log at step {step}: {detail}."
        self._halt(LogMismatch(message + self._advice, step))

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Halt if the store fails in this block."""
        try:
            yield
        except StoreError as error:
            self._halt(error)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Close the journal after this block, and turn `Halted` into the error that caused it."""
        try:
            yield
        except Halted:
            assert self._fault
            raise self._fault from self._fault.__cause__
        finally:
            self.open = False

    def _halt(self, fault: AgentError) -> NoReturn:
        self.open, self._fault = False, self._fault or fault
        raise Halted


async def _sync(store: Store) -> None:
    """Sync a slow disk on a thread. For a quick disk, the thread would cost more than the sync."""

    def timed() -> None:
        began = time.perf_counter()
        store.sync()
        _sync_seconds[store] = max(time.perf_counter() - began, _sync_seconds.get(store, 0) / 2)

    if _sync_seconds.get(store, _QUICK_SYNC_SECONDS) >= _QUICK_SYNC_SECONDS:
        return await in_thread(timed)
    return timed()


class ReplayJournal(Journal):
    """A journal that writes nothing. A step that the log lacks is a mismatch."""

    replaying = True
    _advice = ""

    def add(self, event: ev.Event) -> NoReturn:
        if not self.open:
            raise Halted
        if not self.state.run.finished:
            raise Suspended  # the logged run stopped here
        self.mismatch(event.step, f"the log has nothing, but the agent wants {describe(event)}")

    def annotate(self, event: ev.Event) -> None:
        pass

    def look_up(self, wanted: ev.Event) -> Step:
        return super().look_up(wanted) or self.add(wanted)


def _identity(event: ev.Event) -> object:
    """What must be equal on resume. Prompts may differ, so rewording one strands no approval."""
    match event:
        case ev.ToolProposed():
            return event.type, event.tool, event.arguments
        case ev.Recorded():
            return event.type, event.name
        case ev.WaitStarted():
            return event.type, event.signal
    return event.type


def describe(event: ev.Event) -> str:
    """Name the step that an event opens, for an error message."""
    match event:
        case ev.ToolProposed():
            return f"a call of {event.tool} with {event.arguments!r:.300}"
        case ev.Recorded():
            return f"the recorded value {event.name!r}"
        case ev.ScopeOpened():
            return f"the scope {event.name!r}"
        case ev.ModelAsked():
            return "a model call"
        case ev.HumanAsked():
            return "a question for a person"
        case ev.WaitStarted():
            return f"a wait for {event.signal!r}" if event.signal else "a sleep"
        case ev.LimitReached():
            return f"a stop at {event.reason}"
    return event.type.replace("_", " ")
