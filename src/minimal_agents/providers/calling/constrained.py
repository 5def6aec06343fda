"""Tool calls as JSON actions that the server's grammar forces to be well formed."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, Message, ToolCall
from ...contracts.model import Delta, Emit, Model, Request, Retrying, TextDelta
from ...contracts.text import as_text
from ...contracts.tools import ToolSpec
from .answer_checks import doubt_about, must_call, this_turn
from .prompt import (
    HOW_TO_CALL,
    as_conversation,
    fields_in_use,
    write_calls,
)

_RULES = HOW_TO_CALL + ' When you know the answer, reply {"answer": TEXT}.'
_RULES_WITHOUT_TOOLS = 'Reply {"answer": TEXT}.'

_ANSWER_OPENS = re.compile(r'\s*\{\s*"answer"\s*:\s*"')
# Whole characters of a JSON string: an escape or a surrogate pair may be split between deltas.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*"
)
# Only structure is kept. Servers fail to turn many patterns and bounds into a grammar, and the
# arguments are validated against the whole schema anyway before a tool runs.
_LITERAL = ("type", "enum", "const", "required")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def rewrite(request: Request) -> Request:
    messages = as_conversation(request, _RULES if request.tools else _RULES_WITHOUT_TOOLS, _write)
    options = {"temperature": 0} | request.options  # a weak model's second choice is rarely right
    turn = this_turn(request.messages)
    said = " ".join(message.content for message in turn)
    retry = must_call(request.tools, turn)
    tools = [
        replace(tool, parameters=tool.parameters | {"properties": fields_in_use(tool, said)})
        if tool.examples
        else tool
        for tool in retry or request.tools
    ]
    answer = None if retry else request.schema or {"type": "string"}
    return Request(messages, (), options, action_schema(tools, answer))


async def respond(model: Model, request: Request, emit: Emit) -> LLMResponse:
    reply = await model.respond(rewrite(request), _AnswerStream(emit))
    reply = _read(reply, typed=request.schema is not None)
    if reply.content and not reply.fault and (doubt := doubt_about(reply.content, request)):
        emit(Retrying(doubt))
        reply = replace(reply, content="", fault=doubt)
    return replace(reply, calling="constrained")


def _write(turn: Message) -> str:
    return write_calls(turn) or as_text({"answer": turn.content})


def _read(reply: LLMResponse, typed: bool) -> LLMResponse:
    try:
        action = json.loads(reply.content, strict=False)
    except (ValueError, RecursionError):
        action = None
    match action:
        case {"tool": str(name)}:
            call = ToolCall.read(f"call_{secrets.token_hex(4)}", name, action.get("arguments"))
            return replace(reply, content="", tool_calls=[call])
        case {"answer": answer}:
            text = json.dumps(answer, ensure_ascii=False) if typed else as_text(answer)
            return replace(reply, content=text)
    if reply.stop != "length":
        return replace(reply, fault=f"That reply was not one JSON action. {_RULES}")
    if opening := _ANSWER_OPENS.match(reply.content):
        return replace(reply, content=_decode(reply.content, opening.end())[0])
    return replace(reply, content="", fault="The action was cut off. Write a shorter one.")


def _decode(text: str, start: int) -> tuple[str, int]:
    """As much of a JSON string as has arrived, and where that ends."""
    whole = _CHARACTERS.match(text, start)
    assert whole  # it matches the empty string
    return json.loads(f'"{whole[0]}"', strict=False), whole.end()


class _AnswerStream:
    """Passes on the text of an answer as it arrives, and nothing of a tool call."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._text, self._done = emit, "", 0

    def __call__(self, delta: Delta) -> None:
        if not isinstance(delta, TextDelta):
            if isinstance(delta, Retrying):
                self._text, self._done = "", 0
            self._emit(delta)
            return
        self._text += delta.text
        if opening := _ANSWER_OPENS.match(self._text):
            fresh, self._done = _decode(self._text, self._done or opening.end())
            if fresh:
                self._emit(TextDelta(fresh, delta.step))


def action_schema(tools: Sequence[ToolSpec], answer: dict[str, Any] | None) -> dict[str, Any]:
    """With no `answer`, only a call is allowed."""
    definitions: dict[str, Any] = {}

    def embed(schema: dict[str, Any], prefix: str) -> Any:
        """References start at the root, so definitions move there, under a prefix of their own."""
        for name, part in (schema.get("$defs") or schema.get("definitions") or {}).items():
            definitions[prefix + name] = _structure(part, prefix, schema)
        return _structure(schema, prefix, schema)

    actions = [
        _object(tool={"const": tool.name}, arguments=embed(tool.parameters, f"tool{number}-"))
        for number, tool in enumerate(tools)
    ]
    if answer is not None:
        actions.append(_object(answer=embed(answer, "answer-")))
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
