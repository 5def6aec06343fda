"""A grammar allows only one call or the answer. In reasoned calling, a thought comes first."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, Message, ToolCall
from ...contracts.model import Delta, Emit, Model, ReasoningDelta, Request, Retrying, TextDelta
from ...contracts.text import as_text
from ...contracts.tools import ToolSpec
from ..wire_json import decode
from . import choice
from .prompt import as_conversation, fields_in_use

_LONGEST_THOUGHT = 400  # characters
_NO_GUESSES = (
    "Never guess an id, an address or what a file says: look it up first. "
    "If no tool fits the request, answer it yourself."
)

_THOUGHT_OPENS = re.compile(r'\s*\{\s*"thought"\s*:\s*"')
_ANSWER_OPENS = re.compile(
    r'\s*\{\s*(?:"thought"\s*:\s*"(?:[^"\\]|\\.)*+"\s*,\s*)?"answer"\s*:\s*"'
)
# Whole characters of a JSON string: an escape or a surrogate pair may be split between deltas.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*"
)
# Only structure is kept. Servers fail to turn many patterns and bounds into a grammar, and the
# arguments are validated against the whole schema anyway before a tool runs.
_LITERAL = ("type", "enum", "const", "required")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def rewrite(request: Request, thinks: bool) -> Request:
    """Return the request with its tools moved into the prompt, and the schema of a reply."""
    write = partial(_write, thinks=thinks)
    messages = as_conversation(request, _rules(request, thinks), write, thinks)
    options = {"temperature": 0} | request.options  # sampling makes a weak model less accurate
    asked = max((at for at, m in enumerate(request.messages) if m.role == "user"), default=0)
    turn_text = " ".join(message.content for message in request.messages[asked:])
    tools = [
        replace(tool, parameters=tool.parameters | {"properties": fields_in_use(tool, turn_text)})
        if tool.examples
        else tool
        for tool in request.tools
    ]
    if forced := _forced(request):
        schema = _action_schema([tool for tool in tools if tool.name in forced], None, thinks)
    else:
        tools = [] if options.get("tool_choice") == "none" else tools
        schema = _action_schema(tools, request.schema or {"type": "string"}, thinks)
    return Request(messages, (), options, schema)


def _forced(request: Request) -> list[str]:
    """Return the names of the tools of which `tool_choice` says that one must be called."""
    names = [tool.name for tool in request.tools]
    match request.options.get("tool_choice"):
        case "required":
            return names
        case {"function": {"name": name}} if name in names:
            return [name]
    return []


async def respond(model: Model, request: Request, emit: Emit, thinks: bool) -> LLMResponse:
    """Ask the model for one action. A doubtful call gives way to an answer if no tool fits."""
    reply = await _act(model, request, emit, thinks)
    if not choice.is_doubtful(reply, request):
        return reply
    chosen = await model.respond(choice.question(request), lambda _: None)
    usage, size = reply.usage + chosen.usage, reply.usage.input_tokens
    if choice.chose_none(chosen) and not _forced(request):
        emit(Retrying("No tool fits the request."))
        reply = await _act(model, replace(request, tools=()), emit, thinks)
        usage += reply.usage
    return replace(reply, usage=usage, _request_tokens=size)


async def _act(model: Model, request: Request, emit: Emit, thinks: bool) -> LLMResponse:
    reply = await model.respond(rewrite(request, thinks), _ActionStream(emit))
    reply = _read(reply, request.schema is not None, _rules(request, thinks))
    return replace(reply, calling="reasoned" if thinks else "constrained")


def _rules(request: Request, thinks: bool) -> str:
    opening = '{"thought": TEXT, ' if thinks else "{"
    call, answer = opening + '"tool": NAME, "arguments": {...}}', opening + '"answer": TEXT}'
    if not request.tools:
        return f"Reply {answer}."
    return (
        f"Work in steps. Reply with one JSON object: {call} to call a tool, "
        f"or {answer} when every part of the request is done.\n{_NO_GUESSES}"
    )


def _write(turn: Message, thinks: bool) -> str:
    thought = {"thought": turn.reasoning[-_LONGEST_THOUGHT:]} if thinks else {}
    actions = [{"tool": call.name, "arguments": call.arguments} for call in turn.tool_calls]
    return "\n".join(as_text(thought | action) for action in actions or [{"answer": turn.content}])


def _read(reply: LLMResponse, typed: bool, rules: str) -> LLMResponse:
    if opening := _THOUGHT_OPENS.match(reply.content):
        thought = _partial_string(reply.content, opening.end())[0]
        reply = replace(reply, reasoning=reply.reasoning + thought)
    match action := decode(reply.content):
        case {"tool": str(name)}:
            call = ToolCall.read(f"call_{secrets.token_hex(4)}", name, action.get("arguments"))
            return replace(reply, content="", tool_calls=[call])
        case {"answer": answer}:
            text = json.dumps(answer, ensure_ascii=False) if typed else as_text(answer)
            return replace(reply, content=text)
    if reply.stop != "length":
        return replace(reply, fault=f"That reply was not one JSON action. {rules}")
    if opening := _ANSWER_OPENS.match(reply.content):
        return replace(reply, content=_partial_string(reply.content, opening.end())[0])
    return replace(reply, content="", fault="The action was cut off. Write a shorter one.")


def _partial_string(text: str, start: int) -> tuple[str, int]:
    """Decode the part of a JSON string that has arrived, and return it with its end position."""
    whole = _CHARACTERS.match(text, start)
    assert whole  # it matches the empty string
    return json.loads(f'"{whole[0]}"', strict=False), whole.end()


class _ActionStream:
    """Emits the thought and the answer as they arrive, and nothing of a tool call."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._text = emit, ""
        self._done: dict[re.Pattern[str], int] = {}  # how far each string has been emitted

    def __call__(self, delta: Delta) -> None:
        if not isinstance(delta, TextDelta):
            if isinstance(delta, Retrying):
                self._text, self._done = "", {}
            self._emit(delta)
            return
        self._text += delta.text
        if thought := self._fresh(_THOUGHT_OPENS):
            self._emit(ReasoningDelta(thought, delta.step))
        if answer := self._fresh(_ANSWER_OPENS):
            self._emit(TextDelta(answer, delta.step))

    def _fresh(self, opens: re.Pattern[str]) -> str:
        """Return the part of a string that has not been emitted."""
        if not (opening := opens.match(self._text)):
            return ""
        fresh, self._done[opens] = _partial_string(self._text, self._done.get(opens, opening.end()))
        return fresh


def _action_schema(
    tools: Sequence[ToolSpec], answer: dict[str, Any] | None, thinks: bool
) -> dict[str, Any]:
    """Return the JSON Schema of one tool call, or of the answer unless `answer` is None."""
    definitions: dict[str, Any] = {}
    thought = {"thought": {"type": "string", "maxLength": _LONGEST_THOUGHT}} if thinks else {}

    def embed(schema: dict[str, Any], prefix: str) -> Any:
        """Move a schema's definitions to the root, where references start, under a prefix."""
        for name, part in (schema.get("$defs") or schema.get("definitions") or {}).items():
            definitions[prefix + name] = _structure(part, prefix, schema)
        return _structure(schema, prefix, schema)

    actions = [
        _object(
            **thought, tool={"const": tool.name}, arguments=embed(tool.parameters, f"tool{number}-")
        )
        for number, tool in enumerate(tools)
    ]
    if answer is not None:
        actions.append(_object(**thought, answer=embed(answer, "answer-")))
    return {"anyOf": actions} | ({"$defs": definitions} if definitions else {})


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _structure(schema: Any, prefix: str, root: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_structure(part, prefix, root) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        known = name in (root.get("$defs") or root.get("definitions") or {})
        return {"$ref": f"#/$defs/{prefix}{name}"} if known else {}
    kept = {key: schema[key] for key in _LITERAL if key in schema}
    kept |= {key: _structure(schema[key], prefix, root) for key in _NESTED if key in schema}
    if "properties" in schema:
        fields = schema["properties"].items()
        kept["properties"] = {name: _structure(part, prefix, root) for name, part in fields}
    return kept
