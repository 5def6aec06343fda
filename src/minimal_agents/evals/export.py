"""A stored session as a case that the same behaviour passes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.text import as_text
from ..log import views
from .checks import skills_in

_VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*(?::-[^}]*)?\}")
_INTERNAL_TOOLS = ("Thought", "Finish", "find_tools", "read_artifact")  # not part of the task
_LONGEST_ARGUMENT = 80  # a longer one, such as a file's content, will not come the same way twice


def as_case(log: Sequence[ev.Event]) -> str:
    runs = views.runs(log)
    if not runs or any(run.started.images for run in runs):
        raise ConfigError("Only a session with messages, and with no pictures, can be a case.")
    approved, refused = set[str](), set[str]()
    for call, step in views.tool_calls(runs):
        for answer in (event for event in step.events if isinstance(event, ev.HumanAnswered)):
            (approved if answer.approved else refused).add(call.tool)
        if step.started and not step.started.reads_only:  # other flags may have allowed it unasked
            approved.add(call.tool)
    skipped, ended = {*refused, *_INTERNAL_TOOLS}, runs[-1].ended
    calls = {c.tool: c for c, _ in views.successful_calls(runs) if c.tool not in skipped}
    case = {
        "input": [_literal(_message(run.started)) for run in runs],
        "approve": sorted(approved - refused),
        "refuse": sorted(refused),
        "skill": next(iter(skills_in(ev.without_rewound(log))), None),
        "tools": list(calls),
        "arguments": {tool: short for tool, call in calls.items() if (short := _short(call))},
        "equals": [_literal(ended.text)] if ended and ended.status == "done" else [],
    }
    return "- " + "\n  ".join(f"{key}: {_flow(value)}" for key, value in case.items() if value)


def _message(run: ev.RunStarted) -> str:
    by_flag = run.options.get("skill") and run.options.get("skill_args") == run.input
    return f"/{run.options['skill']} {run.input}" if by_flag else run.input


def _short(call: ev.ToolProposed) -> dict[str, Any]:
    pairs = call.arguments.items()
    return {k: _literal(v) for k, v in pairs if len(as_text(v)) <= _LONGEST_ARGUMENT}


def _literal(value: Any) -> Any:
    """Or the reader would fill in ${NAME} from the environment."""
    return _VARIABLE.sub(r"$\g<0>", value) if isinstance(value, str) else value


def _flow(value: Any) -> str:
    """JSON is YAML, once the characters that only JSON allows are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
