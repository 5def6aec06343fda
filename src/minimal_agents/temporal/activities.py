"""What a worker does for a workflow. Temporal may run either twice; the log makes that safe."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from ..contracts import events as ev
from ..contracts.errors import ConfigError, SessionBusy, StoreError
from ..core import AgentBase, Session
from ..core.session import belongs, runner_of

_BEAT_SECONDS = 1


class Activities:
    def __init__(self, agent: AgentBase, settings: Mapping[str, Any]) -> None:
        self._agent, self._settings = agent, settings

    @activity.defn
    async def advance(self, session_id: str) -> bool:
        """Advance a session's open run, and return whether it now waits for a person."""
        with self._opened(session_id) as session:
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
            result = work.result()
        return bool(result and result.pending)

    @activity.defn
    async def cancel(self, session_id: str, seen: int) -> None:
        """Cancel the run that was open at event `seen`, but not its resumption or the next run."""
        with self._opened(session_id) as session:
            if not any(map(_outdates_a_cancel, session.events(seen))):
                session.cancel()

    @contextlib.contextmanager
    def _opened(self, id: str) -> Iterator[Session]:
        """Only an error's kind goes to Temporal, since its text may quote the conversation."""
        try:
            session = self._agent.session(id)
            if not (state := runner_of(session).state()).seq:
                raise ConfigError("It is not in this worker's store.")
            places = self._settings if state.run.started.settings else {}  # a program names none
            if not belongs(session, places):
                raise ConfigError("It was begun with another agent, folder or workspace.")
            yield session
            return
        except Exception as error:
            if not isinstance(error, SessionBusy):
                logging.getLogger("minimal_agents").error("Session %s stopped: %s", id, error)
            kind, passing = type(error).__name__, isinstance(error, StoreError)
        raise ApplicationError("See the worker's log.", type=kind, non_retryable=not passing)


def _outdates_a_cancel(event: ev.Event) -> bool:
    cancelled = isinstance(event, ev.RunEnded) and event.status == "cancelled"
    return cancelled or isinstance(event, ev.RunStarted)
