"""The one owner of a session. The library, the command, the server and workers all come in here.

A command is logged first. The run is then advanced from the log, by this process or another.
"""

import asyncio
import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ..context.attachments import read_images
from ..context.builder import RequestBuilder, shared_prefix
from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.messages import Message
from ..contracts.result import Result
from ..contracts.store import Store
from ..contracts.text import clean
from ..contracts.tools import ToolResponse
from ..log import checkpoint
from ..log.journal import Halted, Journal, Suspended, Watcher
from ..log.state import State, digest
from ..stores.errors import held_elsewhere
from ..stores.nonblocking import off_loop
from ..tools.schema import OutputType
from .run import Outcome, run_agent
from .scope import AgentSpec, Execution, Scope

_RELEASE_SECONDS = 0.5  # a writer logs the end of a run a moment before it releases the lease
_PAUSE_SECONDS = 1  # a longer gap is logged, so that it does not count as work
_CANCELLED = Outcome("cancelled", "The run was cancelled.")


@dataclass(frozen=True)
class Start:
    """The command that starts a run."""

    text: str
    options: Mapping[str, Any] = field(default_factory=dict)
    key: str = ""  # an idempotency key: a second command that has it starts nothing
    history: list[Message] | None = None  # replaces the conversation so far
    # What the previous run may be, if it has not ended or waits for a person. "waiting" cancels
    # its questions, and allows "interrupted" too. A submitted run that no worker has begun yet
    # looks like an interrupted one, so a server allows only "ended".
    previous: Literal["ended", "interrupted", "waiting"] = "ended"


@dataclass(frozen=True)
class Answer:
    """A person's answer to the question at `seq` or `step`. With neither, to the first one."""

    approved: bool
    text: str = ""
    seq: int | None = None
    step: str | None = None
    result: ToolResponse | None = None  # "it happened, and this is the result"


@dataclass(frozen=True)
class Resume:
    """The command that goes on with the latest run, with a person's answer or without one."""

    answer: Answer | None = None
    key: str = ""  # an idempotency key: a second command that has it changes nothing


Command = Start | Resume


class Advanced(NamedTuple):
    """What `advance` returns. Only `result` is set if there was nothing to run."""

    result: Result | None
    outcome: Outcome | None = None
    execution: Execution | None = None


def _no_agent(options: Mapping[str, Any]) -> AgentSpec:
    raise ConfigError("This session was opened without its agent, so it cannot run.")


class Runner:
    """Holds one session's lease, state and cancellation. `build_spec` takes a run's options."""

    def __init__(
        self,
        store: Store,
        session: str,
        build_spec: Callable[[Mapping[str, Any]], AgentSpec] = _no_agent,
    ) -> None:
        self.store, self.session, self._build_spec = store, session, build_spec
        self.settings: dict[str, Any] = {}  # what the command needs to build this agent again
        self.watchers: list[Watcher] = []
        self.new_execution: Callable[[Journal, RequestBuilder], Execution] = Execution
        self._reset()
        _runners.add(self)
        # The options and output type of the run that was started here, as objects and not as JSON.
        self._given: tuple[ev.RunStarted, Mapping[str, Any], OutputType | None] | None = None

    def _reset(self) -> None:
        self._state, self._builder = State(), RequestBuilder()
        self._lock = threading.RLock()  # never held while the store is used
        # What this runner is taking, or has taken, the lease for.
        self._claim: Literal["", "write", "advance"] = ""
        self.cancel_wanted = False  # the run was cancelled, and the log does not say so yet
        self._journal: Journal | None = None  # while it holds the lease
        self._execution: Execution | None = None  # while it advances the run
        self._task: asyncio.Task[Outcome] | None = None

    # Start, answer, advance and cancel

    async def advance(self, command: Command | None = None) -> Advanced:
        """Log the command, if there is one. Then run the agent until the run ends or must wait."""
        if command is None and not (state := await self.refresh()).is_open:
            return Advanced(self.result(state))  # without the lease, which an answer may need
        if command and self.cancel_wanted and not self._claim:  # the store failed to take it
            await self.submit_cancel()
        opening, seen = await self._prepare(command)
        async with self._lease("advance") as journal:
            advanced = await self._log_and_execute(journal, command, opening, seen)
        if self.cancel_wanted:  # it came after the agent's last step
            await self.submit_cancel()
            return advanced._replace(result=self.result(self._state))
        return advanced

    async def _log_and_execute(
        self,
        journal: Journal,
        command: Command | None,
        opening: tuple[ev.RunStarted, AgentSpec] | None,
        seen: int,
    ) -> Advanced:
        state = journal.state
        with self._lock:
            self._execution = execution = self.new_execution(journal, self._builder)
            execution.cancelled = self.cancel_wanted
        if command:
            await self._log(journal, command, opening, seen)
        elif state.is_open and time.time() - state.time > _PAUSE_SECONDS:
            await self._log(journal, Resume())
        if not state.is_open:
            return Advanced(self.result(state))
        if isinstance(command, Start):
            assert opening
            self._given = state.run.started, command.options, opening[1].output
        return await self._execute(execution, opening[1] if opening else None)

    async def submit(self, command: Command) -> ev.RunStarted:
        """Only log the command, and return the start of its run. `advance` does the work."""
        if not (seq := command.key and _run_of_repeat(command, await self.refresh())):
            opening, seen = await self._prepare(command)
            async with self._lease("write") as journal:
                seq = await self._log(journal, command, opening, seen)
        started: ev.Event = self._state.run.started
        if started.seq != seq:  # a repeated command, whose run is no longer the latest
            started = (await off_loop(self.store.read, self.session, seq - 1))[0]
        assert isinstance(started, ev.RunStarted)
        return started

    async def advance_as_worker(self, grace: float = 10) -> Result | None:
        """Like `advance`, but cancelling this task leaves the run open for another process.

        The step in flight has `grace` seconds to finish, so an orderly stop leaves no outcome
        unknown.
        """
        task = asyncio.ensure_future(self.advance())
        try:
            return (await asyncio.shield(task)).result
        except asyncio.CancelledError:
            if (execution := self._execution) and not task.done():
                if not execution.cancelled:
                    execution.cancelled = execution.leaving = True
                await asyncio.wait([task], timeout=grace)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise

    def cancel(self) -> None:
        """Stop the run, or withdraw its questions. Any thread may call this."""
        if not self.interrupt():
            with self.writing() as journal:
                _log_cancel(journal)
            self.cancel_wanted = False

    async def submit_cancel(self) -> None:
        """Like `cancel`, without blocking the event loop."""
        while self._claim == "write":
            await asyncio.sleep(0.005)
        if not self.interrupt():
            async with self._lease("write") as journal:
                _log_cancel(journal)
            self.cancel_wanted = False

    def interrupt(self) -> bool:
        """Cancel the run if this runner is advancing it, and return whether it is."""
        with self._lock:
            if self._claim != "advance":
                return False
            self.cancel_wanted = True
            if execution := self._execution:
                execution.cancelled, execution.leaving = True, False
                if task := self._task:
                    execution.loop.call_soon_threadsafe(task.cancel)
            return True

    def partial_text(self) -> str:
        """Return what the model has streamed of a reply that this runner is waiting for."""
        return execution.partial_text() if (execution := self._execution) else ""

    async def _execute(self, execution: Execution, spec: AgentSpec | None) -> Advanced:
        """Run the agent on a task of its own, which `cancel` can stop, and log how it ended."""
        caller = asyncio.current_task()
        assert caller
        journal, cancellations = execution.journal, caller.cancelling()
        self._task = asyncio.ensure_future(self.run_once(execution, spec))
        try:
            outcome = await self._task
        except asyncio.CancelledError:  # the task was cancelled before it began
            outcome = _CANCELLED
        finally:
            self._task = None
        left_open = execution.leaving and outcome.status == "cancelled"
        if not left_open:
            _log_end(journal, outcome, execution.partial_text())
        await journal.commit()
        self.cancel_wanted &= outcome.status != "cancelled" and not journal.state.run.finished
        if left_open or caller.cancelling() > cancellations:
            raise asyncio.CancelledError
        result = journal.state.result(self.session)
        assert result
        typed = journal.state.run.started.output_schema is not None and outcome.status == "done"
        return Advanced(
            replace(result, output=outcome.value if typed else None), outcome, execution
        )

    async def run_once(self, execution: Execution, spec: AgentSpec | None = None) -> Outcome:
        """Run the agent's code from the top, and turn whatever stops it into an outcome."""
        journal, run = execution.journal, execution.journal.state.run
        try:
            scope = Scope(
                execution, run.started.step, spec or self._spec_of(run.started), run.started
            )
            outcome = await execution.interruptible(run_agent(scope))
        except (Suspended, Halted):
            outcome = Outcome("waiting", "")
        except asyncio.CancelledError:
            outcome = _CANCELLED
        except (Exception, SystemExit) as error:
            text = str(error) if isinstance(error, AgentError) else f"The agent raised {error!r}."
            outcome = Outcome("failed", text, error=error)
        try:
            await execution.settle(cancel=outcome.status == "cancelled")
        except asyncio.CancelledError:
            await execution.settle(cancel=True)
        if not journal.open:
            raise Halted
        if outcome.status in ("done", "limit"):
            journal.check_nothing_skipped()
        if outcome.status != "cancelled" and run.pending:  # even if the agent caught `Suspended`
            outcome = Outcome("waiting", " ".join(asked.question for asked in run.pending))
        return outcome

    # From a command to events

    async def _prepare(
        self, command: Command | None
    ) -> tuple[tuple[ev.RunStarted, AgentSpec] | None, int]:
        """Return a start's event and spec. For an answer, return the seq of the latest event.

        A question that is asked while the answer waits for the lease must not get that answer.
        """
        if isinstance(command, Start):
            return await off_loop(self._opening, command), 0
        return None, (await self.refresh()).seq if command and command.answer else 0

    def _opening(self, start: Start) -> tuple[ev.RunStarted, AgentSpec]:
        """Check a request and read its skill and memories, before anything is logged."""
        spec = self._build_spec(_without_images(start.options))
        images = read_images(start.options["images"]) if "images" in start.options else ()
        started = spec.input_for(start.text)
        return replace(started, settings=self.settings, images=images, key=start.key), spec

    def _spec_of(self, started: ev.RunStarted) -> AgentSpec:
        """Build a run's spec from the options that this process was given, or else from the log."""
        if self._given and self._given[0] == started:
            spec = self._build_spec(_without_images(self._given[1]))
            return dataclasses.replace(spec, output=self._given[2])
        spec, schema = self._build_spec(started.options), started.output_schema
        if schema == (spec.output and spec.output.schema):
            return spec
        return dataclasses.replace(spec, output=None if schema is None else OutputType(schema))

    async def _log(
        self,
        journal: Journal,
        command: Command,
        opening: tuple[ev.RunStarted, AgentSpec] | None = None,
        seen: int = 0,
    ) -> int:
        state = journal.state
        if earlier := _run_of_repeat(command, state):
            return earlier
        if isinstance(command, Resume):  # not committed yet, so a `LogMismatch` uses up no answer
            self._log_resume(journal, command, seen)
            return state.run.started.seq
        assert opening
        self._log_start(journal, command, opening[0])
        await journal.commit()
        if state.seq >= state.checkpointed + checkpoint.INTERVAL:
            state.checkpointed = state.seq
            with contextlib.suppress(StoreError):  # it is only a cache
                await off_loop(self.store.put_checkpoint, self.session, checkpoint.dump(state))
        return state.run.started.seq

    def _log_start(self, journal: Journal, start: Start, started: ev.RunStarted) -> None:
        state, run = journal.state, journal.state.run
        if start.previous == "ended" and (state.is_open or run.pending):
            raise SessionBusy(
                f"Session {self.session!r} has a run under way. Wait for it, answer its "
                "question, or cancel it."
            )
        # A turn that was stopped stays in the history. One that raised an error in `agent.run`
        # does not, and leaves the conversation too, unless the model must know what it has done.
        unfinished = bool(run.started.seq) and not run.finished
        stopped = run.ended is None or run.ended.status == "cancelled"
        keep = unfinished and (stopped or start.history is None)
        drop = unfinished and not keep and not any(step.started for step in run.steps.values())
        if run.pending and start.previous == "waiting":
            _log_cancel(journal)
        if run.pending:
            raise ConfigError(
                f"Session {self.session!r} is waiting for a person: {run.pending[0].question} "
                "Approve, deny or cancel that before you send more."
            )
        history = start.history
        if history is not None and not drop and history == state.turns.messages:
            history = None
        step = str(int(run.started.step) + 1)
        journal.add(replace(started, history=history, keeps_unfinished=keep, step=step))

    def _log_resume(self, journal: Journal, resume: Resume, seen: int) -> None:
        run, answer = self.require(journal.state).run, resume.answer
        asked = answer and self._question_for(answer, [q for q in run.pending if q.seq <= seen])
        if not run.started.seq:
            raise ConfigError(f"Session {self.session!r} was rewound to its start. Send a message.")
        if not run.finished:
            request = _digest_of(resume) if resume.key else ""
            journal.add(ev.RunResumed(self.settings, resume.key, request, step=run.started.step))
        if answer and asked:
            journal.add(
                ev.HumanAnswered(answer.approved, answer.text, answer.result, step=asked.step)
            )

    def _question_for(self, answer: Answer, pending: list[ev.HumanAsked]) -> ev.HumanAsked:
        """Find the question that an answer names. A step can be asked about twice; a seq cannot."""
        if not pending:
            raise ConfigError(f"Session {self.session!r} is not waiting for an answer.")
        named = [
            q for q in pending if answer.seq in (None, q.seq) and answer.step in (None, "", q.step)
        ]
        if not named:
            what = f"Step {answer.step}" if answer.seq is None else f"Question {answer.seq}"
            others = ", ".join(f"{asked.step} (seq {asked.seq})" for asked in pending)
            raise ConfigError(
                f"{what} is not waiting, so nothing was answered; these are: {others}."
            )
        if answer.result and named[0].kind != "unknown_outcome":
            raise ConfigError(
                f"Question {named[0].seq} is not about an unknown outcome. Approve or deny it."
            )
        return named[0]

    # The state

    def state(self) -> State:
        """Return the state, with whatever other processes have written since the last call."""
        while not (self._journal or self._fold(*self._read())):
            pass
        return self._state

    async def refresh(self) -> State:
        """Like `state`, without blocking the event loop. It waits for a commit in progress."""
        while True:
            if journal := self._journal:
                if not journal.is_committing:
                    return journal.state
                await asyncio.sleep(0.002)
            elif self._fold(*await off_loop(self._read)):
                return self._state

    def _read(self) -> tuple[State, int, State, list[ev.Event]]:
        """Read what the state lacks. Return it with its seq, and the state to fold that into."""
        with self._lock:
            known, seq, at = self._state, self._state.seq, self._state.time
        if seq:
            events = self.store.read(self.session, seq - 1)
            same_log = events and events.pop(0).time == at  # else the session was deleted
            if same_log and not any(isinstance(event, ev.Rewound) for event in events):
                return known, seq, known, events
        saved = self.store.get_checkpoint(self.session)
        loaded = checkpoint.load(saved, self.store, self.session) if saved else None
        return known, seq, *(loaded or (State(), self.store.read(self.session)))

    def _fold(self, known: State, seq: int, into: State, events: list[ev.Event]) -> bool:
        """Fold what was read. Return False if another reader or a writer came first."""
        with self._lock:
            if self._journal or self._state is not known or known.seq != seq:
                return False
            self._state = State()  # if the fold fails, none of it is kept
            self._state = into.fold(events, self.session)
            return True

    def require(self, state: State | None = None) -> State:
        """Return the state, or raise if there is no such session."""
        if not (state := state or self.state()).seq:
            raise ConfigError(f"There is no session {self.session!r} in this store.")
        return state

    def result(self, state: State | None = None) -> Result | None:
        """Return how the latest run ended, with its typed output. None until that is stored."""
        run = (state := state or self.state()).run
        if (journal := self._journal) and run.ended and run.ended.seq > journal.committed:
            return None
        result = state.result(self.session)
        typed = result and result.status == "done" and run.started.output_schema is not None
        if result and run.ended and typed and (output := self._spec_of(run.started).output):
            return replace(result, output=output.from_log(result.text, run.ended.output))
        return result

    # The lease

    @property
    def is_writing(self) -> bool:
        """Whether this runner holds the session's lease."""
        return self._journal is not None

    @contextlib.asynccontextmanager
    async def _lease(self, purpose: Literal["write", "advance"]) -> AsyncIterator[Journal]:
        """Hold the lease, after waiting for a writer that is about to release it."""
        held: list[bool] = []  # set on the thread that acquires, since a cancel may come meanwhile

        def acquire() -> None:
            self.store.acquire(self.session)
            held.append(True)

        if self._claim:
            await asyncio.sleep(0.01)  # a stream that was dropped is closed by a task of its own
        while self._claim and (self._claim != "advance" or self.cancel_wanted or self._is_ending):
            await asyncio.sleep(0.005)
        with self._claimed(purpose):
            deadline = time.monotonic() + _RELEASE_SECONDS
            try:
                while not held:
                    try:
                        await off_loop(acquire)
                    except SessionBusy:
                        if (await self.refresh()).is_open or time.monotonic() > deadline:
                            raise
                        await asyncio.sleep(0.01)
                await self.refresh()
                with self._open_journal() as journal:
                    yield journal
                    await journal.commit()
            finally:
                if held:
                    await off_loop(self.store.release, self.session)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Journal]:
        """Hold the lease, in code that may block."""
        with self._claimed("write"):
            self.store.acquire(self.session)
            try:
                self.state()
                with self._open_journal() as journal:
                    yield journal
                    journal.flush()
            finally:
                self.store.release(self.session)

    @property
    def _is_ending(self) -> bool:
        return self._execution is not None and self._task is None and not self._state.is_open

    @contextlib.contextmanager
    def _claimed(self, purpose: Literal["write", "advance"]) -> Iterator[None]:
        with self._lock:
            if self._claim:
                raise held_elsewhere(self.session)
            self._claim = purpose
        try:
            yield
        finally:
            with self._lock:
                self._claim, self._execution = "", None

    @contextlib.contextmanager
    def _open_journal(self) -> Iterator[Journal]:
        """If the block ends with events that are not committed, the state is read again."""
        with self._lock:
            self._journal = journal = Journal(self.store, self.session, self._state, self.watchers)
        try:
            with journal.closing():
                yield journal
        finally:
            with self._lock:
                stored = journal.committed == journal.state.seq
                self._state, self._journal = journal.state if stored else State(), None


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked child holds none of its parent's leases, and advances none of its runs."""
    for runner in _runners:
        runner._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def check_session_id(id: object) -> None:
    if not (isinstance(id, str) and 0 < len(id) <= 200 and id.isprintable()):
        raise ConfigError(f"A session id is 1 to 200 printable characters, not {id!r:.80}.")


def _digest_of(command: Command) -> str:
    return digest(clean(command.text if isinstance(command, Start) else repr(command.answer)))


def _run_of_repeat(command: Command, state: State) -> int | None:
    """If a command with this idempotency key is already logged, return the seq of its run."""
    kind, what = ("start", "input") if isinstance(command, Start) else ("resume", "answer")
    if not (earlier := command.key and state.keys.get(f"{kind} {clean(command.key)}")):
        return None
    if earlier[1] != _digest_of(command):
        raise ConfigError(
            f"The idempotency key {command.key!r} was already used for another {what}."
        )
    return earlier[0]


def _without_images(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "images"}


def _log_cancel(journal: Journal) -> None:
    if journal.state.run.started.seq and not journal.state.run.finished:
        _log_end(journal, _CANCELLED)


def _log_end(journal: Journal, outcome: Outcome, partial: str = "") -> None:
    step = journal.state.run.started.step
    ended = ev.RunEnded(
        outcome.status, outcome.text, partial=partial, output=outcome.output, step=step
    )
    if outcome.history is not None:
        keep = shared_prefix(journal.state.turns.messages, outcome.history)
        ended = replace(ended, keep=keep, turn=outcome.history[keep:])
    journal.add(ended)
