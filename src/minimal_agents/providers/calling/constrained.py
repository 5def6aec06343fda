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
from ..wire_json import decode
from .answer_checks import check_answer, required_tools, this_turn
from .text import HOW_TO_CALL, as_conversation, fields_in_use, write_calls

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
    """Return the request with its tools moved into the prompt and an action schema."""
    messages = as_conversation(request, _RULES if request.tools else _RULES_WITHOUT_TOOLS, _write)
    options = {"temperature": 0} | request.options  # sampling makes a weak model less accurate
    turn = this_turn(request.messages)
    turn_text = " ".join(message.content for message in turn)
    required = required_tools(request.tools, turn)
    tools = [
        replace(tool, parameters=tool.parameters | {"properties": fields_in_use(tool, turn_text)})
        if tool.examples
        else tool
        for tool in required or request.tools
    ]
    answer = None if required else request.schema or {"type": "string"}
    return Request(messages, (), options, _action_schema(tools, answer))


async def respond(model: Model, request: Request, emit: Emit) -> LLMResponse:
    """Ask the model for one action, and reject an answer that fails the answer checks."""
    reply = await model.respond(rewrite(request), _AnswerStream(emit))
    reply = _read(reply, typed=request.schema is not None)
    if reply.content and not reply.fault and (correction := check_answer(reply.content, request)):
        emit(Retrying(correction))
        reply = replace(reply, content="", fault=correction)
    return replace(reply, calling="constrained")


def _write(turn: Message) -> str:
    return write_calls(turn) or as_text({"answer": turn.content})


def _read(reply: LLMResponse, typed: bool) -> LLMResponse:
    match action := decode(reply.content):
        case {"tool": str(name)}:
            call = ToolCall.read(f"call_{secrets.token_hex(4)}", name, action.get("arguments"))
            return replace(reply, content="", tool_calls=[call])
        case {"answer": answer}:
            text = json.dumps(answer, ensure_ascii=False) if typed else as_text(answer)
            return replace(reply, content=text)
    if reply.stop != "length":
        return replace(reply, fault=f"That reply was not one JSON action. {_RULES}")
    if opening := _ANSWER_OPENS.match(reply.content):
        return replace(reply, content=_partial_string(reply.content, opening.end())[0])
    return replace(reply, content="", fault="The action was cut off. Write a shorter one.")


def _partial_string(text: str, start: int) -> tuple[str, int]:
    """Decode the part of a JSON string that has arrived, and return it with its end position."""
    whole = _CHARACTERS.match(text, start)
    assert whole  # it matches the empty string
    return json.loads(f'"{whole[0]}"', strict=False), whole.end()


class _AnswerStream:
    """Emits the text of an answer as it arrives, and nothing of a tool call."""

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
            fresh, self._done = _partial_string(self._text, self._done or opening.end())
            if fresh:
                self._emit(TextDelta(fresh, delta.step))


def _action_schema(tools: Sequence[ToolSpec], answer: dict[str, Any] | None) -> dict[str, Any]:
    """Return the JSON Schema of one tool call or the answer. With no `answer`, only a call."""
    definitions: dict[str, Any] = {}

    def embed(schema: dict[str, Any], prefix: str) -> Any:
        """Move a schema's definitions to the root, where references start, under a prefix."""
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
