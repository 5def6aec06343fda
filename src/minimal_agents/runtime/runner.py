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
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ..context.attachments import read_images
from ..context.builder import RequestBuilder, shared_prefix
from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.messages import Message
from ..contracts.result import Result
from ..contracts.store import Entry, Store
from ..contracts.text import clean
from ..log import checkpoint
from ..log.journal import Halted, Journal, Suspended, Watcher
from ..log.state import State, digest
from ..stores.errors import held_elsewhere
from ..stores.nonblocking import off_loop
from ..threads import SparedTask, start_task
from ..tools.results import report
from ..tools.schema import OutputType
from . import inbox
from .answers import Answer, event_for
from .run import Outcome, run_agent
from .scope import AgentSpec, Execution, Scope, enclosing_scope, leave_to_a_worker
from .waits import describe_waits

_RELEASE_SECONDS = 0.5  # a writer logs the end of a run a moment before it releases the lease
_PAUSE_SECONDS = 1  # a longer gap is logged, so that it does not count as work
_CANCEL_POLL_SECONDS = 0.25  # how often a run looks for a cancel from another process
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
    is_script: bool = False  # the text is a script, which runs with no model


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


def _no_agent(options: Mapping[str, Any], metadata: Mapping[str, Any]) -> AgentSpec:
    raise ConfigError("This session was opened without its agent, so it cannot run.")


class Runner:
    """Holds one session's lease, state and cancellation."""

    def __init__(
        self,
        store: Store,
        session: str,
        build_spec: Callable[[Mapping[str, Any], Mapping[str, Any]], AgentSpec] = _no_agent,
    ) -> None:
        self.store, self.session, self._build_spec = store, session, build_spec
        self.settings: dict[str, Any] = {}  # what the command needs to build this agent again
        self.metadata: dict[str, Any] | None = None  # what the session must have, if it is given
        self.watchers: list[Watcher] = []
        self.new_execution: Callable[[Journal, RequestBuilder], Execution] = Execution
        self.wake: Callable[[str, bool], Awaitable[None]] = leave_to_a_worker  # another session
        self._reset()
        _runners.add(self)
        # The options and output type of the run that was started here, as objects and not as JSON.
        self._given: tuple[ev.RunStarted, Mapping[str, Any], OutputType | None] | None = None
        # The same for each typed message that was posted here and has not started, by its key.
        self._posted: dict[str, tuple[Mapping[str, Any], OutputType]] = {}

    def _reset(self) -> None:
        self._state, self._builder = State(), RequestBuilder()
        self._lock = threading.RLock()  # never held while the store is used
        # What this runner is taking, or has taken, the lease for.
        self._claim: Literal["", "write", "advance"] = ""
        self.cancel_wanted = False  # the run was cancelled, and the log does not say so yet
        self._journal: Journal | None = None  # while it holds the lease
        self._execution: Execution | None = None  # while it advances the run
        self._task: asyncio.Task[Outcome] | None = None
        self.has_queue = False  # when it last held the lease, it left work in the inbox

    # Start, answer, advance and cancel

    async def advance(self, command: Command | None = None) -> Advanced:
        """Log the command. Then run the agent until the run ends or must wait.

        With no command, go on with an open run, or with what the inbox has for the session.
        """
        if command is None and not await self.has_work():
            return Advanced(self.result(self._state))  # without the lease, which others may need
        if command and self.cancel_wanted and not self._claim:  # the store failed to take it
            await self.submit_cancel()
        opening, seen = await self._prepare(command)
        async with self._lease("advance") as journal, self._using_inbox(journal) as entries:
            with self._lock:
                self._execution = execution = self.new_execution(journal, self._builder)
                execution.paid_by, execution.wake = enclosing_scope(), self.wake
                execution.cancelled = self.cancel_wanted
            before = journal.state.seq
            if command:
                await self._log(journal, command, entries, opening, seen)
            else:
                await self._log_next(journal, entries)
            if not journal.state.is_open:
                advanced = Advanced(self.result(journal.state))
            elif isinstance(command, Start) and opening and journal.state.run.started.seq > before:
                advanced = await self._execute(execution, opening[1])
            else:
                advanced = await self._execute(execution, None)
        call, outcome = journal.state.run.started.call, advanced.outcome
        if call and outcome and outcome.status != "waiting" and not execution.leaving:
            await self.wake(call.session, False)
        if self.cancel_wanted:  # it came after the agent's last step
            await self.submit_cancel()
            return advanced._replace(result=self.result(self._state))
        return advanced

    async def has_work(self) -> bool:
        """Whether `advance`, given no command, has anything to do."""
        entries = await off_loop(self.store.inbox, self.session)
        return inbox.has_work(await self.refresh(), entries)

    async def has_taken(self, start: Start) -> bool:
        """Whether the log already has a message with this one's idempotency key."""
        return bool(start.key and _run_of_repeat(start, await self.refresh()))

    async def post(self, start: Start, steer: bool) -> str:
        """Put a message into the inbox, and return the key under which the log will have it."""
        if await self.has_taken(start):
            return f"start {clean(start.key)}"
        started, spec = await self._opening(start)
        entry = inbox.message(started, steer)
        if spec.output and "output_type" in start.options:
            self._posted[entry.key] = start.options, spec.output
        await self._post(started.agent, entry)
        return entry.key

    async def post_signal(self, agent: str, name: str, value: Any, key: str) -> list[str]:
        """Put a signal into the inbox. Return the background calls that have got it too."""
        entry = inbox.signal(name, value, key, self.metadata)
        state = await self.checked_state()
        own = f"{self.session[:180]}~"  # a fork also knows of its original's calls
        calls, wanted = [call for call in state.background_calls() if call.startswith(own)], False
        for session in calls:
            waits = (await Runner(self.store, session).refresh()).run.waits
            wanted |= any(wait.signal == name for wait in waits)
            await inbox.post(self.store, session, agent, entry)
        if not wanted or any(wait.signal == name for wait in state.run.waits):
            await self._post(agent, entry)
        return calls

    async def _post(self, agent: str, entry: Entry) -> None:
        """Two senders may race to begin one session with different metadata. One is refused."""
        begun = bool(self._state.seq)
        await inbox.post(self.store, self.session, agent, entry)
        if begun or entry.owner is None:
            return
        # A writer that holds the lease may not have seen the entry. Wait for its first event.
        while await off_loop(self.store.is_held, self.session) and not (await self.refresh()).seq:
            await asyncio.sleep(0.01)
        entries = await off_loop(self.store.inbox, self.session)
        if inbox.owner(await self.refresh(), entries) not in (None, entry.owner):
            raise other_metadata(self.session)

    async def submit(self, command: Command) -> ev.RunStarted:
        """Only log the command, and return the start of its run. `advance` does the work."""
        if not (seq := command.key and _run_of_repeat(command, await self.refresh())):
            opening, seen = await self._prepare(command)
            async with self._lease("write") as journal, self._using_inbox(journal) as entries:
                seq = await self._log(journal, command, entries, opening, seen)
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
        task = SparedTask(self.advance())
        try:
            return (await asyncio.shield(task)).result
        except asyncio.CancelledError:
            try:
                if (execution := self._execution) and not task.done():
                    if not execution.cancelled:
                        execution.cancelled = execution.leaving = True
                    await asyncio.wait([task], timeout=grace)
            finally:
                task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise

    def cancel(self) -> None:
        """Stop the run, or withdraw its questions, from any thread of any process."""
        if self.interrupt():
            return
        try:
            with self.writing() as journal:
                inbox.unpark(self.store, self.session, self.store.inbox(self.session))
                _log_cancel(journal)
        except SessionBusy:
            state = self.state()
            self.store.post(self.session, state.run.started.agent, inbox.cancel(state))
        self.cancel_wanted = False

    async def submit_cancel(self) -> None:
        """Like `cancel`, without blocking the event loop."""
        while self._claim == "write":
            await asyncio.sleep(0.005)
        if self.interrupt():
            return
        try:
            async with self._lease("write") as journal, self._using_inbox(journal):
                _log_cancel(journal)
        except SessionBusy:
            state = await self.refresh()
            entry = inbox.cancel(state)
            await off_loop(self.store.post, self.session, state.run.started.agent, entry)
        self.cancel_wanted = False

    async def _watch_for_a_cancel(self, state: State) -> None:
        while True:
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
            with contextlib.suppress(StoreError):
                if inbox.is_cancelled(state, await off_loop(self.store.inbox, self.session)):
                    self.interrupt()
                    return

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
        self._task = start_task(self.run_once(execution, spec))
        watching = asyncio.ensure_future(self._watch_for_a_cancel(journal.state))
        try:
            outcome = await self._task
        except asyncio.CancelledError:  # the task was cancelled before it began
            outcome = _CANCELLED
        finally:
            self._task = None
            watching.cancel()
        left_open = execution.leaving and outcome.status in ("cancelled", "failed")
        if outcome.status == "waiting":
            await inbox.set_timer(journal, journal.state.run.started.agent)
        if not left_open:
            if journal.state.run.started.call:
                await off_loop(_report, journal, outcome.status)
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
        execution.script_steps = _script_steps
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
        if outcome.status != "cancelled" and run.is_waiting:  # even if `Suspended` was caught
            outcome = Outcome("waiting", describe_waits(run))
        return outcome

    # From a command to events

    async def _prepare(
        self, command: Command | None
    ) -> tuple[tuple[ev.RunStarted, AgentSpec] | None, int]:
        """Return a start's event and spec. For an answer, return the seq of the latest event.

        A question that is asked while the answer waits for the lease must not get that answer.
        """
        if isinstance(command, Start):
            return await self._opening(command), 0
        return None, (await self.refresh()).seq if command and command.answer else 0

    async def _opening(self, start: Start) -> tuple[ev.RunStarted, AgentSpec]:
        """Check a request and read its skill and memories, before anything is logged."""
        state = await self.checked_state()
        metadata = state.metadata if state.seq else self.metadata or {}

        def read() -> tuple[ev.RunStarted, AgentSpec]:
            spec = self._build_spec(_without_images(start.options), metadata)
            images = read_images(start.options["images"]) if "images" in start.options else ()
            if start.is_script:
                started = ev.RunStarted(spec.name, start.text, is_script=True)
            else:
                started = spec.input_for(start.text)
            started = replace(started, images=images, metadata=metadata)
            return replace(started, settings=self.settings, key=start.key), spec

        return await off_loop(read)

    async def checked_state(self) -> State:
        """Like `refresh`, but raise if the session has other metadata than this runner."""
        return self.check_metadata(await self.refresh())

    def check_metadata(self, state: State) -> State:
        if state.seq and self.metadata not in (None, state.metadata):
            raise other_metadata(self.session)
        return state

    def check_owner(self, metadata: dict[str, Any] | None) -> None:
        """Raise unless the session has this metadata, or has no owner yet. It reads the store."""
        if metadata is None:
            return
        state, entries = self.state(), list[Entry]()
        if not state.seq:
            entries = self.store.inbox(self.session)
            state = self.state()  # a run may have taken an entry before the inbox was read
        if inbox.owner(state, entries) not in (None, metadata):
            raise other_metadata(self.session)

    def can_be_shared(self, metadata: dict[str, Any] | None) -> bool:
        """Whether a caller with this metadata, or with none, may share this runner."""
        if metadata is None and self._state.seq:
            metadata = self._state.metadata
        return self.metadata is None or metadata in (None, self.metadata)

    def _spec_of(self, started: ev.RunStarted) -> AgentSpec:
        """Build a run's spec from the options that this process was given, or else from the log."""
        metadata = self.check_metadata(self._state).metadata
        if posted := self._posted.pop(f"start {started.key}", None):
            self._given = started, *posted
        if self._given and self._given[0] == started:
            spec = self._build_spec(_without_images(self._given[1]), metadata)
            return dataclasses.replace(spec, output=self._given[2])
        spec, schema = self._build_spec(started.options, metadata), started.output_schema
        if schema == (spec.output and spec.output.schema):
            return spec
        return dataclasses.replace(spec, output=None if schema is None else OutputType(schema))

    @contextlib.asynccontextmanager
    async def _using_inbox(self, journal: Journal) -> AsyncIterator[list[Entry]]:
        """Take a cancel that was sent meanwhile, give the other entries, and tidy up afterwards."""
        state = self.check_metadata(journal.state)
        if entries := await off_loop(self.store.inbox, self.session):
            await off_loop(inbox.unpark, self.store, self.session, entries)
            if inbox.is_cancelled(state, entries):
                _log_cancel(journal)
                await journal.commit()
            journal.has_mail = True
        owner = inbox.owner(state, entries) if entries else None
        yield [entry for entry in entries if entry.owner in (None, owner)]
        await journal.commit()
        if entries or journal.has_mail:
            self.has_queue = await inbox.tidy(self.store, self.session, state)

    async def _log_next(self, journal: Journal, entries: list[Entry]) -> None:
        state = journal.state
        paused = state.is_open and time.time() - state.time > _PAUSE_SECONDS
        if paused or inbox.wakes(state, entries):
            self._log_resume(journal, Resume(), 0)
        elif started := inbox.next_message(state, entries):
            if started.notice:  # its sender did not have the agent, whose context it needs
                whole, _ = await self._opening(Start(started.input, key=started.key))
                settings = self.settings or state.run.started.settings
                started = replace(whole, notice=started.notice, settings=settings)
            await self._log_start(journal, Start(started.input), started)

    async def _log(
        self,
        journal: Journal,
        command: Command,
        entries: list[Entry],
        opening: tuple[ev.RunStarted, AgentSpec] | None,
        seen: int,
    ) -> int:
        state = journal.state
        if earlier := _run_of_repeat(command, state):
            return earlier
        if isinstance(command, Resume):  # not committed yet, so a `LogMismatch` uses up no answer
            self._log_resume(journal, command, seen)
        elif entries and opening and inbox.owner(state, entries) not in (None, opening[0].metadata):
            raise other_metadata(self.session)
        elif entries and inbox.next_message(state, [e for e in entries if e.kind != "outcome"]):
            raise SessionBusy(
                f"Session {self.session!r} has queued messages, which come first. "
                'Send with when_busy="queue", or let agent.work() take them.'
            )
        else:
            assert opening
            await self._log_start(journal, command, opening[0])
            self._given = state.run.started, command.options, opening[1].output
        return state.run.started.seq

    async def _log_start(self, journal: Journal, start: Start, started: ev.RunStarted) -> None:
        state, run = journal.state, journal.state.run
        if start.previous == "ended" and (state.is_open or run.is_waiting):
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
        if run.is_waiting and start.previous == "waiting":
            _log_cancel(journal)
        if run.is_waiting:
            what = "a person" if run.pending else "a signal or a time"
            raise ConfigError(
                f"Session {self.session!r} is waiting for {what}: {describe_waits(run)} "
                'Answer or cancel that first, or send with when_busy="queue".'
            )
        if state.seq:
            if started.metadata != state.metadata:  # another sender began the session meanwhile
                raise other_metadata(self.session)
            started = replace(started, metadata={})
        history = start.history
        if history is not None and not drop and history == state.turns.messages:
            history = None
        step = str(int(run.started.step) + 1)
        journal.add(replace(started, history=history, keeps_unfinished=keep, step=step))
        await journal.commit()
        if state.seq >= state.checkpointed + checkpoint.INTERVAL:
            state.checkpointed = state.seq
            with contextlib.suppress(StoreError):  # it is only a cache
                await off_loop(self.store.put_checkpoint, self.session, checkpoint.dump(state))

    def _log_resume(self, journal: Journal, resume: Resume, seen: int) -> None:
        run, pending = self.require(journal.state).run, journal.state.run.pending
        known = [asked for asked in pending if asked.seq <= seen]
        if resume.answer and not known and (others := journal.state.background_calls()):
            raise ConfigError(
                f"Session {self.session!r} is not waiting for an answer. The question of a "
                f"background call is in that call's own session, such as {others[-1]!r}."
            )
        answered = [event_for(resume.answer, known, self.session)] if resume.answer else []
        if not run.started.seq:
            raise ConfigError(f"Session {self.session!r} was rewound to its start. Send a message.")
        if not run.finished:
            request = _digest_of(resume) if resume.key else ""
            journal.add(ev.RunResumed(self.settings, resume.key, request, step=run.started.step))
        for event in answered:
            journal.add(event)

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
        return self._task is None and not self._state.is_open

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


def other_metadata(session: str) -> ConfigError:
    return ConfigError(
        f"Session {session!r} was begun with other metadata, which cannot change. Use another id."
    )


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


def _script_steps(call: Any, scope: Scope) -> Any:
    from .script_steps import ScriptSteps  # on first use, since most runs have no script

    return ScriptSteps(call, scope)


def _without_images(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "images"}


def _log_cancel(journal: Journal) -> None:
    if journal.state.run.started.seq and not journal.state.run.finished:
        _report(journal, "cancelled")
        _log_end(journal, _CANCELLED)


def _report(journal: Journal, status: ev.Status) -> None:
    if journal.state.run.started.call:
        from . import background

        background.report(journal.store, journal.session, journal.state, status)


def _log_end(journal: Journal, outcome: Outcome, partial: str = "") -> None:
    step = journal.state.run.started.step
    ended = ev.RunEnded(
        outcome.status, outcome.text, partial=partial, output=outcome.output, step=step
    )
    if outcome.error and not isinstance(outcome.error, AgentError):
        ended = replace(ended, traceback=report(outcome.error, "An agent raised an exception"))
    if outcome.history is not None:
        keep = shared_prefix(journal.state.turns.messages, outcome.history)
        ended = replace(ended, keep=keep, turn=outcome.history[keep:])
    journal.add(ended)
