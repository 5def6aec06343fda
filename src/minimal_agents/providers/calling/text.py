"""Tools and tool calls as plain text, for a server without tools. `constrained` builds on this."""

import json
import math
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, islice, takewhile, zip_longest
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, Message, ToolCall
from ...contracts.model import Delta, Emit, Model, Request, Retrying, TextDelta
from ...contracts.text import as_text
from ...contracts.tools import ToolExample, ToolSpec
from ..repair.reply import recover_calls
from ..repair.request import plain_result
from .answer_checks import is_correction
from .native import recover_json_calls

_MAX_EXAMPLES = 15
_LONGEST_REMINDER = 300  # characters
HOW_TO_CALL = 'To use a tool, reply {"tool": NAME, "arguments": {...}} and wait for the result.'

# Without examples that need no tool, a small model calls a tool for everything. They are shown
# only among examples with calls, because alone they stop it from calling any tool.
_NO_TOOL = (
    ("What is the opposite of cold?", "The opposite of cold is hot."),
    ("Good morning, nice to meet you.", "Good morning! What can I do for you?"),
    ("地球上最大的海洋是哪个？", "太平洋。"),
    ("Who painted the Mona Lisa?", "Leonardo da Vinci."),
)
# Without this, a small model invents an answer after a failed call.
AFTER_A_MISTAKE = 'Do not guess the answer. Reply with a corrected {"tool": ...} call.'
_RULES = f"{HOW_TO_CALL} When you know the answer, give it in plain words."
_CALL = re.compile(r'^[ \t]*(?:```\w*\s*)?(?=\{\s*"tool"\s*:)', re.MULTILINE)
_MAY_OPEN_A_CALL = re.compile(r"^[ \t]*[{`]|<", re.MULTILINE)


def as_conversation(request: Request, rules: str, write: Callable[[Message], str]) -> list[Message]:
    """Return the tool list, rules, examples and history. `write` formats an assistant turn."""
    opening = list(takewhile(lambda message: message.role == "system", request.messages))
    tools = "\n".join(["Tools:", *map(_entry, request.tools)]) if request.tools else ""
    system = [*(message.content for message in opening), tools, rules]
    turns = [Message("system", "\n\n".join(filter(None, system)))]
    task = ""
    for message in (*_worked_examples(request.tools), *request.messages[len(opening) :]):
        if message.role == "assistant":
            turns.append(Message("assistant", write(message)))
        elif message.role == "tool":
            text = plain_result(message.content, AFTER_A_MISTAKE) or f"Result: {message.content}"
            if text.startswith("Result") and 0 < len(task) <= _LONGEST_REMINDER:
                text += f"\n\nThe request was: {task}"  # a small model forgets the request
            turns.append(Message("user", text, images=message.images))
        else:
            task = task if is_correction(message) else message.content
            turns.append(Message("user", message.content, images=message.images))
    # Many chat templates insist that the roles alternate.
    return [_joined(list(run)) for _, run in groupby(turns, lambda turn: turn.role)]


def _joined(turns: list[Message]) -> Message:
    images = tuple(image for turn in turns for image in turn.images)
    return Message(turns[0].role, "\n\n".join(turn.content for turn in turns), images=images)


def write_calls(turn: Message) -> str:
    """Return a message's tool calls as lines of JSON."""
    return "\n".join(as_text({"tool": c.name, "arguments": c.arguments}) for c in turn.tool_calls)


def fields_in_use(tool: ToolSpec, turn_text: str = "") -> dict[str, Any]:
    """Return the parameters that examples or `turn_text` use. A small model fills in any shown."""
    fields: dict[str, Any] = tool.parameters.get("properties", {})
    if not _full_examples(tool):
        return fields
    used = set(tool.parameters.get("required", ())).union(*(e.arguments for e in tool.examples))
    return {name: field for name, field in fields.items() if name in used or name in turn_text}


def _entry(tool: ToolSpec) -> str:
    fields, worked = fields_in_use(tool), _full_examples(tool)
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


def _full_examples(tool: ToolSpec) -> list[ToolExample]:
    return [example for example in tool.examples if example.task and example.answer]


def _worked_examples(tools: Sequence[ToolSpec]) -> Iterator[Message]:
    """Yield example conversations. Every tool's first example is chosen before any second one."""
    names = [tool.name for tool in tools]
    each = [
        [(t, e) for e in _full_examples(t) if not e.after or e.after[0] in names] for t in tools
    ]
    chosen = list(islice(filter(None, chain(*zip_longest(*each))), _MAX_EXAMPLES))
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


def rewrite(request: Request) -> Request:
    """Return the request with its tools moved into the prompt."""
    messages = as_conversation(request, _RULES if request.tools else "", _write)
    return Request(messages, (), request.options, None if request.tools else request.schema)


async def respond(model: Model, request: Request, emit: Emit) -> LLMResponse:
    """Ask the model, and read a tool call from its text."""
    prose = _ProseStream(emit)
    reply = await model.respond(rewrite(request), prose)
    reply = _read(reply, request) if request.tools else reply
    prose.finish(reply.content)
    return replace(reply, calling="text")


def _write(turn: Message) -> str:
    return "\n".join(filter(None, [turn.content, write_calls(turn)]))


def _read(reply: LLMResponse, request: Request) -> LLMResponse:
    """Read the first call only, because the text after it was written without its result."""
    opening = _CALL.search(reply.content)
    if not opening:  # the model may use the form that it was trained on
        reply = recover_json_calls(recover_calls(reply, request.tools), request)
        return replace(reply, tool_calls=reply.tool_calls[:1])
    before = reply.content[: opening.start()].rstrip()
    try:
        action, _ = json.JSONDecoder(strict=False).raw_decode(reply.content, opening.end())
    except (ValueError, RecursionError):
        return replace(reply, fault=f"That call was not whole, valid JSON. {HOW_TO_CALL}")
    name, arguments = str(action["tool"]), action.get("arguments")
    call = ToolCall.read(f"call_{secrets.token_hex(4)}", name, arguments)
    return replace(reply, content=before, tool_calls=[call])


class _ProseStream:
    """Emits text up to where a call may begin, and holds the rest until the reply is whole."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._text, self._done, self._held = emit, "", 0, False

    def __call__(self, delta: Delta) -> None:
        if not isinstance(delta, TextDelta):
            if isinstance(delta, Retrying):
                self._text, self._done, self._held = "", 0, False
            self._emit(delta)
        elif not self._held:
            self._text += delta.text
            opening = _MAY_OPEN_A_CALL.search(self._text, self._done)
            self._held = bool(opening)
            self.finish(self._text[: opening.start() if opening else None].rstrip())

    def finish(self, text: str) -> None:
        if fresh := text[self._done :]:
            self._done = len(text)
            self._emit(TextDelta(fresh))
