"""A stored session as a case that the same behaviour passes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.text import as_text
from .checks import calls_in, skills_in, successes_in

_VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*(?::-[^}]*)?\}")
_MEANS = ("Thought", "Finish", "find_tools", "read_artifact")  # how it worked, and not what it did
_LONGEST_ARGUMENT = 80  # a longer one, such as a file's content, will not come the same way twice


def as_case(log: Sequence[ev.Event]) -> str:
    events = ev.without_rewound(log)
    runs = [event for event in events if isinstance(event, ev.RunStarted)]
    if not runs or any(run.images for run in runs):
        raise ConfigError("Only a session with messages, and with no pictures, can be a case.")
    tool_at = {call.step: call.tool for call in calls_in(events)}
    answers = [event for event in events if isinstance(event, ev.HumanAnswered)]
    refused = {tool_at.get(answer.step, "") for answer in answers if not answer.approved}
    # What ran unasked under the session's own flags may be asked about under the defaults.
    acted = [e for e in events if isinstance(e, ev.ToolStarted) and not e.reads_only]
    approved = {tool_at.get(event.step, "") for event in (*answers, *acted)} - refused
    skipped = {*refused, *_MEANS}
    calls = {call.tool: call for call in successes_in(events) if call.tool not in skipped}
    ends = [e for e in events if isinstance(e, ev.RunEnded) and e.seq > runs[-1].seq]
    case = {
        "input": [_literal(_message(run)) for run in runs],
        "approve": sorted(approved - {""}),
        "refuse": sorted(refused - {""}),
        "skill": next(iter(skills_in(events)), None),
        "tools": list(calls),
        "arguments": {tool: short for tool, call in calls.items() if (short := _short(call))},
        "equals": [_literal(end.text) for end in ends[-1:] if end.status == "done"],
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
