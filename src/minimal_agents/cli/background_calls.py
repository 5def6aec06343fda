"""Finds and waits for a conversation's background calls, each of which has a session of its own."""

import asyncio
import contextlib

from ..contracts.errors import SessionBusy
from ..core import AgentBase, Session
from ..core.session import runner_of
from ..runtime.worker import has_own_work

_POLL_SECONDS = 0.05


def calls_of(agent: AgentBase, conversation: Session) -> list[Session]:
    """Return the session of each call whose outcome the conversation has not had."""
    return [agent.session(id) for id in runner_of(conversation).state().background_calls()]


def asking(agent: AgentBase, conversation: Session) -> Session | None:
    """Return the session whose question comes next: the conversation's own, or else a call's."""
    sessions = conversation, *calls_of(agent, conversation)
    return next((s for s in sessions if (result := s.result) and result.pending), None)


async def finish_calls(agent: AgentBase, conversation: Session) -> None:
    """Go on until each call has ended or waits, and the model has replied to each outcome."""
    while True:
        # The calls come first, since each one posts its outcome before it ends.
        runners = map(runner_of, (*calls_of(agent, conversation), conversation))
        if not (busy := [r for r in runners if r.is_writing or await has_own_work(r)]):
            return
        with contextlib.suppress(SessionBusy):  # usually a task of this process has it already
            await busy[0].advance_as_worker()
        await asyncio.sleep(_POLL_SECONDS)
