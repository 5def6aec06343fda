"""The session operations that all of the server's protocols share: submit input, read events."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.messages import Message
from ..contracts.model import Delta
from ..contracts.result import Result
from ..core import AgentBase, Session
from ..core.agent_base import add_observer, store_of
from ..core.session import belongs, runner_of
from ..log.state import State
from ..runtime.runner import Resume, Start
from ..stores.nonblocking import off_loop
from ..threads import in_thread

if TYPE_CHECKING:
    from ..temporal import Workers

_POLL_SECONDS = 0.3  # for events that another process writes
_RETRIES, _RETRY_SECONDS = 150, 2  # while the store is locked or down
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
        for id in [info.id for info in await off_loop(self.store.sessions, None, "interrupted")]:
            try:
                state = await runner_of(self.agent.session(id)).refresh()
                served = state.run.started.settings.get(_SERVED) or not self._settings
                if served and self.may_write(state) and not self._other_strategy(state):
                    await self._dispatcher.wake(id)
            except AgentError as error:
                logging.getLogger("minimal_agents").error("Session %s is left: %s", id, error)

    async def close(self) -> None:
        self._closing = True
        await self._local.close()
        self._closed = True

    async def session(self, id: str) -> Session:
        session = self.agent.session(id)
        if not (await runner_of(session).refresh()).seq:
            raise NotFound(f"There is no session {id!r}.")
        return session

    def may_write(self, state: State) -> bool:
        """Whether this server may continue a session. It must not loosen the terminal's rules."""
        theirs, ours = state.run.started.settings, self._settings
        keeps = all({*theirs.get(key, ())} <= {*ours.get(key, ())} for key in _RESTRICTIONS)
        keeps &= theirs.get("mode") != "read-only" or ours.get("mode") == "read-only"
        ours_too = belongs(state.run.started, self.agent.name, ours)
        return ours_too and bool(keeps or theirs.get(_SERVED))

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
        await self._require_writable(session)
        started = await runner_of(session).submit(Start(text, options, key, history))
        await self._dispatcher.wake(session.id)
        return started

    async def resume(self, session: Session, command: Resume) -> ev.RunStarted:
        if strategy := self._other_strategy(await self._require_writable(session)):
            raise SessionBusy(
                f"This run began with the {strategy} strategy, and the server uses another. Go on "
                f"with `minimal-agents approve`, `deny` or `resume` and the id {session.id}."
            )
        started = await runner_of(session).submit(command)
        await self._dispatcher.wake(session.id)
        return started

    async def cancel(self, session: Session, key: str = "") -> None:
        """A cancel may log nothing, or be logged by a worker. So its key is kept as an artifact."""
        await self._require_writable(session)
        name = f"cancel {_id_from(key)}"
        repeated = await off_loop(self.store.get_artifact, session.id, name)
        if not repeated:
            await self._dispatcher.cancel(session.id)
            if key:
                await off_loop(self.store.put_artifact, session.id, name, "done")

    async def fork(self, session: Session, at: int | None, key: str = "") -> Session:
        branch = self.opened_by(key and f"fork {session.id} {key}")
        if not (await runner_of(branch).refresh()).seq:
            await in_thread(session.fork, at, id=branch.id)
            if (await runner_of(branch).refresh()).is_open:  # the next start would pick it up
                await runner_of(branch).submit_cancel()
        return branch

    def opened_by(self, key: str) -> Session:
        """Return a new session, which is the same one for each request that has this key."""
        return self.agent.session(_id_from(key) if key else None)

    def _other_strategy(self, state: State) -> str:
        """Return an unfinished run's strategy if it differs from this agent's."""
        began: str = state.run.started.settings.get("began_as", "")
        return "" if state.run.finished or began == self._settings.get("began_as") else began

    async def _require_writable(self, session: Session) -> State:
        if self._closing:
            raise Stopping("The server is stopping. Send this again once it is back.")
        if not self.may_write(state := await runner_of(session).refresh()):
            raise SessionBusy(
                f"Session {session.id!r} belongs to another agent or workspace, or has stricter "
                "rules. Continue it there."
            )
        runner_of(session).settings = self._settings
        return state

    async def follow(
        self, session: Session, after: int = 0, forever: bool = False
    ) -> AsyncGenerator[ev.Event | Delta | None]:
        """Yield stored, then live events and deltas until the run ends or waits; None when idle."""
        live: asyncio.Queue[ev.Event | Delta] = asyncio.Queue()
        with session.watch(live.put_nowait):
            replies = self._unfinished.get(session.id, {}).values()
            deltas = [delta for reply in replies for delta in reply]
            stored = await off_loop(session.events, after)
            newer = [live.get_nowait() for _ in range(live.qsize())]  # they came during the read
            first = next((item.seq for item in newer if isinstance(item, ev.Event)), None)
            backlog = [*(e for e in stored if not first or e.seq < first), *deltas, *newer]
            while True:
                for item in backlog:
                    if isinstance(item, ev.Event):
                        if item.seq <= after:
                            continue
                        after = item.seq
                    yield item
                ended = self._closed or not (forever or await self._busy(session, after, live))
                if ended and live.empty():
                    return
                backlog = await self._next(session, live, after)
                if not backlog:
                    yield None

    async def _busy(
        self, session: Session, after: int, live: asyncio.Queue[ev.Event | Delta]
    ) -> bool:
        if not live.empty():
            return True
        state = await runner_of(session).refresh()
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
        return [*await off_loop(session.events, after)]

    async def outcome(self, session: Session, started: ev.RunStarted) -> Result:
        """Wait until a run ends or needs a person. It need not be the session's latest run."""
        if (await runner_of(session).refresh()).run.started.seq == started.seq:
            async with contextlib.aclosing(self.follow(session, started.seq)) as items:
                async for item in items:
                    if isinstance(item, ev.RunStarted):
                        break
        state = await runner_of(session).refresh()
        if state.run.started.seq != started.seq:
            log = await off_loop(session.events)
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
        runner = runner_of(self._agent.session(session))
        await runner.submit_cancel()
        self.faults.pop(session, None)
        if task := self._tasks.get(session):
            await asyncio.wait([task], timeout=5)
        if runner.cancel_wanted:
            raise StoreError(
                "The run has stopped, but the cancel is not stored yet. Send it again."
            )

    async def close(self) -> None:
        """Let each step in flight finish, and leave the runs open."""
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _advance(self, session: Session) -> None:
        try:
            await _advance_while_open(session)
        except AgentError as error:
            self.faults[session.id] = str(error)
            logging.getLogger("minimal_agents").error("Session %s stopped: %s", session.id, error)
        finally:
            del self._tasks[session.id]


async def _advance_while_open(session: Session) -> None:
    """Go on by itself after an outage of the store. That is safe, as resuming is never consent."""
    runner, failures = runner_of(session), 0
    while True:
        try:
            while (await runner.refresh()).is_open:  # the next input may have come meanwhile
                await runner.advance_as_worker()
            return
        except SessionBusy:  # another process may be advancing it, or only refusing a request
            await asyncio.sleep(_POLL_SECONDS)
        except StoreError as error:
            if (failures := failures + 1) > _RETRIES:
                raise
            logging.getLogger("minimal_agents").warning("Session %s waits: %s", session.id, error)
            await asyncio.sleep(_RETRY_SECONDS)


def _id_from(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:16]
