"""Tool calls as a line of JSON in ordinary text, for a server with neither tools nor grammars."""

import json
import re
import secrets

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, Message, ToolCall
from ...contracts.model import Delta, Emit, Model, Request, Retrying, TextDelta
from .prompt import HOW_TO_CALL, as_conversation, write_calls

_RULES = f"{HOW_TO_CALL} When you know the answer, give it in plain words."
_CALL = re.compile(r'^[ \t]*(?:```\w*\s*)?(?=\{\s*"tool"\s*:)', re.MULTILINE)
_MAY_OPEN_A_CALL = re.compile(r"^[ \t]*[{`]|<", re.MULTILINE)


def rewrite(request: Request) -> Request:
    messages = as_conversation(request, _RULES if request.tools else "", _write)
    return Request(messages, (), request.options, None if request.tools else request.schema)


async def respond(model: Model, request: Request, emit: Emit) -> LLMResponse:
    prose = _ProseStream(emit)
    reply = await model.respond(rewrite(request), prose)
    reply = _read(reply, request) if request.tools else reply
    prose.finish(reply.content)
    return replace(reply, calling="text")


def _write(turn: Message) -> str:
    return "\n".join(filter(None, [turn.content, write_calls(turn)]))


def _read(reply: LLMResponse, request: Request) -> LLMResponse:
    """Only the first call counts: what follows it was written without its result."""
    opening = _CALL.search(reply.content)
    if not opening:
        return reply
    before = reply.content[: opening.start()].rstrip()
    try:
        action, _ = json.JSONDecoder(strict=False).raw_decode(reply.content, opening.end())
    except (ValueError, RecursionError):
        return replace(reply, fault=f"That call was not whole, valid JSON. {HOW_TO_CALL}")
    name, arguments = str(action["tool"]), action.get("arguments")
    call = ToolCall.read(f"call_{secrets.token_hex(4)}", name, arguments)
    return replace(reply, content=before, tool_calls=[call])


class _ProseStream:
    """Passes on text up to where a call may begin. The rest waits for the whole reply."""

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
