"""A person's answer, and the question that it belongs to."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.tools import ToolResponse
from ..log.state import State
from ..tools.results import to_plain


@dataclass(frozen=True)
class Answer:
    """A person's answer to the question at `seq` or `step`. With neither, to the first one."""

    approved: bool
    text: str = ""
    seq: int | None = None
    step: str | None = None
    result: ToolResponse | None = None  # "it happened, and this is the result"
    arguments: Mapping[str, Any] | None = None  # those that an approver changes
    by: str = ""


def event_for(answer: Answer, state: State, seen: int, session: str) -> ev.HumanAnswered:
    """Find the question that an answer names, among those asked up to the event `seen`.

    A step can be asked about twice; a seq cannot.
    """
    pending = [asked for asked in state.run.pending if asked.seq <= seen]
    advice = _how_to_go_on(state, session)
    if not pending:
        if calls := state.background_calls():
            advice += (
                " The question of a background call is in that call's own session, "
                f"such as {calls[-1]!r}."
            )
        raise ConfigError(f"Session {session!r} is not waiting for an answer.{advice}")
    named = (
        q for q in pending if answer.seq in (None, q.seq) and answer.step in (None, "", q.step)
    )
    if not (asked := next(named, None)):
        what = f"Step {answer.step}" if answer.seq is None else f"Question {answer.seq}"
        others = ", ".join(f"{q.step} (seq {q.seq})" for q in pending)
        raise ConfigError(
            f"{what} is not waiting, so nothing was answered; these are: {others}.{advice}"
        )
    if asked.until is not None and asked.until <= time.time():
        raise ConfigError(f"The time for answering question {asked.seq} is over.")
    if answer.result and asked.kind != "unknown_outcome":
        raise ConfigError(
            f"Question {asked.seq} is not about an unknown outcome. Approve or deny it."
        )
    if answer.arguments and not (
        asked.kind == "approval" and isinstance(answer.arguments, Mapping)
    ):
        raise ConfigError("arguments= takes a dict, and only for a question of the kind approval.")
    if answer.arguments and asked.calls:
        raise ConfigError("A script's calls cannot be changed. Deny them, and say what you want.")
    changed = to_plain(answer.arguments or {})
    return ev.HumanAnswered(
        answer.approved, str(answer.text), answer.result, changed, str(answer.by), step=asked.step
    )


def _how_to_go_on(state: State, session: str) -> str:
    """Say why a run has stopped, if `resume` would go on with it. The caller holds the lease."""
    status = state.run.ended and state.run.ended.status
    if state.is_open:
        why = "was interrupted, or no worker has taken it yet"
    elif status in ("failed", "cancelled"):
        why = "has failed" if status == "failed" else "was cancelled"
    else:
        return ""
    command = f"minimal-agents resume {shlex.quote(session)}"
    return f" Its run {why}. Go on with `{command}`, or with session.resume()."
