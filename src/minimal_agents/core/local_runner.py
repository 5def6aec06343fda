"""Carries runs on as tasks of this process."""

import asyncio
import logging

from ..contracts.errors import AgentError, SessionBusy
from .agent_base import AgentBase
from .handover import carry_on
from .session import Session


class LocalRunner:
    def __init__(self, agent: AgentBase) -> None:
        self._agent = agent
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.faults: dict[str, str] = {}  # why a run that is still open could not go on

    async def wake(self, session: str) -> None:
        if session not in self._tasks:
            self.faults.pop(session, None)
            self._tasks[session] = asyncio.create_task(self._carry(self._agent.session(session)))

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

    async def _carry(self, session: Session) -> None:
        try:
            while session._log.state().seq and not session._log.state().run.ended:
                await carry_on(session)  # by its end, the next input may have been accepted
        except SessionBusy:
            pass  # another process has it
        except AgentError as error:
            self.faults[session.id] = str(error)
            logging.getLogger("minimal_agents").error("Session %s stopped: %s", session.id, error)
        finally:
            del self._tasks[session.id]
