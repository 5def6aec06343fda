"""Native calling under `auto`, which also reads calls that the server has left as JSON text."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, Message, ToolCall
from ...contracts.model import Delta, Emit, Model, Request, Retrying, TextDelta
from ...contracts.tools import ToolSpec
from ..repair.reply import recover_calls
from ..repair.request import legal_name

_RECOVERED = "text_"  # starts the id of a recovered call
_BETWEEN = re.compile(r"(?:[\s,;\[\]]|```\w*|</?(?:tool|function)_call>|<\|python_tag\|>)*")
_OPENING = re.compile(r'\{\s*"(?:name|tool|type|function|id|arguments|parameters)"')
_UNDECIDED = re.compile(r'`{0,2}|<[\w|/]{0,20}|\{\s*(?:"\w{0,10})?')  # it may become an opening
_SPACING = re.compile(r"\\[nrt]|[\s\\]")
_NO_TOOLS = "No tool can be called now. Answer in plain words."


async def respond(model: Model, request: Request, emit: Emit) -> LLMResponse:
    """Ask the model, and recover the calls of a reply that holds nothing else."""
    stream = _AnswerStream(emit)
    reply = await model.respond(request, stream)
    if request.tools:
        reply = recover_json_calls(reply, request)
    elif not reply.tool_calls:
        reply = _without_calls(reply, request)
    if reply.content:
        stream.release()
    return reply


def has_recovered_calls(request: Request) -> bool:
    """Whether a call in the history came as text. Only messages that are new are looked at."""
    seen = request.cache.get(_RECOVERED, ())  # messages that are known to have none
    new = request.messages[len(seen) if request.messages[: len(seen)] == seen else 0 :]
    if any(call.id.startswith(_RECOVERED) for message in new for call in message.tool_calls):
        return True
    request.cache[_RECOVERED] = request.messages[:]
    return False


def recover_json_calls(reply: LLMResponse, request: Request) -> LLMResponse:
    """Turn a reply into calls if it is only JSON calls of offered tools, bare or in a code block.

    With any other words it is an answer. So is JSON that was copied from a message or a result.
    """
    if reply.tool_calls or reply.fault or request.options.get("tool_choice") == "none":
        return reply
    text, calls, at = reply.content, list[ToolCall](), 0
    while (at := _skip(text, at)) < len(text):
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, at)
        except (ValueError, RecursionError):
            return reply
        call = _as_call(value, request.tools)
        if not call or _is_copied(text[at:end], request.messages):
            return reply
        calls.append(call)
        at = end
    return replace(reply, content="", tool_calls=calls) if calls else reply


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    assert between  # it matches the empty string
    return between.end()


def _as_call(value: Any, tools: Sequence[ToolSpec]) -> ToolCall | None:
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("function"), dict):
        value = value["function"]
    names = [value[key] for key in ("name", "tool", "function") if key in value]
    given = [value[key] for key in ("arguments", "parameters") if key in value]
    if not len(names) == len(given) == 1 or len(value.keys() - {"id", "type"}) != 2:
        return None  # a tool's definition, say, which has a description too
    tool = next((tool for tool in tools if names[0] in (tool.name, legal_name(tool.name))), None)
    return ToolCall.read(_RECOVERED + secrets.token_hex(4), tool.name, given[0]) if tool else None


def _is_copied(text: str, messages: Sequence[Message]) -> bool:
    wanted = _SPACING.sub("", text)
    return any(
        wanted in _SPACING.sub("", m.content) for m in messages if m.role in ("user", "tool")
    )


def _without_calls(reply: LLMResponse, request: Request) -> LLMResponse:
    """Remove calls that a model writes when it has no tools any more, as at a turn limit."""
    used = {call.name for message in request.messages for call in message.tool_calls}
    tools = [ToolSpec(legal_name(name), "", {"properties": {}}) for name in used]
    read = recover_json_calls(recover_calls(reply, tools), replace(request, tools=tools))
    if not read.tool_calls:
        return reply
    return replace(read, tool_calls=[], fault="" if read.content else _NO_TOOLS)


class _AnswerStream:
    """Holds back a reply for as long as it may be only calls, so that the user sees none."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._held, self._is_answer, self._is_json = emit, "", False, False

    def __call__(self, delta: Delta) -> None:
        if isinstance(delta, Retrying):
            self._held, self._is_answer, self._is_json = "", False, False
        if self._is_answer or not isinstance(delta, TextDelta):
            self._emit(delta)
            return
        self._held += delta.text
        if not self._is_json:
            start = _skip(self._held, 0)
            self._is_json = bool(_OPENING.match(self._held, start))
            if not (self._is_json or _UNDECIDED.fullmatch(self._held, start)):
                self.release()

    def release(self) -> None:
        held, self._held, self._is_answer = self._held, "", True
        if held:
            self._emit(TextDelta(held))
