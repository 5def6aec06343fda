"""A named conversation in a store."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.messages import Message
from ..contracts.model import Delta
from ..contracts.result import Result
from ..contracts.store import Store
from ..log.state import State
from ..runtime import session_log
from ..runtime.driver import CANCELLED, Outcome, advance
from ..runtime.journal import Journal, Watcher
from ..runtime.replay import replay
from ..runtime.scope import Scope
from ..tools.output import OutputType
from ..tools.results import to_plain
from . import working
from .attachments import read_images
from .working import Assignment

if TYPE_CHECKING:
    from .agent_base import AgentBase
    from .rewind import RewindReport


Observer = Callable[[str, ev.Event | Delta], None]  # given the session's id too


class Session:
    """Get one from `agent.session(id)`. It has one writer at a time, in any process."""

    def __init__(self, agent: "AgentBase", id: str, store: Store) -> None:
        self.id = id
        self._agent = agent
        self._log = session_log.SessionLog(store, id)
        self._log.watchers += [partial(observer, id) for observer in agent._observers]
        self._settings: dict[str, Any] = {}
        self._task: asyncio.Task[Outcome] | None = None
        self._given: tuple[ev.RunStarted, Assignment] | None = None  # as the caller passed it

    async def send(self, text: str, **options: Any) -> Result:
        """Start a run. It takes `skill`, `skill_args`, `output_type`, `images`, model options."""
        return (await self._start(text, options))[0]

    async def stream(self, text: str, **options: Any) -> AsyncIterator[ev.Event | Delta]:
        """Like `send`, yielding events and the model's deltas. The last event is `run_ended`."""
        queue: asyncio.Queue[ev.Event | Delta | None] = asyncio.Queue()
        with self.watch(queue.put_nowait):
            sending = asyncio.ensure_future(self.send(text, **options))
            sending.add_done_callback(lambda _: queue.put_nowait(None))
            try:
                while (event := await queue.get()) is not None:
                    yield event
            finally:
                if sending.cancel() and self._log.journal:  # the reader has left early
                    self._log.journal.cancelled = True
                await asyncio.wait([sending])
            sending.result()

    async def resume(self) -> Result:
        """Go on with a run that crashed, failed or was cancelled. This is never consent."""
        return await self._resume(None)

    async def approve(self, step: str | None = None, *, answer: str = "") -> Result:
        """Say yes to the pending question at `step`, or to the first one, and go on."""
        return await self._resume(ev.HumanAnswered(True, answer, step=step or ""))

    async def deny(self, reason: str = "", *, step: str | None = None) -> Result:
        """Say no, and go on. The model is given the reason."""
        return await self._resume(ev.HumanAnswered(False, reason, step=step or ""))

    def cancel(self) -> None:
        """Stop the run, or withdraw its questions, from any thread. The session can continue."""
        with self._log.lock:
            if running := self._log.journal:
                running.cancelled, running.leaving = True, False
                if task := self._task:
                    task.get_loop().call_soon_threadsafe(task.cancel)
            else:
                self._log.cancel()

    def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        """A new session that has this one's events up to number `at`, and no unused approval."""
        branch = self._agent.session(id)
        self._log.fork(at, branch.id)
        return branch

    def rewind(self, to: int | None = None, *, dry_run: bool = False) -> "RewindReport":
        """Take files and conversation back to event `to`, or to before the last message."""
        from .rewind import rewind

        report = rewind(self._log, to, dry_run)
        if not dry_run and self is self._agent._own_session:
            self._agent._history[:] = self._log.state().turns
        return report

    async def replay(self) -> None:
        """Run the agent over the log with no model and no effect. Raises `LogMismatch`."""
        self._require(self._log.state())
        await replay(self._log.store, self.id, self.events(), self._work)

    def events(self, after: int = 0) -> list[ev.Event]:
        return self._log.store.read(self.id, after)

    @contextlib.contextmanager
    def watch(self, watcher: Watcher) -> Iterator[None]:
        """Within the block, call `watcher` with each event once it is stored, and each delta."""
        self._log.watchers.append(watcher)
        try:
            yield
        finally:
            self._log.watchers.remove(watcher)

    @property
    def result(self) -> Result | None:
        """How the latest run came out. None before the first, during one, and after a crash."""
        state = self._log.state()
        result = session_log.result_of(state, self.id)
        if result and result.status == "done" and (output := self._job(state).output):
            return replace(result, output=output.parse(result.text))
        return result

    def compact(self) -> None:
        """Have the conversation summarised before the next request, whatever its size."""
        with self._log.writing() as journal:
            self._require(journal.state)
            session_log.ask_to_compact(journal)

    def delete(self) -> None:
        """Remove the log, its artifacts and its snapshots for good."""
        from .rewind import delete

        delete(self._log.store, self.id)

    def _opening(
        self, text: str, options: dict[str, Any], key: str = ""
    ) -> tuple[ev.RunStarted, Assignment]:
        agent, options = self._agent, dict(options)
        images = read_images(options.pop("images", ()))
        job = working.assign(agent, text, options, working.overrides_run(agent))
        agent._kit(job, nested=False)  # so that a bad setting is raised, and logs nothing
        started = ev.RunStarted(
            agent.name,
            text,
            options=to_plain(job.options),
            guidance=job.guidance,
            output_schema=job.output.schema if job.output else None,
            settings=self._settings,
            images=images,
            key=key,
            rules=job.rules,
            recalled=job.recalled,
        )
        return started, job

    async def _start(
        self, text: str, options: dict[str, Any], history: list[Message] | None = None
    ) -> tuple[Result, Outcome]:
        started, job = self._opening(text, options)
        await self._let_cancelled_run_end()
        with self._log.writing() as journal:
            session_log.start_run(journal, started, history)
            self._given = journal.state.run.started, job
            return await self._advance(journal)

    async def _continue_history(self, text: str, options: dict[str, Any]) -> tuple[Result, Outcome]:
        """`agent.run`. Its caller got an error for any open question, and has chosen to move on."""
        await self._let_cancelled_run_end()
        if self._log.journal:
            raise SessionBusy(
                f"{self._agent.name} is already running, and has one history. "
                "For conversations side by side, use agent.session()."
            )
        if self._log.state().run.pending:
            self.cancel()
        return await self._start(text, options, self._agent._turns())

    async def _resume(self, answer: ev.HumanAnswered | None) -> Result:
        await self._let_cancelled_run_end()
        with self._log.writing() as journal:
            self._require(journal.state)
            if answer is None and journal.state.run.finished and (result := self.result):
                return result
            session_log.resume_run(journal, self._settings, answer)
            return (await self._advance(journal))[0]

    async def _let_cancelled_run_end(self) -> None:
        if self._log.journal:
            await asyncio.sleep(0.01)  # a stream that was dropped is closed by a task of its own
        while self._log.journal and self._log.journal.cancelled:
            await asyncio.sleep(0.005)

    async def _advance(self, journal: Journal) -> tuple[Result, Outcome]:
        caller = asyncio.current_task()
        assert caller
        cancellations = caller.cancelling()
        self._task = asyncio.ensure_future(advance(journal, self._work))
        try:
            outcome = await self._task
        except asyncio.CancelledError:  # before its first line
            outcome = CANCELLED
        finally:
            self._task = None
        session_log.end_run(journal, outcome)
        if journal.state.run.finished and self is self._agent._own_session:
            self._agent._history[:] = journal.state.turns
        if caller.cancelling() > cancellations:  # the caller's own task was cancelled
            raise asyncio.CancelledError
        result = session_log.result_of(journal.state, self.id)
        assert result
        typed = journal.state.run.started.output_schema is not None and outcome.status == "done"
        return replace(result, output=outcome.value if typed else None), outcome

    async def _work(self, journal: Journal) -> Outcome:
        agent, job = self._agent, self._job(journal.state)
        scope = Scope(journal, journal.state.run.started.step, agent._kit(job, nested=False))
        others: working.Histories = {}
        token = working.histories.set(others)
        try:
            outcome = await working.work(agent, scope, job)
        finally:
            working.histories.reset(token)
        if self is agent._own_session and not journal.strict:  # named sessions must not mix
            for nested, history in others.values():
                nested._history[:] = history
        return outcome

    def _job(self, state: State) -> Assignment:
        """The latest run's assignment: as it was given in this process, or else as logged."""
        agent, started = self._agent, state.run.started
        if self._given and self._given[0] == started:
            return self._given[1]
        output = None if agent.output_type is None else OutputType(agent.output_type)
        if started.output_schema != (output and output.schema):
            output = None if started.output_schema is None else OutputType(started.output_schema)
        logged = started.guidance, working.overrides_run(agent), started.rules, started.recalled
        return Assignment(started.input, started.options, output, *logged)

    def _require(self, state: State) -> None:
        if not state.seq:
            raise ConfigError(f"There is no session {self.id!r} in this store.")
