"""Submits an agent's runs to Temporal workers, and runs such a worker."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.result import Result
from ..contracts.text import redact
from ..core import AgentBase, Session
from ..core.agent_base import store_of
from ..core.session import WhenBusy, began_in_a_terminal, belongs, runner_of, submit
from ..log.state import State
from ..runtime import worker
from ..runtime.answers import Answer
from ..runtime.commands import Resume, Start
from ..runtime.runner import Runner
from ..runtime.schedules import may_advance
from ..stores.nonblocking import off_loop
from ..tools.results import to_response
from .workflow import SessionWorkflow

_POLL_SECONDS, _POLLS_A_CHECK = 0.2, 25
_OUTAGE_SECONDS = _CANCEL_SECONDS = 15
_BEAT_SECONDS = 1
_LOCAL = "127.0.0.1:7233"


class Workers:
    """Has an agent's runs advanced by workers on any machine that shares its store.

    `temporal` is an address or a connected client. It defaults to TEMPORAL_ADDRESS, and then to
    this machine. `queue` defaults to the agent's name.
    """

    def __init__(
        self,
        agent: AgentBase[Any],
        temporal: str | Client = "",
        *,
        queue: str | None = None,
    ) -> None:
        if getattr(store_of(agent), "path", True) is None:
            raise ConfigError("Workers share a store, so give the agent store=.")
        self._agent, self._temporal, self._queue = agent, temporal, queue or agent.name
        self._settings: Mapping[str, Any] = {}

    async def work(self, *, jobs: int = 50) -> None:
        """Be a worker until cancelled. Steps in flight may then finish, and the runs stay open."""
        activities = Activities(self._agent, self._settings)
        async with Worker(
            await self._client(),
            task_queue=self._queue,
            workflows=[SessionWorkflow],
            activities=[activities.advance, activities.cancel],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_concurrent_activities=jobs,
            max_heartbeat_throttle_interval=timedelta(seconds=5),  # Temporal Cloud bills each one
        ):
            # Temporal has the timers. This finds what other processes have put into an inbox.
            agent, woken = self._agent, dict[str, int]()

            async def wake(runner: Runner) -> None:
                if not await runner.has_work():
                    return
                # A run that a worker began by itself, such as a background call, has no workflow
                # to retry it. It is woken once at each event, in case it can never go on.
                if (state := await runner.refresh()).is_open:
                    if woken.get(runner.session) == state.seq:
                        return
                    woken[runner.session] = state.seq
                await self.wake(runner.session)

            def is_ours(state: State) -> bool:
                started = state.run.started
                places = self._settings if started.settings else {}
                return belongs(started, agent.name, places) and not began_in_a_terminal(started)

            def open_session(id: str) -> Runner:
                return runner_of(agent.session(id))

            await worker.poll(
                *(store_of(agent), agent.name, open_session, is_ours, wake, worker.Worker()),
                settings=self._settings,
                start_slot=lambda runner: self.wake(runner.session),
            )

    async def submit(
        self,
        session: str,
        text: str,
        *,
        key: str = "",
        when_busy: WhenBusy = "refuse",
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Like `Session.start`, for a worker to go on with. A `key` makes it safe to repeat."""
        opened = await off_loop(partial(self._agent.session, session, metadata=metadata))
        await submit(runner_of(opened), Start(text, options, key), when_busy)
        await self.wake(session)

    async def signal(self, session: str, name: str, value: Any = None, *, key: str = "") -> None:
        """Like `Session.signal`, for a worker to go on with."""
        runner = runner_of(self._agent.session(session))
        await runner.post_signal(self._agent.name, name, value, key)
        await self.wake(session)

    async def approve(
        self,
        session: str,
        step: str,
        *,
        answer: str = "",
        seq: int | None = None,
        arguments: Mapping[str, Any] | None = None,
        by: str = "",
    ) -> None:
        """Say yes to the question at `step`. With its `seq`, a stale answer is refused."""
        await self._answer(session, Answer(True, answer, seq, step, None, arguments, by))

    async def deny(
        self, session: str, step: str, *, reason: str = "", seq: int | None = None, by: str = ""
    ) -> None:
        """Say no to a pending question, which is named as for `approve`."""
        await self._answer(session, Answer(False, reason, seq, step, by=by))

    async def resolve(self, session: str, result: Any, *, seq: int) -> None:
        """Say that a call with an unknown outcome did happen, and returned `result`."""
        await self._answer(session, Answer(False, seq=seq, result=to_response(result)))

    async def resume(self, session: str) -> None:
        """Have a worker go on with a run that failed or was cancelled. It approves nothing."""
        await self._answer(session, None)

    async def result(self, session: str) -> Result:
        """Wait until the latest run ends, or needs a person."""
        runner = runner_of(self._agent.session(session))
        for poll in itertools.count(1):
            has_work, state = await runner.has_work(), await runner.refresh()
            if not (has_work or runner.is_writing):
                if result := runner.result(runner.require(state)):
                    return result
                if not state.is_open:
                    raise AgentError(f"Session {session!r} was rewound. Resume it, or send more.")
            if poll % _POLLS_A_CHECK == 0 and not await self._keep_going(session):
                break
            await asyncio.sleep(_POLL_SECONDS)
        raise AgentError(f"No worker can go on with session {session!r}; their logs say why.")

    async def cancel(self, session: str) -> None:
        """Stop the run on whichever worker has it, or withdraw its questions."""
        runner = runner_of(self._agent.session(session))
        runner.require(await runner.refresh())
        await runner.submit_cancel()
        await self.wake(session)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                while (await runner.refresh()).is_open:
                    await asyncio.sleep(_POLL_SECONDS)

    async def wake(self, session: str) -> None:
        """Have a worker look at the session. It is harmless if there is nothing to do."""
        await self._signal(session, "wake")

    async def _answer(self, session: str, answer: Answer | None) -> None:
        await runner_of(self._agent.session(session)).submit(Resume(answer))
        await self.wake(session)

    async def _signal(self, session: str, signal: str, *values: int) -> None:
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                await (await self._client()).start_workflow(
                    SessionWorkflow.run,
                    session,
                    id=f"{self._queue}/{session}",
                    task_queue=self._queue,
                    start_signal=signal,
                    start_signal_args=values,
                )
                return
            except RPCError as error:
                if time.monotonic() > deadline:
                    raise StoreError(
                        f"Temporal was not told about session {session!r} ({error}). Once it is "
                        "back, resume the session, whose input is logged, or cancel it again."
                    ) from error
                await asyncio.sleep(0.5)

    async def _keep_going(self, session: str) -> bool:
        """Restart the workflow if Temporal lost it. Return False if it failed or was stopped."""
        handle = (await self._client()).get_workflow_handle(f"{self._queue}/{session}")
        try:
            status = (await handle.describe()).status
        except RPCError as error:
            status = None if error.status == RPCStatusCode.NOT_FOUND else Status.RUNNING
        if status in (None, Status.COMPLETED):
            await self.wake(session)
        return status not in (Status.FAILED, Status.TERMINATED, Status.CANCELED)

    async def _client(self) -> Client:
        if isinstance(address := self._temporal, str):
            try:  # namespace, key and TLS come from Temporal's own variables
                settings: Any = ClientConfig.load_client_connect_config()
                address = address or settings.get("target_host") or _LOCAL
                self._temporal = await Client.connect(**settings | {"target_host": address})
            except (RuntimeError, ValueError) as error:
                raise ConfigError(
                    f"Temporal at {address} does not answer, or refuses this client "
                    f"({redact(str(error)):.300}). Check the address, TEMPORAL_API_KEY and the "
                    "TEMPORAL_TLS settings, or start a server with `temporal server start-dev`."
                ) from error
        assert isinstance(self._temporal, Client)
        return self._temporal


async def connect(workers: Workers, settings: Mapping[str, Any]) -> tuple[str, str]:
    """Give workers the command's settings, connect, and return the queue and the address."""
    workers._settings = settings
    return workers._queue, (await workers._client()).service_client.config.target_host


class Activities:
    """What a worker does for a workflow. Temporal may run each twice; the log makes that safe."""

    def __init__(self, agent: AgentBase[Any], settings: Mapping[str, Any]) -> None:
        self._agent, self._settings = agent, settings

    @activity.defn
    async def advance(self, session_id: str) -> bool | float:
        """Advance a session, and return whether it now waits, or the seconds until it is due."""
        async with self._opened(session_id) as session:
            started = (await runner_of(session).refresh()).run.started
            if not may_advance(started, self._agent.name, self._settings):
                raise SessionBusy("It is a schedule's run.")  # Temporal tries another worker
            work = asyncio.ensure_future(runner_of(session).advance_as_worker())
            try:
                while not (await asyncio.wait([work], timeout=_BEAT_SECONDS))[0]:
                    activity.heartbeat()
            except asyncio.CancelledError:
                details = activity.cancellation_details()
                if not (details and details.cancel_requested and runner_of(session).interrupt()):
                    work.cancel()  # this worker is stopping or has timed out: the run stays open
                await asyncio.gather(work, return_exceptions=True)
                raise
            work.result()
            run = (await runner_of(session).refresh()).run
            due = time.time() if await runner_of(session).has_work() else run.wake_time
        return run.is_waiting if due is None else max(due - time.time(), 0.001)

    @activity.defn
    async def cancel(self, session_id: str, seen: int) -> None:
        """Cancel the run that was open at event `seen`, but not its resumption or the next run."""
        async with self._opened(session_id) as session:
            if not any(map(_outdates_a_cancel, await off_loop(session.events, seen))):
                await runner_of(session).submit_cancel()

    @contextlib.asynccontextmanager
    async def _opened(self, id: str) -> AsyncIterator[Session]:
        """Open a session. Temporal gets only an error's type, as its text may be private."""
        try:
            session = self._agent.session(id)
            state = await runner_of(session).refresh()
            entries = await off_loop(store_of(self._agent).inbox, id)
            if not (state.seq or entries):
                raise ConfigError("It is not in this worker's store.")
            places = (
                self._settings if state.run.started.settings else {}
            )  # only the command logs any
            if not belongs(state.run.started, self._agent.name, places):
                raise ConfigError("It was begun with another agent, folder or workspace.")
            yield session
            return
        except Exception as error:
            if not isinstance(error, SessionBusy):
                logging.getLogger("minimal_agents").error("Session %s stopped: %s", id, error)
            kind, transient = type(error).__name__, isinstance(error, StoreError)
        raise ApplicationError("See the worker's log.", type=kind, non_retryable=not transient)


def _outdates_a_cancel(event: ev.Event) -> bool:
    cancelled = isinstance(event, ev.RunEnded) and event.status == "cancelled"
    return cancelled or isinstance(event, ev.RunStarted)
