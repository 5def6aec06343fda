"""The one owner of a session. The library, the command, the server and workers all come in here.

A command is logged first. The run is then advanced from the log, by this process or another.
"""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ..context.attachments import read_images
from ..context.builder import RequestBuilder, shared_prefix
from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy
from ..contracts.messages import Message
from ..contracts.result import Result
from ..contracts.store import Store
from ..contracts.text import clean
from ..log.journal import Halted, Journal, ReplayJournal, Suspended, Watcher
from ..log.state import State
from ..log.variables import COMPACT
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
    # What the new run may take the place of. A run that is logged, and that no process has begun
    # yet, looks like an interrupted one. So whoever uses `submit` replaces nothing.
    replaces: Literal["nothing", "interrupted", "waiting"] = "nothing"


@dataclass(frozen=True)
class Resume:
    """The command that goes on with the latest run, with a person's answer or without one."""

    answer: ev.HumanAnswered | None = None  # with no step, it answers the first question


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
        self._state, self._builder = State(), RequestBuilder()
        self._lock = threading.RLock()
        self._journal: Journal | None = None  # while this runner holds the lease
        self._execution: Execution | None = None  # while the agent's code runs
        self._task: asyncio.Task[Outcome] | None = None
        self._given: tuple[ev.RunStarted, Mapping[str, Any]] | None = None  # options as objects

    # Start, answer, advance and cancel

    async def advance(self, command: Command | None = None) -> Advanced:
        """Log the command, if there is one. Then run the agent until the run ends or must wait."""
        if command is None and (result := self.result()):
            return Advanced(result)  # without the lease, which a person's answer may need
        opening = self._opening(command) if isinstance(command, Start) else None
        async with self._lease() as journal:
            state = journal.state
            self._execution = execution = self.new_execution(journal, self._builder)
            if command:
                self._log(journal, command, opening)
            elif state.is_open and time.time() - state.time > _PAUSE_SECONDS:
                self._log(journal, Resume())
            if not state.is_open:
                return Advanced(self.result())
            if isinstance(command, Start):
                self._given = state.run.started, command.options
            return await self._execute(execution, opening[1] if opening else None)

    async def submit(self, command: Command) -> ev.RunStarted:
        """Only log the command, and return the start of its run. `advance` does the work."""
        if isinstance(command, Start) and (earlier := _started_by(command, self.state())):
            return earlier
        opening = self._opening(command) if isinstance(command, Start) else None
        async with self._lease() as journal:
            return self._log(journal, command, opening)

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
        with self._lock:
            if not self.interrupt() and not self._journal:
                with self.writing() as journal:
                    if journal.state.run.started.seq and not journal.state.run.finished:
                        _log_end(journal, _CANCELLED)

    def interrupt(self) -> bool:
        """Cancel the run if this runner is advancing it, and return whether it is."""
        if execution := self._execution:
            execution.cancelled, execution.leaving = True, False
            if task := self._task:
                execution.loop.call_soon_threadsafe(task.cancel)
        return execution is not None

    async def _execute(self, execution: Execution, spec: AgentSpec | None) -> Advanced:
        """Run the agent on a task of its own, which `cancel` can stop, and log how it ended."""
        caller = asyncio.current_task()
        assert caller
        journal, cancellations = execution.journal, caller.cancelling()
        self._task = asyncio.ensure_future(self._run(execution, spec))
        try:
            outcome = await self._task
        except asyncio.CancelledError:  # before its first line
            outcome = _CANCELLED
        finally:
            self._task = None
        left_open = execution.leaving and outcome.status == "cancelled"
        if not left_open:
            _log_end(journal, outcome)
        await journal.commit()
        if left_open or caller.cancelling() > cancellations:
            raise asyncio.CancelledError
        result = journal.state.result(self.session)
        assert result
        typed = journal.state.run.started.output_schema is not None and outcome.status == "done"
        return Advanced(
            replace(result, output=outcome.value if typed else None), outcome, execution
        )

    async def _run(self, execution: Execution, spec: AgentSpec | None = None) -> Outcome:
        """Run the agent's code from the top, and turn whatever stops it into an outcome."""
        journal, run = execution.journal, execution.journal.state.run
        try:
            with execution.interruptible():
                spec = spec or self._spec_of(run.started)
                outcome = await run_agent(Scope(execution, run.started.step, spec, run.started))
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

    def _opening(self, start: Start) -> tuple[ev.RunStarted, AgentSpec]:
        """Check a request and read its skill and memories, before anything is logged."""
        spec = self._build_spec(_without_images(start.options))
        images = read_images(start.options["images"]) if "images" in start.options else ()
        started = spec.input_for(start.text)
        return replace(started, settings=self.settings, images=images, key=start.key), spec

    def _spec_of(self, started: ev.RunStarted) -> AgentSpec:
        """Build a run's spec from the options that this process was given, or else from the log."""
        if self._given and self._given[0] == started:
            return self._build_spec(_without_images(self._given[1]))
        spec, schema = self._build_spec(started.options), started.output_schema
        if schema == (spec.output and spec.output.schema):
            return spec
        return dataclasses.replace(spec, output=None if schema is None else OutputType(schema))

    def _log(
        self,
        journal: Journal,
        command: Command,
        opening: tuple[ev.RunStarted, AgentSpec] | None = None,
    ) -> ev.RunStarted:
        if isinstance(command, Resume):  # not committed yet, so a `LogMismatch` uses up no answer
            self._log_resume(journal, command.answer)
        elif earlier := _started_by(command, journal.state):
            return earlier
        else:
            assert opening
            self._log_start(journal, command, opening[0])
            journal.flush()
        return journal.state.run.started

    def _log_start(self, journal: Journal, start: Start, started: ev.RunStarted) -> None:
        state, run = journal.state, journal.state.run
        if start.replaces == "nothing" and (state.is_open or run.pending):
            raise SessionBusy(
                f"Session {self.session!r} has a run under way. Wait for it, answer its "
                "question, or cancel it."
            )
        if run.pending and start.replaces == "waiting":
            _log_end(journal, _CANCELLED)
        if run.pending:
            raise ConfigError(
                f"Session {self.session!r} is waiting for a person: {run.pending[0].question} "
                "Approve, deny or cancel that before you send more."
            )
        # A turn with no answer is not in `agent.history`. It stays in the conversation only if it
        # started a tool, because the model must know what may have been done.
        dropped = state.seq and not run.finished and not any(s.started for s in run.steps.values())
        history = None if start.history == state.turns and not dropped else start.history
        journal.add(replace(started, history=history, step=str(int(run.started.step) + 1)))

    def _log_resume(self, journal: Journal, answer: ev.HumanAnswered | None) -> None:
        run = self.require(journal.state).run
        waiting = [asked.step for asked in run.pending]
        if answer is not None and not waiting:
            raise ConfigError(f"Session {self.session!r} is not waiting for an answer.")
        if answer is not None and answer.step and answer.step not in waiting:
            raise ConfigError(
                f"Step {answer.step} is not waiting; these are: {', '.join(waiting)}."
            )
        if not run.finished:
            journal.add(ev.RunResumed(self.settings, step=run.started.step))
        if answer is not None:
            journal.add(replace(answer, step=answer.step or waiting[0]))

    # The state and the lease

    def state(self) -> State:
        """Return the state, with whatever other processes have written since the last call."""
        with self._lock:
            if not self._journal:
                known, self._state = self._state, State()  # if the fold fails, none of it is kept
                self._state = _caught_up(known, self.store, self.session)
            return self._state

    def require(self, state: State | None = None) -> State:
        """Return the state, or raise if there is no such session."""
        if not (state := state or self.state()).seq:
            raise ConfigError(f"There is no session {self.session!r} in this store.")
        return state

    def result(self) -> Result | None:
        """Return how the latest run ended, with its typed output. None while it is open."""
        state = self.state()
        result, started = state.result(self.session), state.run.started
        typed = result and result.status == "done" and started.output_schema is not None
        if result and typed and (output := self._spec_of(started).output):
            return replace(result, output=output.parse(result.text))
        return result

    @property
    def is_writing(self) -> bool:
        """Whether this runner holds the session's lease."""
        return self._journal is not None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Journal]:
        """Hold the lease. If the block fails, the events that it has not committed are dropped."""
        with self._lock, contextlib.ExitStack() as on_failure:
            self.store.acquire(self.session)
            on_failure.callback(self.store.release, self.session)
            self._journal = journal = Journal(self.store, self.session, self.state(), self.watchers)
            on_failure.pop_all()
        try:
            with journal.closing():
                yield journal
                journal.flush()
        except BaseException:
            self._state = State()
            raise
        finally:
            with self._lock:
                self._journal = self._execution = None
                self.store.release(self.session)

    @contextlib.asynccontextmanager
    async def _lease(self) -> AsyncIterator[Journal]:
        """Like `writing`, but it waits for a writer that is about to release the lease."""
        if self._journal:
            await asyncio.sleep(0.01)  # a stream that was dropped is closed by a task of its own
        while self._execution and self._execution.cancelled:
            await asyncio.sleep(0.005)
        deadline = time.monotonic() + _RELEASE_SECONDS
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    journal = stack.enter_context(self.writing())
                    break
                except SessionBusy:
                    if not self.state().run.ended or time.monotonic() > deadline:
                        raise
                    await asyncio.sleep(0.01)
            yield journal

    # Other changes to a log

    def compact(self) -> None:
        """Have the conversation summarised before the next request."""
        with self.writing() as journal:
            self.require(journal.state)
            journal.add(ev.Noted(COMPACT, True))

    @contextlib.contextmanager
    def rewinding(self, to: int) -> Iterator[None]:
        """Hold the lease while the block restores files, and then log the rewind."""
        with self.writing() as journal:
            yield
            journal.add(ev.Rewound(to))
            self._state = State()  # to be folded again

    def fork(self, at: int | None, session: str) -> None:
        """Copy the events up to number `at`, and their artifacts, into a new session."""
        events = self.store.read(self.session)
        if not events:
            raise ConfigError(f"Session {self.session!r} is empty, so there is nothing to fork.")
        if at is not None and not 1 <= at <= len(events):
            raise ConfigError(
                f"Session {self.session!r} has events 1 to {len(events)}; cannot fork at {at}."
            )
        with Runner(self.store, session).writing() as journal:
            if journal.state.seq:
                raise ConfigError(f"Session {session!r} already exists; choose another name.")
            for event in events[:at]:
                if isinstance(event, ev.ToolFinished) and event.artifact:
                    text = self.store.get_artifact(self.session, event.artifact)
                    self.store.put_artifact(session, event.artifact, text or "")
                journal.copy(event)
            journal.add(ev.Forked(self.session))

    async def replay(self) -> None:
        """Run today's code over each logged run. Raise `LogMismatch` at the first difference."""
        self.require()
        events, state = ev.without_rewound(self.store.read(self.session)), State()
        starts = [i for i, event in enumerate(events) if isinstance(event, ev.RunStarted)]
        for start, end in zip(starts, [*starts[1:], len(events)], strict=True):
            run = state.fold(events[start:end], self.session).run
            journal = ReplayJournal(self.store, self.session, state)
            with journal.closing():
                outcome = await self._run(Execution(journal, RequestBuilder()))
                was, status, text = run.ended, outcome.status, clean(outcome.text)
                must_match = run.finished or status == "failed"
                if was and must_match and (was.status, was.text) != (status, text):
                    detail = f"the run ended {was.status} with {was.text!r:.300}, and now {status}"
                    journal.mismatch(run.started.step, f"{detail} with {text!r:.300}")


def check_session_id(id: object) -> None:
    if not (isinstance(id, str) and 0 < len(id) <= 200 and id.isprintable()):
        raise ConfigError(f"A session id is 1 to 200 printable characters, not {id!r:.80}.")


def _caught_up(known: State, store: Store, session: str) -> State:
    """Fold the new events. After a rewind, or if the session was deleted, fold the whole log."""
    events = store.read(session, max(known.seq - 1, 0))
    deleted = known.seq and not (events and events.pop(0).time == known.time)
    if deleted or (known.seq and any(isinstance(event, ev.Rewound) for event in events)):
        known, events = State(), store.read(session)
    return known.fold(events, session)


def _started_by(start: Start, state: State) -> ev.RunStarted | None:
    """Return the run that an earlier command with the same idempotency key started."""
    earlier = state.keys.get(start.key)
    if earlier and earlier.input != clean(start.text):
        raise ConfigError(f"The idempotency key {start.key!r} was already used for another input.")
    return earlier


def _without_images(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "images"}


def _log_end(journal: Journal, outcome: Outcome) -> None:
    ended = ev.RunEnded(outcome.status, outcome.text, step=journal.state.run.started.step)
    if outcome.history is not None:
        keep = shared_prefix(journal.state.turns, outcome.history)
        ended = replace(ended, keep=keep, turn=outcome.history[keep:])
    journal.add(ended)
