"""Writes a session's steps, and hands back the ones that are already written."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import AgentError, LogMismatch, StoreError
from ..contracts.messages import LLMResponse
from ..contracts.model import Delta, Model, Request
from ..contracts.store import Store
from ..contracts.tools import ToolContext, ToolResponse
from ..log.state import State, Step
from ..stores.codec import as_stored
from ..tools.base import Tool
from . import syncing

E = TypeVar("E", bound=ev.Event)
Watcher = Callable[[ev.Event | Delta], None]


class Suspended(BaseException):
    """A person is needed. Not an `Exception`, so that it passes through agents' own handlers."""


class Halted(BaseException):
    """No more steps can be taken: the store failed, the code differs, or the pass is over."""


class Journal:
    """Lives for one pass over a run. A `strict` one replays: it compares all and writes nothing."""

    def __init__(
        self,
        store: Store,
        session: str,
        state: State,
        watchers: Sequence[Watcher] = (),
        strict: bool = False,
    ) -> None:
        self.store, self.session, self.state, self.strict = store, session, state, strict
        self.visited: set[str] = set()
        self.open = True
        self.cancelled = False  # set from any thread; nothing new starts afterwards
        self.leaving = False  # cancelled only in this process: the run stays open
        self.fault: AgentError | None = None  # why it halted
        self._watchers = watchers
        self._unwritten: list[ev.Event] = []
        self._working: list[asyncio.Task[Any]] = []

    def add(self, event: E) -> E:
        """Fold an event into the state now, and write it at the next commit."""
        if not self.open:
            raise Halted
        if self.strict:
            if not self.state.run.finished:
                raise Suspended  # the run was cut short here
            self.mismatch(event.step, f"the log has nothing, but the agent wants {describe(event)}")
        stamped = replace(event, seq=self.state.seq + 1, time=round(time.time(), 4))
        return self.copy(as_stored(stamped))

    def copy(self, event: E) -> E:
        """Like `add`, for an event that is already in its stored form."""
        self.state.apply(event)
        self._unwritten.append(event)
        return event

    def commit(self) -> None:
        if not self.open:
            raise Halted
        events, self._unwritten = self._unwritten, []
        try:
            if events:
                self.write(events)
        except StoreError as error:
            self._halt(error)
        for event in events if self._watchers else ():
            self.tell(event)

    async def commit_durably(self) -> None:
        """Before an unsafe effect: not even a power cut may lose the fact that it began."""
        self.commit()
        if self.store.on_disk:
            with self.storing():
                await syncing.sync(self.store)

    def leave(self) -> None:
        if not self.cancelled:
            self.cancelled = self.leaving = True

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise asyncio.CancelledError

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A `KeyboardInterrupt` from a user's code cancels the run, and spares the event loop."""
        try:
            yield
        except KeyboardInterrupt:
            self.cancelled = True
            raise asyncio.CancelledError from None

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self._halt(error)

    def _halt(self, fault: AgentError) -> NoReturn:
        self.open, self.fault = False, self.fault or fault
        raise Halted

    # Every contact with the world passes through these three, so that a test can stand in for it.

    def write(self, events: list[ev.Event]) -> None:
        self.store.append(self.session, events)

    async def respond(self, key: str, model: Model, request: Request) -> LLMResponse:
        with self.interruptible():
            return await model.respond(request, lambda delta: self.tell(replace(delta, step=key)))

    async def execute(
        self, key: str, tool: Tool, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResponse:
        with self.interruptible():
            return await tool.execute_call(arguments, context)

    def tell(self, event: ev.Event | Delta) -> None:
        for watcher in list(self._watchers):
            try:
                watcher(event)
            except Exception:
                logging.getLogger("minimal_agents").exception("A watcher failed; the run goes on")

    def recall(self, wanted: ev.Event) -> Step | None:
        """The logged step with this key, which must be the step that is wanted. None if new."""
        if not self.open:
            raise Halted
        self.visited.add(wanted.step)
        step = self.state.run.steps.get(wanted.step)
        if step and not isinstance(step.opened, ev.LimitReached):
            logged, wanted = step.opened, as_stored(wanted)
            if _identity(logged) != _identity(wanted):
                detail = f"the log has {describe(logged)}, but the agent wants {describe(wanted)}"
                self.mismatch(wanted.step, detail)
        return step

    def mismatch(self, step: str, detail: str) -> NoReturn:
        advice = (
            " Nothing was run. Agent code may depend only on its input and its steps' results, not "
            "on the time, on threads, or on what it left in `self`. "
            "Restore the code that wrote this log, or cancel the run and start again."
        )
        message = f"Session {self.session!r} differs from its log at step {step}: {detail}."
        self._halt(LogMismatch(message if self.strict else message + advice, step))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Marks a step in flight, whichever task it is on."""
        task = asyncio.current_task()
        assert task
        self._working.append(task)
        try:
            yield
        finally:
            self._working.remove(task)

    async def settle(self, cancel: bool) -> None:
        """Let the steps in flight finish, or cancel them, before the pass ends."""
        for task in set(self._working) if cancel else ():
            task.cancel()
        while self._working:
            await asyncio.sleep(0.005)


def _identity(event: ev.Event) -> object:
    """What must be equal on resume. Prompts need not, or rewording one would strand approvals."""
    match event:
        case ev.ToolProposed():
            return event.type, event.tool, event.arguments
        case ev.Recorded():
            return event.type, event.name
    return event.type


def describe(event: ev.Event) -> str:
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
        case ev.LimitReached():
            return f"a stop at {event.reason}"
    return event.type.replace("_", " ")
