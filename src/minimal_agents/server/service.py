"""The session operations that all of the server's protocols share: submit input, read events."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy
from ..contracts.messages import Message
from ..contracts.model import Delta
from ..contracts.result import Result
from ..core import AgentBase, Session
from ..core.agent_base import add_observer, store_of
from ..core.session import belongs, runner_of
from ..log.state import State
from ..runtime.runner import Resume, Start

if TYPE_CHECKING:
    from ..temporal import Workers

_POLL_SECONDS = 0.3  # for events that another process writes
_SERVED = "served"
_RESTRICTIONS = ("deny", "ask", "hide")


class NotFound(AgentError):
    """There is no such session."""


class Stopping(AgentError):
    """The server is stopping."""


class Service:
    """Serves one agent. `settings` are logged in each run. Without `workers`, runs execute here."""

    def __init__(
        self,
        agent: AgentBase,
        settings: Mapping[str, Any] = {},
        workers: "Workers | None" = None,
    ) -> None:
        self.agent, self.store = agent, store_of(agent)
        self._settings = {**settings, _SERVED: True} if settings else {}
        self._local = LocalDispatcher(agent)  # it stays idle if there are workers
        self._dispatcher = workers or self._local
        self._closing = self._closed = False
        self._unfinished: dict[str, dict[str, list[Delta]]] = {}  # replies so far, by session, step
        add_observer(agent, self._observe)

    async def open(self) -> None:
        """Resume the runs that a server left unfinished, but not those of a terminal."""
        for id in [info.id for info in self.store.sessions() if info.status == "interrupted"]:
            try:
                session = self.agent.session(id)
                logged = runner_of(session).state().run.started.settings
                served = logged.get(_SERVED) or not self._settings
                if served and self.may_write(session) and not self._other_strategy(session):
                    await self._dispatcher.wake(id)
            except AgentError as error:
                logging.getLogger("minimal_agents").error("Session %s is left: %s", id, error)

    async def close(self) -> None:
        self._closing = True
        await self._local.close()
        self._closed = True

    def session(self, id: str) -> Session:
        session = self.agent.session(id)
        if not runner_of(session).state().seq:
            raise NotFound(f"There is no session {id!r}.")
        return session

    def may_write(self, session: Session) -> bool:
        """Whether this server may continue a session. It must not loosen the terminal's rules."""
        theirs, ours = runner_of(session).state().run.started.settings, self._settings
        keeps = all({*theirs.get(key, ())} <= {*ours.get(key, ())} for key in _RESTRICTIONS)
        keeps &= theirs.get("mode") != "read-only" or ours.get("mode") == "read-only"
        return belongs(session, ours) and bool(keeps or theirs.get(_SERVED))

    def fault_of(self, id: str) -> str:
        return self._local.faults.get(id, "")

    async def submit(
        self,
        session: Session,
        text: str,
        options: dict[str, Any],
        key: str = "",
        history: list[Message] | None = None,
    ) -> ev.RunStarted:
        if not text.strip():
            raise ConfigError("The input is empty.")
        runner = runner_of(self._writable(session))
        started = await runner.submit(Start(text, options, key, history))
        await self._dispatcher.wake(session.id)
        return started

    async def answer(self, session: Session, answer: ev.HumanAnswered | None) -> None:
        self._writable(session)
        if strategy := self._other_strategy(session):
            raise SessionBusy(
                f"This run began with the {strategy} strategy, and the server uses another. Go on "
                f"with `minimal-agents approve`, `deny` or `resume` and the id {session.id}."
            )
        await runner_of(session).submit(Resume(answer))
        await self._dispatcher.wake(session.id)

    async def cancel(self, session: Session) -> None:
        await self._dispatcher.cancel(self._writable(session).id)

    def _other_strategy(self, session: Session) -> str:
        """Return an unfinished run's strategy if it differs from this agent's."""
        run = runner_of(session).state().run
        began: str = run.started.settings.get("began_as", "")
        return "" if run.finished or began == self._settings.get("began_as") else began

    def _writable(self, session: Session) -> Session:
        if self._closing:
            raise Stopping("The server is stopping. Send this again once it is back.")
        if not self.may_write(session):
            raise SessionBusy(
                f"Session {session.id!r} belongs to another agent or workspace, or has stricter "
                "rules. Continue it there."
            )
        runner_of(session).settings = self._settings
        return session

    async def follow(
        self, session: Session, after: int = 0, forever: bool = False
    ) -> AsyncGenerator[ev.Event | Delta | None]:
        """Yield stored, then live events and deltas until the run ends or waits; None when idle."""
        live: asyncio.Queue[ev.Event | Delta] = asyncio.Queue()
        with session.watch(live.put_nowait):
            replies = self._unfinished.get(session.id, {}).values()
            backlog = [*session.events(after), *(delta for reply in replies for delta in reply)]
            while True:
                for item in backlog:
                    if isinstance(item, ev.Event):
                        if item.seq <= after:
                            continue
                        after = item.seq
                    yield item
                if live.empty() and (self._closed or not (forever or self._busy(session, after))):
                    return
                backlog = await self._next(session, live, after)
                if not backlog:
                    yield None

    def _busy(self, session: Session, after: int) -> bool:
        state = runner_of(session).state()
        if state.seq > after and not runner_of(session).is_writing:
            return True
        return state.is_open and not self.fault_of(session.id)

    async def _next(
        self, session: Session, live: asyncio.Queue[ev.Event | Delta], after: int
    ) -> list[ev.Event | Delta]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                item = await live.get()
            if not isinstance(item, ev.Event) or item.seq <= after + 1:
                return [item]
        return [*session.events(after)]

    async def outcome(self, session: Session, started: ev.RunStarted) -> Result:
        """Wait until a run ends or needs a person. It need not be the session's latest run."""
        if runner_of(session).state().run.started.seq == started.seq:
            async with contextlib.aclosing(self.follow(session, started.seq)) as items:
                async for item in items:
                    if isinstance(item, ev.RunStarted):
                        break
        state = runner_of(session).state()
        if state.run.started.seq != started.seq:
            log = session.events()
            later = (e.seq for e in log[started.seq :] if isinstance(e, ev.RunStarted | ev.Rewound))
            state = State().fold(log[: next(later, len(log) + 1) - 1], session.id)
        if result := state.result(session.id):
            return result
        if self._closing:
            raise Stopping(f"The server is stopping. Session {session.id} goes on once it is back.")
        return Result("failed", self.fault_of(session.id) or "The run was cut short.", session.id)

    def _observe(self, session: str, item: ev.Event | Delta) -> None:
        """Keep the deltas of replies in progress, for a client that connects in the middle."""
        if not isinstance(item, ev.Event):
            self._unfinished.setdefault(session, {}).setdefault(item.step, []).append(item)
        elif isinstance(item, ev.ModelAnswered | ev.ModelFailed):
            self._unfinished.get(session, {}).pop(item.step, None)
        elif isinstance(item, ev.RunEnded | ev.RunResumed):
            self._unfinished.pop(session, None)


class LocalDispatcher:
    """Advances each open run on a task of this process."""

    def __init__(self, agent: AgentBase) -> None:
        self._agent = agent
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.faults: dict[str, str] = {}  # why a run that is still open could not go on

    async def wake(self, session: str) -> None:
        """Have the session's open run advanced. It is harmless if there is none."""
        if session not in self._tasks:
            self.faults.pop(session, None)
            self._tasks[session] = asyncio.create_task(self._advance(self._agent.session(session)))

    async def cancel(self, session: str) -> None:
        self._agent.session(session).cancel()
        self.faults.pop(session, None)
        if task := self._tasks.get(session):
            await asyncio.wait([task], timeout=5)

    async def close(self) -> None:
        """Let each step in flight finish, and leave the runs open."""
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _advance(self, session: Session) -> None:
        try:
            while runner_of(session).state().is_open:  # the next input may have come meanwhile
                await runner_of(session).advance_as_worker()
        except SessionBusy:
            pass  # another process has it
        except AgentError as error:
            self.faults[session.id] = str(error)
            logging.getLogger("minimal_agents").error("Session %s stopped: %s", session.id, error)
        finally:
            del self._tasks[session.id]
