"""The session operations that all of the server's protocols share: submit input, read events."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, Mapping, Sequence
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
from ..runtime import worker
from ..runtime.commands import Resume, Start
from ..runtime.inbox import SERVED, keeps_rules, next_message, untaken
from ..runtime.runner import Runner
from ..runtime.schedules import may_advance
from ..stores.nonblocking import off_loop
from ..threads import in_thread

if TYPE_CHECKING:
    from ..temporal import Workers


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
        self._settings = {**settings, SERVED: True} if settings else {}
        self._workers, self._local = workers, worker.Worker()  # it stays idle if there are workers
        self._polling: asyncio.Task[None] | None = None
        self._closing = self._closed = False
        self._unfinished: dict[str, dict[str, list[Delta]]] = {}  # replies so far, by session, step
        add_observer(agent, self._observe)

    async def open(self) -> None:
        """Begin to wake the sessions that are due, queued or interrupted.

        A terminal's run is left alone, unless a server was the last to resume it, or has put a
        message into its inbox.
        """

        def is_ours(state: State) -> bool:
            served = state.run.started.settings.get(SERVED) or state.run.settings.get(SERVED)
            served = served or not (self._settings and state.seq)
            return bool(served) and self.may_write(state) and not self._other_strategy(state)

        def open_session(id: str) -> Runner:
            (runner := runner_of(self.agent.session(id))).settings = self._settings
            return runner

        polling = worker.poll(
            *(self.store, self.agent.name, open_session, is_ours, self._wake, self._local),
            settings=self._settings,
            start_slot=None if self._workers else self._wake,  # workers run their own schedules
            takes_over=self._takes_over,
        )
        self._polling = asyncio.create_task(polling)

    async def _takes_over(self, runner: Runner) -> bool:
        """Whether the inbox has a message that was sent to a server, and this one may run it."""
        entries, state = await off_loop(self.store.inbox, runner.session), await runner.refresh()
        messages = untaken(state, entries)
        if not (any(m.settings.get(SERVED) for m in messages) and self.may_write(state, messages)):
            return False
        if next_message(state, entries):  # the run before it is over, whoever began that
            return True
        may_resume = may_advance(state.run.started, self.agent.name, self._settings)
        return may_resume and not self._other_strategy(state)

    async def close(self) -> None:
        self._closing = True
        if self._polling:
            self._polling.cancel()
        await self._local.close()
        self._closed = True

    async def _wake(self, runner: Runner) -> None:
        if self._workers:
            await self._workers.wake(runner.session)
        else:
            self._local.wake(runner)

    async def session(self, id: str) -> Session:
        session = self.agent.session(id)
        if not (await runner_of(session).refresh()).seq:
            raise NotFound(f"There is no session {id!r}.")
        return session

    def may_write(self, state: State, messages: Sequence[ev.RunStarted] = ()) -> bool:
        """Whether this server may continue a session, and start the `messages` in its inbox.

        It must not loosen a terminal's rules.
        """
        started = state.run.started
        # A terminal may add rules when it resumes. Temporal's workers log and keep their own.
        latest = {} if self._workers else state.run.settings
        others = started.settings, latest, *(message.settings for message in messages)
        keeps = all(other.get(SERVED) or keeps_rules(self._settings, other) for other in others)
        return keeps and belongs(started, self.agent.name, self._settings)

    @property
    def workspace(self) -> str | None:
        """The folder of the agent's file tools. Only the command's agents are known to have one."""
        return self._settings.get("workspace")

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
        if not (text.strip() or options.get("images")):
            raise ConfigError("The input is empty.")
        await self._require_writable(session)
        started = await runner_of(session).submit(Start(text, options, key, history))
        await self._wake(runner_of(session))
        return started

    async def resume(self, session: Session, command: Resume) -> ev.RunStarted:
        self._require_strategy(session, await self._require_writable(session))
        started = await runner_of(session).submit(command)
        await self._wake(runner_of(session))
        return started

    async def cancel(self, session: Session, key: str = "") -> None:
        """A cancel may log nothing, or be logged by a worker. So its key is kept as an artifact."""
        await self._require_writable(session)
        name = f"cancel {_id_from(key)}"
        repeated = await off_loop(self.store.get_artifact, session.id, name)
        if not repeated:
            await (self._workers.cancel(session.id) if self._workers else self._cancel(session))
            if key:
                await off_loop(self.store.put_artifact, session.id, name, "done")

    async def _cancel(self, session: Session) -> None:
        await (runner := runner_of(session)).submit_cancel()
        self._local.faults.pop(session.id, None)
        for _ in range(500):  # so that the reply can say that it has stopped
            if not runner.cancel_wanted and not (await runner.refresh()).is_open:
                return
            await asyncio.sleep(0.01)
        if runner.cancel_wanted:
            raise StoreError(
                "The run has stopped, but the cancel is not stored yet. Send it again."
            )

    async def post(self, session: Session, start: Start, steer: bool) -> str:
        """Put a message into a session's inbox, and return its key there."""
        if not (start.text.strip() or start.options.get("images")):
            raise ConfigError("The input is empty.")
        await self._require_input_allowed(session)
        key = await runner_of(session).post(start, steer)
        await self._wake(runner_of(session))
        return key

    async def signal(self, session: Session, name: str, value: Any, key: str) -> None:
        await self._require_input_allowed(session)
        await runner_of(session).post_signal(self.agent.name, name, value, key)
        await self._wake(runner_of(session))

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

    async def _require_input_allowed(self, session: Session) -> None:
        """A message or a signal makes this server go on with a run that has not ended."""
        state = await self._require_writable(session)
        if state.is_open or state.run.is_waiting:
            self._require_strategy(session, state)

    def _require_strategy(self, session: Session, state: State) -> None:
        if strategy := self._other_strategy(state):
            raise SessionBusy(
                f"This run began with the {strategy} strategy, and the server uses another. Go on "
                f"with `minimal-agents approve`, `deny` or `resume` and the id {session.id}."
            )

    async def _require_writable(self, session: Session) -> State:
        if self._closing:
            raise Stopping("The server is stopping. Send this again once it is back.")
        entries = await off_loop(self.store.inbox, session.id)
        state = await runner_of(session).refresh()
        if not self.may_write(state, untaken(state, entries)):
            raise SessionBusy(
                f"Session {session.id!r} belongs to another agent or workspace, or has stricter "
                "rules. Continue it there."
            )
        runner_of(session).settings = self._settings
        return state

    def follow(
        self, session: Session, after: int = 0, forever: bool = False
    ) -> AsyncGenerator[ev.Event | Delta | None]:
        """Yield stored, then live events and deltas until the run ends or waits; None when idle."""

        def goes_on() -> bool | None:
            if self._closed or forever:
                return not self._closed
            return False if self.fault_of(session.id) else None

        def deltas() -> list[Delta]:
            return [
                delta for reply in self._unfinished.get(session.id, {}).values() for delta in reply
            ]

        return worker.follow(runner_of(session), after, deltas, goes_on)

    async def outcome(self, session: Session, started: ev.RunStarted) -> Result:
        """Wait until a run ends or waits. It need not be the session's latest run."""
        if (await runner_of(session).refresh()).run.started.seq == started.seq:
            async with contextlib.aclosing(self.follow(session, started.seq)) as items:
                async for item in items:
                    if isinstance(item, ev.RunStarted):
                        break
        if result := await worker.result_of(runner_of(session), started.seq):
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


def _id_from(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:16]
