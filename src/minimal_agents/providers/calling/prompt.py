"""The prompt of every calling mode but `native`: rules, examples, the tool list and the history.

The parts that agents share come first, so that a server can reuse what it has read of them. The
tool list comes last, which also tells the model where the examples end.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from ...contracts.messages import Message
from ...contracts.model import Request
from ...contracts.text import as_text
from ...contracts.tools import ToolSpec
from ..repair.request import plain_result
from .examples import example_turns, worked_examples

_LONGEST_REMINDER = 300  # characters
# Without this, a small model invents an answer after a failed call.
_AFTER_A_MISTAKE = "Do not guess the answer. Make a corrected call."


def as_conversation(
    request: Request, rules: str, write: Callable[[Message], str], thinks: bool = False
) -> list[Message]:
    """Return a request as plain turns. `write` formats a turn of the assistant."""
    opening = list(takewhile(lambda message: message.role == "system", request.messages))
    system = "\n\n".join(filter(None, [*(message.content for message in opening), rules]))
    turns = [Message("system", system)]
    if request.tools:
        # A very small model mistakes the repeated request for a new one, unless the examples
        # repeat theirs too. A model that writes thoughts does not need that.
        turns += _as_text(example_turns(request.tools, thinks), write, reminds=not thinks)
        turns.append(Message("user", "\n".join(["Tools:", *map(_entry, request.tools)])))
    turns += _as_text(request.messages[len(opening) :], write, reminds=True)
    # Many chat templates insist that the roles alternate.
    return [_joined(list(run)) for _, run in groupby(turns, lambda turn: turn.role)]


def _as_text(
    messages: Iterable[Message], write: Callable[[Message], str], reminds: bool
) -> Iterator[Message]:
    """Make every message plain text. `reminds` repeats the request after each result."""
    task = ""
    for message in messages:
        if message.role == "assistant":
            yield Message("assistant", write(message))
            continue
        text = message.content
        if message.role == "user":
            task = text
        elif message.role == "tool":
            text = plain_result(text, _AFTER_A_MISTAKE) or f"Result: {text}"
            if reminds and text.startswith("Result") and 0 < len(task) <= _LONGEST_REMINDER:
                text += f"\n\nThe request was: {task}"  # a small model forgets the request
        yield Message("user", text, images=message.images)


def _joined(turns: list[Message]) -> Message:
    images = tuple(image for turn in turns for image in turn.images)
    return Message(turns[0].role, "\n\n".join(turn.content for turn in turns), images=images)


def fields_in_use(tool: ToolSpec, turn_text: str = "") -> dict[str, Any]:
    """Return the parameters that examples or `turn_text` use. A small model fills in any shown."""
    fields: dict[str, Any] = tool.parameters.get("properties", {})
    if not worked_examples(tool):
        return fields
    used = set(tool.parameters.get("required", ())).union(*(e.arguments for e in tool.examples))
    return {name: field for name, field in fields.items() if name in used or name in turn_text}


def _entry(tool: ToolSpec) -> str:
    fields, worked = fields_in_use(tool), worked_examples(tool)
    signature = _fields(tool.parameters | {"properties": fields}, tool.parameters)
    lines = [f"- {tool.name}({signature}): {tool.description}"]
    if not worked:
        for name, schema in fields.items():
            if isinstance(schema, dict) and schema.get("description"):
                lines.append(f"  {name}: {schema['description']}")
        lines += [f"  Example: {as_text(example.arguments)}" for example in tool.examples[:1]]
    return "\n".join(lines)


def _fields(schema: dict[str, Any], root: dict[str, Any], depth: int = 0) -> str:
    fields = []
    for name, field in schema.get("properties", {}).items():
        mark = "" if name in schema.get("required", ()) else "?"
        shape = _shape(field, root, depth + 1)
        fields.append(name + mark + ("" if shape in ("", "string") else f": {shape}"))
    return ", ".join(fields)


def _shape(schema: Any, root: dict[str, Any], depth: int) -> str:
    """Describe a type in a few tokens. The depth is capped because a schema may contain itself."""
    if not isinstance(schema, dict) or depth > 6:
        return ""
    if "$ref" in schema:
        definitions = root.get("$defs") or root.get("definitions") or {}
        return _shape(definitions.get(schema["$ref"].rpartition("/")[2]), root, depth + 1)
    if "enum" in schema:
        return "|".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        shapes = (_shape(choice, root, depth + 1) for choice in choices)
        return "|".join(shape for shape in shapes if shape not in ("", "null"))
    if schema.get("properties"):
        return "{" + _fields(schema, root, depth) + "}"
    if "items" in schema:
        return f"[{_shape(schema['items'], root, depth + 1)}]"
    kind = schema.get("type", "")
    return kind if isinstance(kind, str) else "|".join(kind)
