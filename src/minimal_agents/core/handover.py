"""Take a request now and work on it later, perhaps in another process.

A server or a worker uses these in place of `send` and `approve`. Once a request is accepted it is
in the log, so whoever carries the run on needs only the session's id.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, Protocol

from ..contracts import events as ev
from ..contracts.errors import ConfigError, SessionBusy
from ..contracts.messages import Message
from ..contracts.result import Result
from ..contracts.text import clean
from ..runtime import session_log
from .session import Session

_LEAVING_SECONDS = 0.5
_PAUSE_SECONDS = 1  # a longer gap is logged, so that it does not count as work


class Runner(Protocol):
    """Whatever calls `carry_on`: tasks in this process, or workers elsewhere."""

    async def wake(self, session: str) -> None:
        """Have the session's open run carried on. It is harmless if there is none."""

    async def cancel(self, session: str) -> None: ...


def settings_of(session: Session) -> dict[str, Any]:
    """What the command noted when the latest run began. Nothing, if a program began it."""
    return session._log.state().run.started.settings


def belongs(session: Session, settings: Mapping[str, Any]) -> bool:
    """Whether the session is new, or was this agent's in the same places. A store holds others."""
    started = session._log.state().run.started
    same = all(started.settings.get(key) == settings.get(key) for key in ("workspace", "folder"))
    return not started.seq or (same and started.agent == session._agent.name)


async def accept_input(
    session: Session,
    text: str,
    options: dict[str, Any] | None = None,
    *,
    key: str = "",
    history: list[Message] | None = None,
) -> ev.RunStarted:
    """Open a run. Given a `key` that it has seen, return the run that was opened then."""
    log = session._log
    if key not in log.state().keys:
        started, _ = session._opening(text, options or {}, key)
        await _let_writer_leave(session)
        with log.writing() as journal:
            if key not in journal.state.keys:
                if journal.state.seq and (journal.state.run.pending or not journal.state.run.ended):
                    raise SessionBusy(
                        f"Session {session.id!r} has a run under way. Wait for it, answer its "
                        "question, or cancel it."
                    )
                session_log.start_run(journal, started, history)
                return journal.state.run.started
    earlier = log.state().keys[key]
    if earlier.input != clean(text):
        raise ConfigError(f"The idempotency key {key!r} was already used for another input.")
    return earlier


async def accept_answer(session: Session, answer: ev.HumanAnswered | None) -> None:
    """Open a waiting run again with an answer or, given none, one that failed or was cancelled."""
    await _let_writer_leave(session)
    with session._log.writing() as journal:
        session._require(journal.state)
        if answer is not None or not journal.state.run.finished:
            session_log.resume_run(journal, session._settings, answer)


async def _let_writer_leave(session: Session) -> None:
    """A writer logs the end of a run a moment before it gives the session up."""
    state = session._log.state()
    if state.run.ended and (rest := state.time + _LEAVING_SECONDS - time.time()) > 0:
        try:
            with session._log.writing():
                pass
        except SessionBusy:
            await asyncio.sleep(min(rest, _LEAVING_SECONDS))


async def carry_on(session: Session, grace: float = 10) -> Result | None:
    """Advance the open run, if there is one, and return how the latest run came out.

    Cancelling this leaves the run open for the next process. The step in flight has `grace`
    seconds to finish, so that an orderly stop leaves no outcome unknown.
    """
    task = asyncio.ensure_future(_advance(session))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if (journal := session._log.journal) and not task.done():
            journal.leave()
            await asyncio.wait([task], timeout=grace)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise


async def _advance(session: Session) -> Result | None:
    if result := session.result:  # with no lease, which a person's answer may need
        return result
    with session._log.writing() as journal:
        state = journal.state
        if not state.seq or state.run.ended:
            return session.result
        if time.time() - state.time > _PAUSE_SECONDS:
            session_log.resume_run(journal, session._settings, None)
        return (await session._advance(journal))[0]
