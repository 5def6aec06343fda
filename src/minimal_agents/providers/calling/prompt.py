"""Tools as plain conversation, for a model that knows only system, user and assistant turns."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, islice, takewhile, zip_longest
from typing import Any

from ...contracts.messages import Message, ToolCall
from ...contracts.model import Request
from ...contracts.text import as_text
from ...contracts.tools import ToolExample, ToolSpec
from .answer_checks import is_doubt

MAX_EXAMPLES = 15
_LONGEST_REMINDER = 300  # characters
HOW_TO_CALL = 'To use a tool, reply {"tool": NAME, "arguments": {...}} and wait for the result.'

# Without turns that need no tool, a small model calls one for everything. Shown with no call
# beside them, they make it call none.
_NO_TOOL = (
    ("What is the opposite of cold?", "The opposite of cold is hot."),
    ("Good morning, nice to meet you.", "Good morning! What can I do for you?"),
    ("地球上最大的海洋是哪个？", "太平洋。"),
    ("Who painted the Mona Lisa?", "Leonardo da Vinci."),
)
# Left to itself it invents an answer.
AFTER_A_MISTAKE = 'Do not guess the answer. Reply with a corrected {"tool": ...} call.'


def as_conversation(request: Request, rules: str, write: Callable[[Message], str]) -> list[Message]:
    """The rules and menu, worked examples, then the history. `write` words an assistant's turn."""
    opening = list(takewhile(lambda message: message.role == "system", request.messages))
    system = [message.content for message in opening] + [_menu(request.tools), rules]
    turns = [Message("system", "\n\n".join(filter(None, system)))]
    task = ""
    for message in (*_worked_examples(request.tools), *request.messages[len(opening) :]):
        if message.role == "assistant":
            turns.append(Message("assistant", write(message)))
        elif message.role == "tool":
            text = plain_result(message.content)
            if text.startswith("Result") and 0 < len(task) <= _LONGEST_REMINDER:
                text += f"\n\nThe request was: {task}"  # by now a small model has lost it
            turns.append(Message("user", text, images=message.images))
        else:
            task = task if is_doubt(message) else message.content
            turns.append(Message("user", message.content, images=message.images))
    # Many chat templates insist that the roles alternate.
    return [_joined(list(run)) for _, run in groupby(turns, lambda turn: turn.role)]


def _joined(turns: list[Message]) -> Message:
    images = tuple(image for turn in turns for image in turn.images)
    return Message(turns[0].role, "\n\n".join(turn.content for turn in turns), images=images)


def write_calls(turn: Message) -> str:
    return "\n".join(as_text({"tool": c.name, "arguments": c.arguments}) for c in turn.tool_calls)


def plain_result(content: str) -> str:
    """A result without its JSON wrapper, which a small model would copy into its answer."""
    try:
        result = json.loads(content)
    except (ValueError, RecursionError):
        result = None
    if not (
        isinstance(result, dict)
        and result.get("status") in ("success", "error")
        and result.keys() <= {"status", "text", "data", "error", "warning"}
    ):
        return f"Result: {content}"
    error = result.get("error")
    advice = error.get("suggestion") if isinstance(error, dict) else error
    parts = [result.get("text"), result.get("data"), advice, result.get("warning")]
    if isinstance(error, dict) and error.get("code") in ("invalid_input", "not_found"):
        parts.insert(1, AFTER_A_MISTAKE)  # the advice comes last, where it is copied from
    label = "Result" if result["status"] == "success" else "Error"
    return f"{label}: " + ("\n".join(as_text(part) for part in parts if part) or "(empty)")


def _menu(tools: Sequence[ToolSpec]) -> str:
    return "\n".join(["Tools:", *map(_entry, tools)]) if tools else ""


def fields_in_use(tool: ToolSpec, said: str = "") -> dict[str, Any]:
    """A small model fills in every option. So it gets those that examples use, or `said` names."""
    fields: dict[str, Any] = tool.parameters.get("properties", {})
    if not _worked(tool):
        return fields
    used = set(tool.parameters.get("required", ())).union(*(e.arguments for e in tool.examples))
    return {name: field for name, field in fields.items() if name in used or name in said}


def _entry(tool: ToolSpec) -> str:
    fields, worked = fields_in_use(tool), _worked(tool)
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
    """A type in a few tokens. The depth is capped because a schema may contain itself."""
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


def _worked(tool: ToolSpec) -> list[ToolExample]:
    return [example for example in tool.examples if example.task and example.answer]


def _worked_examples(tools: Sequence[ToolSpec]) -> Iterator[Message]:
    """Every tool's first example comes before any tool's second."""
    names = [tool.name for tool in tools]
    each = [[(t, e) for e in _worked(t) if not e.after or e.after[0] in names] for t in tools]
    chosen = list(islice(filter(None, chain(*zip_longest(*each))), MAX_EXAMPLES))
    plain = iter(_NO_TOOL)
    for number, (tool, example) in enumerate(sorted(chosen, key=lambda c: names.index(c[0].name))):
        if number % math.ceil(len(chosen) / len(_NO_TOOL)) == 0:
            yield from map(Message, ("user", "assistant"), next(plain))
        yield Message("user", example.task)
        steps = example.after, (tool.name, example.arguments, example.result)
        for name, arguments, result in filter(None, steps):
            yield Message("assistant", "", tool_calls=(ToolCall("", name, arguments),))
            yield Message("tool", result)
        yield Message("assistant", example.answer)
