"""Tool calls as lines of JSON in a plain reply, for a server that has no tools and no grammar."""

import json
import re
import secrets

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, Message, ToolCall
from ...contracts.model import Delta, Emit, Model, Request, Retrying, TextDelta
from ...contracts.text import as_text
from ..repair.reply import recover_calls
from .native import recover_json_calls
from .prompt import as_conversation

_HOW_TO_CALL = 'To use a tool, reply {"tool": NAME, "arguments": {...}} and wait for the result.'
_RULES = f"{_HOW_TO_CALL} When you know the answer, give it in plain words."
_CALL = re.compile(r'^[ \t]*(?:```\w*\s*)?(?=\{\s*"tool"\s*:)', re.MULTILINE)
_MAY_OPEN_A_CALL = re.compile(r"^[ \t]*[{`]|<", re.MULTILINE)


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
    calls = (as_text({"tool": c.name, "arguments": c.arguments}) for c in turn.tool_calls)
    return "\n".join(filter(None, [turn.content, *calls]))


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
        return replace(reply, fault=f"That call was not whole, valid JSON. {_HOW_TO_CALL}")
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
