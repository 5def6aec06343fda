"""A named conversation in a store."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, cast, get_args, overload

from msgspec.structs import replace
from typing_extensions import TypeForm

from ..contracts import events as ev
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.messages import NOTICE, Message, Usage
from ..contracts.model import Delta
from ..contracts.result import Output_co, Result
from ..contracts.store import Store
from ..log import views
from ..log.journal import Watcher
from ..log.state import State
from ..log.variables import COMPACT
from ..runtime import worker
from ..runtime.answers import Answer
from ..runtime.branches import fork
from ..runtime.commands import Command, Resume, Start
from ..runtime.inbox import SERVED
from ..runtime.replay import replay
from ..runtime.runner import Advanced, Runner
from ..runtime.scope import AgentSpec
from ..runtime.worker import Worker
from ..tools.results import to_response

if TYPE_CHECKING:  # it is imported on first use, because it loads the file tools
    from .rewind import RewindReport

T = TypeVar("T")
Observer = Callable[[str, ev.Event | Delta], None]  # a watcher that also gets the session's id
WhenBusy = Literal["refuse", "steer", "queue"]


class Agent(Protocol):
    """What a session needs of its agent."""

    name: str
    _observers: list[Observer]
    _worker: Worker

    def session(self, id: str | None = None) -> "Session": ...

    def _spec(self, options: Mapping[str, Any], metadata: Mapping[str, Any]) -> AgentSpec: ...

    def _update_history(self, session: "Session", advanced: Advanced | None = None) -> None: ...


class Session(Generic[Output_co]):
    """A conversation whose every step is stored. Get one from `agent.session(id)`.

    `session.id` is its id. Any process can open the same id and go on with it. One process at a
    time may write to it.
    """

    def __init__(self, agent: Agent, id: str, store: Store) -> None:
        self.id = id
        self._agent = agent
        self._runner = Runner(store, id, agent._spec)
        self._runner.wake = partial(_wake, agent)
        self._runner.watchers += [partial(observer, id) for observer in agent._observers]

    @overload
    async def send(self, text: str, *, output_type: TypeForm[T], **options: Any) -> Result[T]: ...
    @overload
    async def send(
        self, text: str, *, output_type: Mapping[str, Any], **options: Any
    ) -> Result: ...
    @overload
    async def send(
        self, text: str, *, when_busy: WhenBusy = ..., idempotency_key: str = ..., **options: Any
    ) -> Result[Output_co]: ...
    async def send(
        self,
        text: str,
        *,
        when_busy: WhenBusy = "refuse",
        idempotency_key: str = "",
        **options: Any,
    ) -> Result:
        """Start a run, and return when it ends or waits.

        If a run is under way, `when_busy="steer"` gives the message to its model, and `"queue"`
        starts the next run with it. A message is taken once, however often its key is sent.
        The options are `skill`, `skill_args`, `output_type`, `images`, and those of the model.
        """
        start = Start(text, options, idempotency_key, previous="interrupted")
        if is_posted(when_busy):
            key = await self._runner.post(start, when_busy == "steer")
        elif idempotency_key and await self._runner.has_taken(start):
            key = start.stored_key
        else:
            return await self._advance(start)
        return await worker.result_for(self._runner, key, advance=True)

    async def start(
        self,
        text: str,
        *,
        when_busy: WhenBusy = "refuse",
        idempotency_key: str = "",
        **options: Any,
    ) -> None:
        """Like `send`, but return once the message is stored.

        A task of this process goes on with it. If the process ends, any `agent.work()` does.
        """
        try:
            await submit(self._runner, Start(text, options, idempotency_key), when_busy)
        except asyncio.CancelledError:  # the message may be stored all the same
            self._agent._worker.wake(self._runner)
            raise
        self._agent._worker.wake(self._runner)

    async def follow(self, after: int = 0) -> AsyncIterator[ev.AnyEvent | Delta]:
        """Yield the events after number `after`, from any process, until the run ends or waits.

        The model's deltas come too if this process is the one that advances the run.
        """
        async with contextlib.aclosing(worker.follow(self._runner, after)) as items:
            checked = False
            async for item in items:
                if item is not None:
                    if not checked:  # the session may have been begun with other metadata
                        await self._runner.checked_state()
                        checked = True
                    yield without_held_text(item)

    async def signal(
        self, name: str, value: Any = None, *, idempotency_key: str = ""
    ) -> Result[Output_co] | None:
        """Send a signal, and go on with a run that waits for it. One that comes early is kept.

        Return the session's `result` afterwards, which is None while a run is under way.
        """
        runner = self._runner
        for call in await runner.post_signal(self._agent.name, name, value, idempotency_key):
            await runner.wake(call, False)
        with contextlib.suppress(SessionBusy):
            if not (await runner.refresh()).is_open:
                await runner.advance_as_worker()
        if await runner.has_work():  # another writer has it, and may leave without the signal
            self._agent._worker.wake(runner)
        return runner.result(await runner.refresh())

    async def stream(self, text: str, **options: Any) -> AsyncIterator[ev.AnyEvent | Delta]:
        """Like `send`, yielding events and the model's deltas. The last event is `run_ended`."""
        queue: asyncio.Queue[ev.Event | Delta | None] = asyncio.Queue()
        with self.watch(queue.put_nowait):
            sending = asyncio.ensure_future(self.send(text, **options))
            sending.add_done_callback(lambda _: queue.put_nowait(None))
            try:
                while (event := await queue.get()) is not None:
                    yield without_held_text(event)
            finally:
                if sending.cancel():  # the reader has left early
                    self._runner.interrupt()
                await asyncio.wait([sending])
            sending.result()

    async def resume(self) -> Result[Output_co]:
        """Go on with a run that crashed, failed or was cancelled. It approves nothing."""
        return await self._advance(Resume())

    async def approve(
        self,
        step: str | None = None,
        *,
        answer: str = "",
        seq: int | None = None,
        arguments: Mapping[str, Any] | None = None,
        by: str = "",
    ) -> Result[Output_co]:
        """Say yes to a pending question, and go on.

        Name the question by its `seq`, so that an answer that comes late or twice is refused. With
        only a `step` it answers whatever waits there now, and with neither, the first question.
        `arguments` change some of the call's. The model is told of them, and of `answer`.
        """
        return await self._advance(Resume(Answer(True, answer, seq, step, None, arguments, by)))

    async def deny(
        self, reason: str = "", *, step: str | None = None, seq: int | None = None, by: str = ""
    ) -> Result[Output_co]:
        """Say no to a pending question, named as for `approve`. The model is given the reason."""
        return await self._advance(Resume(Answer(False, reason, seq, step, by=by)))

    async def resolve(
        self, result: Any, *, seq: int | None = None, by: str = ""
    ) -> Result[Output_co]:
        """Answer a question about an unknown outcome: the call happened, and returned `result`."""
        return await self._advance(
            Resume(Answer(False, seq=seq, result=to_response(result), by=by))
        )

    def cancel(self) -> None:
        """Stop the run, or withdraw its questions, from any process. The session can continue."""
        self._own_runner().cancel()

    def fork(self, at: int | None = None, *, id: str | None = None) -> "Session[Output_co]":
        """Copy the events up to number `at` into a new session. No unused approval is copied."""
        branch = self._agent.session(id)
        fork(self._own_runner(), at, branch.id)
        return branch

    def rewind(self, to: int | None = None, *, dry_run: bool = False) -> "RewindReport":
        """Take the files and the conversation back to event `to`, or to before the last message.

        With `dry_run` nothing changes, and the report says what would.
        """
        from .rewind import rewind

        report = rewind(self._own_runner(), to, dry_run)
        if not dry_run:
            self._agent._update_history(self)
        return report

    async def replay(self) -> None:
        """Compare the agent's code with the log, and raise `LogMismatch` where they differ.

        No model is called and no tool runs.
        """
        await self._runner.checked_state()
        await replay(self._runner)

    def events(self, after: int = 0) -> list[ev.AnyEvent]:
        """Return the stored events whose number is greater than `after`."""
        events = self._runner.store.read(self.id, after)
        self._own_runner()  # after the read, since the session may have begun meanwhile
        return cast(list[ev.AnyEvent], events)

    def messages(self) -> list[Message]:
        """Return the chat history: what the user said and the answers, without the tool calls."""
        state = self._state()
        unanswered = state.run.started.seq and not state.run.finished
        messages = (*state.turns.messages, *(state.run.inputs if unanswered else ()))
        return [message for message in messages if message.origin != NOTICE]

    def runs(self) -> list[views.RunView]:
        """Return each run with its steps, without what was rewound."""
        return views.runs(self.events())

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The metadata that the session was begun with, or will be begun with."""
        state = self._state()
        return copy.deepcopy(state.metadata if state.seq else self._runner.metadata or {})

    @property
    def usage(self) -> Usage:
        """The tokens and cost of all of its runs, also of those that were rewound."""
        return self._state().spent

    @contextlib.contextmanager
    def watch(self, watcher: Callable[[ev.AnyEvent | Delta], object]) -> Iterator[None]:
        """Within the block, call `watcher` with each event once it is stored, and each delta."""
        self._runner.watchers.append(cast(Watcher, watcher))
        try:
            yield
        finally:
            self._runner.watchers.remove(cast(Watcher, watcher))

    @property
    def result(self) -> Result[Output_co] | None:
        """How the latest run ended. It is None before the first, during one, and after a crash."""
        return self._runner.result(self._state())

    def compact(self) -> None:
        """Have the conversation summarised before the next request, whatever its size."""
        with self._own_runner().writing() as journal:
            self._runner.require(journal.state)
            journal.add(ev.Noted(COMPACT, True))

    def delete(self) -> None:
        """Remove the log, its artifacts and its snapshots permanently."""
        from .rewind import delete

        delete(self._own_runner().store, self.id)

    def _own_runner(self) -> Runner:
        """The session may have been begun with other metadata since this object was made."""
        self._runner.check_owner(self._runner.metadata)
        return self._runner

    def _state(self) -> State:
        return self._runner.check_metadata(self._runner.state())

    async def _advance(self, command: Command) -> Result[Output_co]:
        advanced = await self._runner.advance(command)
        self._agent._update_history(self, advanced)
        if self._runner.has_queue:
            self._agent._worker.wake(self._runner)
        assert advanced.result
        return advanced.result


async def _wake(agent: Agent, id: str, wait: bool) -> None:
    """Advance a session on a task of this process. With `wait`, return only once it rests."""
    session = agent.session(id)
    agent._worker.wake(session._runner)
    if wait:
        await asyncio.wait([agent._worker.tasks[id]])


def without_held_text(item: ev.Event | Delta) -> ev.AnyEvent | Delta:
    """A stream may go to the user, so it leaves out text that has not passed `check_output`."""
    if isinstance(item, ev.ModelAnswered) and item.needs_check:
        return replace(item, response=replace(item.response, content="", reasoning="", opaque=None))
    return cast("ev.AnyEvent | Delta", item)


def is_posted(when_busy: str) -> bool:
    """Whether a message goes through the inbox."""
    if when_busy not in get_args(WhenBusy):
        raise ConfigError(
            f"when_busy is {when_busy!r}; use one of {', '.join(get_args(WhenBusy))}."
        )
    return when_busy != "refuse"


async def submit(runner: Runner, start: Start, when_busy: str) -> None:
    """Store a message, in the log or in the inbox."""
    if is_posted(when_busy):
        await runner.post(start, when_busy == "steer")
    else:
        await runner.submit(start)


def runner_of(session: Session) -> Runner:
    """Return a session's runner, for the command, the server and workers."""
    return session._runner


def began_in_a_terminal(started: ev.RunStarted) -> bool:
    """No server or worker wakes such a run by itself, because the run may have stricter rules."""
    return bool(started.settings) and not started.settings.keys() & {SERVED, "schedule"}


def belongs(started: ev.RunStarted, agent: str, settings: Mapping[str, Any]) -> bool:
    """Whether a session is new, or its latest run was this agent's, in the same places."""
    same = all(started.settings.get(key) == settings.get(key) for key in ("workspace", "folder"))
    return not started.seq or (same and started.agent == agent)
