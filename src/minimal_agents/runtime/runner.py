"""The one owner of a session. The library, the command, the server and workers all come in here.

A command is logged first. The run is then advanced from the log, by this process or another.
`commands.py` turns a command into events, `reader.py` keeps the state, and `writer.py` the lease.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..context.attachments import read_images
from ..context.builder import RequestBuilder
from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy
from ..contracts.result import Result
from ..contracts.store import Entry, Store
from ..log.journal import Halted, Journal, Suspended
from ..log.state import State, start_key
from ..stores.nonblocking import off_loop
from ..threads import SparedTask, start_task
from ..tools.schema import OutputType
from . import cancels, inbox
from .commands import (
    CANCELLED,
    Command,
    Resume,
    Start,
    log_cancel,
    log_end,
    log_resume,
    log_start,
    other_metadata,
    report_to_caller,
    run_of_repeat,
)
from .reader import Reader
from .run import Outcome, run_agent
from .scope import AgentSpec, Execution, Scope, enclosing_scope, leave_to_a_worker
from .waits import describe_waits
from .writer import Writer

_PAUSE_SECONDS = 1  # a longer gap is logged, so that it does not count as work


class Advanced(NamedTuple):
    """What `advance` returns. Only `result` is set if there was nothing to run."""

    result: Result | None
    outcome: Outcome | None = None
    execution: Execution | None = None


def _no_agent(options: Mapping[str, Any], metadata: Mapping[str, Any]) -> AgentSpec:
    raise ConfigError("This session was opened without its agent, so it cannot run.")


class Runner(Writer):
    """Starts, advances and cancels the runs of one session."""

    def __init__(
        self,
        store: Store,
        session: str,
        build_spec: Callable[[Mapping[str, Any], Mapping[str, Any]], AgentSpec] = _no_agent,
    ) -> None:
        super().__init__(store, session)
        self._build_spec = build_spec
        self.settings: dict[str, Any] = {}  # what the command needs to build this agent again
        self.metadata: dict[str, Any] | None = None  # what the session must have, if it is given
        self.new_execution: Callable[[Journal, RequestBuilder], Execution] = Execution
        self.wake: Callable[[str, bool], Awaitable[None]] = leave_to_a_worker  # another session
        # The options and output type of the run that was started here, as objects and not as JSON.
        self._given: tuple[ev.RunStarted, Mapping[str, Any], OutputType | None] | None = None
        # The same for each typed message that was posted here and has not started, by its key.
        self._posted: dict[str, tuple[Mapping[str, Any], OutputType]] = {}

    def _reset(self) -> None:
        super()._reset()
        self._builder = RequestBuilder()
        self.has_queue = False  # when it last held the lease, it left work in the inbox

    # Start, answer, advance and cancel

    async def advance(self, command: Command | None = None) -> Advanced:
        """Log the command. Then run the agent until the run ends or must wait.

        With no command, go on with an open run, or with what the inbox has for the session.
        """
        try:
            return await self._advance(command)
        except asyncio.CancelledError:
            if not (self._claim or self._state.is_open or self._state.run.is_waiting):
                self.cancel_wanted = False  # or it would cancel the next run
            raise

    async def _advance(self, command: Command | None) -> Advanced:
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
            try:
                if command:
                    await self._log(journal, command, entries, opening, seen)
                else:
                    await self._log_next(journal, entries)
            except asyncio.CancelledError:
                if journal.state.seq > before and not execution.leaving:  # its start is stored
                    log_cancel(journal)
                    await journal.commit()
                raise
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
        return bool(start.key and run_of_repeat(start, await self.refresh()))

    async def post(self, start: Start, steer: bool) -> str:
        """Put a message into the inbox, and return the key under which the log will have it."""
        if await self.has_taken(start):
            return start.stored_key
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
            waits = (await Reader(self.store, session).refresh()).run.waits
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
        if not (seq := command.key and run_of_repeat(command, await self.refresh())):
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
                log_cancel(journal)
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
                log_cancel(journal)
        except SessionBusy:
            state = await self.refresh()
            entry = inbox.cancel(state)
            await off_loop(self.store.post, self.session, state.run.started.agent, entry)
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

        async def run() -> Outcome:
            outcome = await self.run_once(execution, spec)
            journal.restrict_to(caller)  # tasks that the agent left running take no more steps
            return outcome

        self._task = start_task(run())
        try:
            with cancels.watching(journal, self.interrupt):
                outcome = await self._task
        except asyncio.CancelledError:  # the task was cancelled before it began
            outcome = CANCELLED
        finally:
            self._task = None
        left_open = execution.leaving and outcome.status in ("cancelled", "failed")
        if outcome.status == "waiting":
            await inbox.set_timer(journal, journal.state.run.started.agent)
        if not left_open:
            if journal.state.run.started.call:
                await off_loop(report_to_caller, journal, outcome.status)
            log_end(journal, outcome, execution.partial_text())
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
            outcome = CANCELLED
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
        if posted := self._posted.pop(start_key(started.key), None):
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
                log_cancel(journal)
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
            log_resume(journal, Resume(), 0, self.settings)
        elif started := inbox.next_message(state, entries):
            if started.notice:  # its sender did not have the agent, whose context it needs
                whole, _ = await self._opening(Start(started.input, key=started.key))
                settings = self.settings or state.run.started.settings
                started = replace(whole, notice=started.notice, settings=settings)
            await log_start(journal, Start(started.input), started)
            # If the entry stayed, each step would read the inbox, and workers would find it due.
            await off_loop(self.store.update_inbox, self.session, [start_key(started.key)], (), ())

    async def _log(
        self,
        journal: Journal,
        command: Command,
        entries: list[Entry],
        opening: tuple[ev.RunStarted, AgentSpec] | None,
        seen: int,
    ) -> int:
        state = journal.state
        if earlier := run_of_repeat(command, state):
            return earlier
        if isinstance(command, Resume):  # not committed yet, so a `LogMismatch` uses up no answer
            self.require(state)
            log_resume(journal, command, seen, self.settings)
        elif entries and opening and inbox.owner(state, entries) not in (None, opening[0].metadata):
            raise other_metadata(self.session)
        elif entries and inbox.next_message(state, [e for e in entries if e.kind != "outcome"]):
            raise SessionBusy(
                f"Session {self.session!r} has queued messages, which come first. "
                'Send with when_busy="queue", or let agent.work() take them.'
            )
        else:
            assert opening
            await log_start(journal, command, opening[0])
            self._given = state.run.started, command.options, opening[1].output
        return state.run.started.seq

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


def check_session_id(id: object) -> None:
    if not (isinstance(id, str) and 0 < len(id) <= 200 and id.isprintable()):
        raise ConfigError(f"A session id is 1 to 200 printable characters, not {id!r:.80}.")


def _script_steps(call: Any, scope: Scope) -> Any:
    from .script_steps import ScriptSteps  # on first use, since most runs have no script

    return ScriptSteps(call, scope)


def _without_images(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "images"}
