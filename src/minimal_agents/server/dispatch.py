"""Has a submitted run advanced, by a task of this process or by a worker."""

import asyncio
import logging
from typing import Protocol

from ..contracts.errors import AgentError, SessionBusy
from ..core.agent_base import AgentBase
from ..core.session import Session, runner_of


class Dispatcher(Protocol):
    async def wake(self, session: str) -> None:
        """Have the session's open run advanced. It is harmless if there is none."""

    async def cancel(self, session: str) -> None: ...


class LocalDispatcher:
    """Advances each open run on a task of this process."""

    def __init__(self, agent: AgentBase) -> None:
        self._agent = agent
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.faults: dict[str, str] = {}  # why a run that is still open could not go on

    async def wake(self, session: str) -> None:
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
