"""A named conversation in a store."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from ..contracts import events as ev
from ..contracts.model import Delta
from ..contracts.result import Result
from ..contracts.store import Store
from ..log.journal import Watcher
from ..log.variables import COMPACT
from ..runtime.branches import fork
from ..runtime.replay import replay
from ..runtime.runner import Advanced, Answer, Command, Resume, Runner, Start
from ..runtime.scope import AgentSpec
from ..tools.results import to_response

if TYPE_CHECKING:  # it is imported on first use, because it loads the file tools
    from .rewind import RewindReport

Observer = Callable[[str, ev.Event | Delta], None]  # a watcher that also gets the session's id


class Agent(Protocol):
    """What a session needs of its agent."""

    _observers: list[Observer]

    def session(self, id: str | None = None) -> "Session": ...

    def _spec(self, options: Mapping[str, Any]) -> AgentSpec: ...

    def _update_history(self, session: "Session", advanced: Advanced | None = None) -> None: ...


class Session:
    """A conversation whose every step is stored. Get one from `agent.session(id)`.

    Any process can open the same id and go on with it. One process at a time may write to it.
    """

    def __init__(self, agent: Agent, id: str, store: Store) -> None:
        self.id = id
        self._agent = agent
        self._runner = Runner(store, id, agent._spec)
        self._runner.watchers += [partial(observer, id) for observer in agent._observers]

    async def send(self, text: str, **options: Any) -> Result:
        """Start a run, and return when it ends or waits for a person.

        The options are `skill`, `skill_args`, `output_type`, `images`, and those of the model.
        """
        return await self._advance(Start(text, options, previous="interrupted"))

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
                if sending.cancel():  # the reader has left early
                    self._runner.interrupt()
                await asyncio.wait([sending])
            sending.result()

    async def resume(self) -> Result:
        """Go on with a run that crashed, failed or was cancelled. This is never consent."""
        return await self._advance(Resume())

    async def approve(
        self, step: str | None = None, *, answer: str = "", seq: int | None = None
    ) -> Result:
        """Say yes to a pending question, and go on.

        Name the question by its `seq`, so that an answer that comes late or twice is refused. With
        only a `step` it answers whatever waits there now, and with neither, the first question.
        """
        return await self._advance(Resume(Answer(True, answer, seq, step)))

    async def deny(
        self, reason: str = "", *, step: str | None = None, seq: int | None = None
    ) -> Result:
        """Say no to a pending question, named as for `approve`. The model is given the reason."""
        return await self._advance(Resume(Answer(False, reason, seq, step)))

    async def resolve(self, result: Any, *, seq: int | None = None) -> Result:
        """Answer a question about an unknown outcome: the call happened, and returned `result`."""
        return await self._advance(Resume(Answer(False, seq=seq, result=to_response(result))))

    def cancel(self) -> None:
        """Stop the run, or withdraw its questions, from any thread. The session can continue."""
        self._runner.cancel()

    def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        """Copy the events up to number `at` into a new session. No unused approval is copied."""
        branch = self._agent.session(id)
        fork(self._runner, at, branch.id)
        return branch

    def rewind(self, to: int | None = None, *, dry_run: bool = False) -> "RewindReport":
        """Take files and conversation back to event `to`, or to before the last message."""
        from .rewind import rewind

        report = rewind(self._runner, to, dry_run)
        if not dry_run:
            self._agent._update_history(self)
        return report

    async def replay(self) -> None:
        """Run the agent over the log with no model and no effect. Raises `LogMismatch`."""
        await replay(self._runner)

    def events(self, after: int = 0) -> list[ev.Event]:
        """Return the stored events whose number is greater than `after`."""
        return self._runner.store.read(self.id, after)

    @contextlib.contextmanager
    def watch(self, watcher: Watcher) -> Iterator[None]:
        """Within the block, call `watcher` with each event once it is stored, and each delta."""
        self._runner.watchers.append(watcher)
        try:
            yield
        finally:
            self._runner.watchers.remove(watcher)

    @property
    def result(self) -> Result | None:
        """How the latest run ended. It is None before the first, during one, and after a crash."""
        return self._runner.result()

    def compact(self) -> None:
        """Have the conversation summarised before the next request, whatever its size."""
        with self._runner.writing() as journal:
            self._runner.require(journal.state)
            journal.add(ev.Noted(COMPACT, True))

    def delete(self) -> None:
        """Remove the log, its artifacts and its snapshots for good."""
        from .rewind import delete

        delete(self._runner.store, self.id)

    async def _advance(self, command: Command) -> Result:
        advanced = await self._runner.advance(command)
        self._agent._update_history(self, advanced)
        assert advanced.result
        return advanced.result


def runner_of(session: Session) -> Runner:
    """Return a session's runner, for the command, the server and workers."""
    return session._runner


def belongs(started: ev.RunStarted, agent: str, settings: Mapping[str, Any]) -> bool:
    """Whether a session is new, or its latest run was this agent's, in the same places."""
    same = all(started.settings.get(key) == settings.get(key) for key in ("workspace", "folder"))
    return not started.seq or (same and started.agent == agent)
