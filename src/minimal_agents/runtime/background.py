"""Calls of a tool that has `background=True`.

Each one is the only step of a session of its own. There it is judged, waits for a person and runs
like any other call, while the conversation goes on. Its outcome comes back through the inbox.
"""

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.store import Entry, Store
from ..contracts.text import as_text
from ..contracts.tools import ToolErrorCode, ToolResponse
from ..log.journal import Journal
from ..log.state import State
from ..stores.nonblocking import off_loop
from ..tools.base import Tool
from . import inbox
from .scope import Scope

_LATER = "Its outcome will come in a later message. Do not call it again, or say that it is done."
_STOPPED = "has stopped with an error. It has no outcome until an operator resumes or cancels it."


def path_to(scope: Scope, tool: Tool) -> list[str] | None:
    """Name the sub-agents and handoffs that lead to a tool, or None if no such path does."""
    path = [agent.via for agent in scope.agents[1:]]
    return path if all(path) and any(own is tool for own in scope.spec.tools()) else None


def scope_at(scope: Scope, call: ev.BackgroundCall) -> tuple[Scope, Tool]:
    """Follow a call's path, so that the policy of every agent on it applies."""

    def find(name: str) -> Tool:
        if tool := next((tool for tool in scope.spec.tools() if tool.name == name), None):
            return tool
        raise ConfigError(f"{scope.spec.name} no longer has the tool {name!r}, which a call needs.")

    for name in call.path:
        spec = find(name).spec_for(scope.state.metadata)  # type: ignore[attr-defined]
        scope = Scope(scope.execution, scope.key, spec, scope.input, scope)
    return scope, find(call.tool)


async def start(scope: Scope, session: str, call: ev.BackgroundCall, asks: bool) -> ToolResponse:
    """Give the call to its session. Doing so again changes nothing."""
    journal, run = scope.journal, scope.state.run.started
    title = f"{call.tool}({as_text(call.arguments):.2000})"
    started = ev.RunStarted(
        run.agent, title, settings=run.settings, key="call", metadata=scope.state.metadata
    )
    with journal.storing():
        entry = inbox.message(replace(started, call=call), steer=False)
        await off_loop(journal.store.post, session, run.agent, entry)
    if not scope.execution.leaving:  # with `asks`, whoever looks for its question next finds it
        await scope.execution.wake(session, asks)
    doing = "waits for a person's approval" if asks else "is running"
    return ToolResponse.success(f"This call {doing} in the background, as {session}. {_LATER}")


async def already_under_way(journal: Journal, session: str) -> ToolResponse | None:
    """Answer a call that equals the one in `session`, if the model has not had that outcome."""
    outcomes = {f"start {session} ended", f"start {session} cancelled"}
    if session not in journal.state.background_calls():
        return None
    store = journal.store
    with journal.storing():  # in the order in which a call moves, so that it is never missed
        waiting = await off_loop(store.inbox, session)
        log = await off_loop(store.read, session)
        mail = await journal.inbox()
    state = State().fold(log, session)
    status = state.run.ended and state.run.ended.status
    if status == "failed":
        return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, f"An equal call {_STOPPED}")
    if not any(entry.key in outcomes for entry in mail):
        if not (waiting or log):  # its session was deleted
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
        f"[Not from the user.] The background call {session}, {started.input:.300}, {outcome}",
        key=f"{session} {kind}",
        metadata=state.metadata,
        notice=ev.Notice(unknown, state.variables.untrusted, bool(artifact)),
    )
    store.post(to, started.agent, Entry(f"start {message.key}", "outcome", started=message))
