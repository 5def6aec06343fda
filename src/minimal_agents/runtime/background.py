"""Calls of a tool that has `background=True`.

Each one is the only step of a session of its own. There it is judged, waits for a person and runs
like any other call, while the conversation goes on. Its outcome comes back through the inbox.
"""

import secrets
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.store import Entry, Store
from ..contracts.text import NOT_FROM_USER, as_text
from ..contracts.tools import ToolErrorCode, ToolResponse
from ..log.journal import Journal
from ..log.state import State, outcome_keys, start_key
from ..log.variables import BACKGROUND
from ..permission.policy import Verdict
from ..stores.nonblocking import off_loop
from ..tools.base import Tool
from . import inbox
from .call_step import AgentTool, ToolCallStep
from .gates import ask_if_needed, guard_effect
from .reader import Reader
from .scope import Scope

_LATER = "Its outcome will come in a later message. Do not call it again, or say that it is done."
_STOPPED = "has stopped with an error. It has no outcome until an operator resumes or cancels it."


def path_to(step: ToolCallStep) -> list[str] | None:
    """Name the sub-agents and handoffs by which a session of its own finds the call's tool.

    Return None if the call is not to run in such a session, or if no path leads to the tool.
    """
    tool, scope = step.tool, step.scope
    if not (tool and tool.background and step.for_model) or scope.state.run.started.call:
        return None
    path = [agent.via for agent in scope.agents[1:]]
    return path if all(path) and any(own is tool for own in scope.spec.tools()) else None


def scope_at(scope: Scope, call: ev.BackgroundCall) -> tuple[Scope, Tool]:
    """Follow a call's path, so that the policy of every agent on it applies."""

    def find(name: str) -> Tool:
        if tool := next((tool for tool in scope.spec.tools() if tool.name == name), None):
            return tool
        raise ConfigError(f"{scope.spec.name} no longer has the tool {name!r}, which a call needs.")

    for name in call.path:
        if not isinstance(leading := find(name), AgentTool):
            raise ConfigError(f"The tool {name!r} no longer leads to an agent, which a call needs.")
        spec = leading.spec_for(scope.state.metadata)
        scope = Scope(scope.execution, scope.key, spec, scope.input, scope)
    return scope, find(call.tool)


async def hand_over(
    step: ToolCallStep,
    verdict: Verdict,
    commit_start: Callable[[ToolCallStep, str], Awaitable[None]],
) -> ToolResponse | None:
    """Give a background call to a session of its own. Return None for any other call."""
    scope, started, path = step.scope, step.logged.started, path_to(step)
    if path is None or (not started.background if started else step.unknown_effect):
        return None
    async with scope.call_lock:
        if not step.logged.started:
            latest = scope.state.notes.get(note := BACKGROUND + step.effect)
            if latest and (same := await _already_under_way(scope.journal, latest)):
                return same
            guarded, earlier = guard_effect(step, verdict)
            if earlier:
                return earlier
            if guarded != verdict:
                await ask_if_needed(step, guarded)
            session = f"{scope.journal.session[:180]}~{secrets.token_hex(6)}"
            scope.note(note, session)
            await commit_start(step, session)
        started, untrusted = step.logged.started, scope.state.variables.untrusted
        assert started
        call = ev.BackgroundCall(
            scope.journal.session, started.seq, step.call.name, step.call.arguments, path, untrusted
        )
        return await _start(scope, started.background, call, verdict.action == "ask")


async def _start(scope: Scope, session: str, call: ev.BackgroundCall, asks: bool) -> ToolResponse:
    """Give the call to its session. Doing so again changes nothing."""
    journal, run = scope.journal, scope.state.run.started
    title = f"{call.tool}({as_text(call.arguments):.2000})"
    settings = run.settings | scope.state.run.settings  # a server may have taken the run over
    started = ev.RunStarted(
        run.agent, title, settings=settings, key="call", metadata=scope.state.metadata
    )
    with journal.storing():
        entry = inbox.message(replace(started, call=call), steer=False)
        await off_loop(journal.store.post, session, run.agent, entry)
    if not scope.execution.leaving:  # with `asks`, whoever looks for its question next finds it
        await scope.execution.wake(session, asks)
    doing = "waits for a person's approval" if asks else "is running"
    return ToolResponse.success(f"This call {doing} in the background, as {session}. {_LATER}")


async def _already_under_way(journal: Journal, session: str) -> ToolResponse | None:
    """Answer a call that equals the one in `session`, if the model has not had that outcome."""
    if session not in journal.state.background_calls():
        return None
    store = journal.store
    with journal.storing():  # in the order in which a call moves, so that it is never missed
        waiting = await off_loop(store.inbox, session)
        state = await Reader(store, session).refresh()
        mail = await journal.inbox()
    status = state.run.ended and state.run.ended.status
    if status == "failed":
        return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, f"An equal call {_STOPPED}")
    if not any(entry.key in outcome_keys(session) for entry in mail):
        if not (waiting or state.seq):  # its session was deleted
            return None
        if status:  # an outcome has gone to the original of this fork, or was rewound
            with journal.storing():
                await off_loop(report, store, session, state, status, journal.session)
    return ToolResponse.success(f"An equal call is already under way, as {session}. {_LATER}")


def report(store: Store, session: str, state: State, status: ev.Status, to: str = "") -> None:
    """Send the outcome to the conversation. Do it before the end is logged, so none is lost."""
    started = state.run.started
    if not (call := started.call) or status not in ("done", "cancelled", "failed"):
        return
    to = to or call.session
    if not store.read(to, call.seq - 1):  # the conversation was deleted
        return
    step = state.run.steps.get(f"{started.step}.1")
    end = step.ended if step and isinstance(step.ended, ev.ToolFinished) else None
    unknown = list(state.unknown_effects)
    if end:
        kind, outcome = "ended", f"has ended. Its result: {end.response.to_message()}"
    elif status == "failed":
        kind, outcome = "failed", _STOPPED
    else:
        known = "Its outcome is unknown." if unknown else "It did not end."
        kind, outcome = "cancelled", f"was cancelled. {known}"
    if artifact := end.artifact if end else "":
        store.put_artifact(to, artifact, store.get_artifact(session, artifact) or "")
    message = ev.RunStarted(
        started.agent,
        f"{NOT_FROM_USER} The background call {session}, {started.input:.300}, {outcome}",
        key=f"{session} {kind}",
        metadata=state.metadata,
        notice=ev.Notice(unknown, state.variables.untrusted, bool(artifact)),
    )
    store.post(to, started.agent, Entry(start_key(message.key), "outcome", started=message))
