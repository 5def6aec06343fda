"""Tells a model what a script had already done when it stopped."""

from collections.abc import Mapping
from typing import Any, Protocol

from ..contracts import events as ev
from ..contracts.text import call_line
from ..contracts.tools import ToolErrorCode, ToolResponse

BEGUN = "clock and seed"  # the name of the value that a script records as its first step
_EFFECTS_NAMED = 100


class Step(Protocol):
    """What is read here of a step in the state."""

    started: ev.ToolStarted | None
    approval: ev.HumanAnswered | None

    @property
    def opened(self) -> ev.Event: ...
    @property
    def ended(self) -> ev.Event | None: ...


def effects_of(script: str, steps: Mapping[str, Step]) -> str:
    """List the calls inside the step `script` that may have changed something."""
    effects = [
        f"- {brief_call(call.tool, call.arguments | (s.approval.arguments if s.approval else {}))}"
        f": {_how_it_ended(s)}"
        for key, s in steps.items()
        if key.startswith(f"{script}.") and s.started and not s.started.reads_only
        if isinstance(call := s.opened, ev.ToolProposed)
    ]
    if (left_out := len(effects) - _EFFECTS_NAMED) > 0:
        effects[:left_out] = [f"- {left_out:,} earlier calls, and then:"]
    return "\n".join(
        ["These calls were already made:", *effects] if effects else ["Nothing changed."]
    )


def result_if_cut_short(
    key: str, steps: Mapping[str, Step], why: str = "The script was interrupted."
) -> ToolResponse | None:
    """If a step is a script that has begun and not ended, return a result that says what it did."""
    first = steps.get(f"{key}.1")
    if steps[key].ended or not first or getattr(first.opened, "name", "") != BEGUN:
        return None
    text, advice = f"{why}\n{effects_of(key, steps)}", "Do not repeat what has already happened."
    return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, text, suggestion=advice)


def brief_call(tool: str, arguments: dict[str, Any]) -> str:
    """Each long value is cut by itself, so that it hides no other."""
    return call_line(tool, arguments, brief)


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}... ({len(text):,} characters)"


def _how_it_ended(step: Step) -> str:
    end = step.ended
    if not isinstance(end, ev.ToolFinished) or end.unknown:
        return "outcome unknown"
    return "done" if end.response.ok else "failed"
