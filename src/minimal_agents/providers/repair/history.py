"""Turn a transcript into messages that a strict server accepts, encoding each only once."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import Message
from ..wire_json import encode
from .tool_schemas import legal_name

_BLOCK_BYTES = 2**16
_NO_RESULT = "No result was recorded for this call."
_PORTABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")

Turn = list[Message]  # one message, and after it the result of each call that it makes


def system_text(messages: Sequence[Message]) -> str:
    """The leading system messages as one."""
    leading = takewhile(lambda message: message.role == "system", messages)
    return "\n\n".join(message.content for message in leading if message.content)


def _opened(messages: list[Message]) -> list[Message]:
    """Chat templates insist on one system message at most, and one user message at least."""
    start = next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))
    has_user = any(message.role == "user" for message in messages)
    if start < 2 and has_user:
        return messages
    system = [Message("system", system_text(messages))] if start else []
    return [*system, *([] if has_user else [Message("user", "Go ahead.")]), *messages[start:]]


def _as_user_text(result: Message) -> Message:
    text = f"Result of {result.name or 'a tool'}:\n{result.content}"
    return Message("user", text, images=result.images)


class EncodedHistory:
    """The items of a JSON array, kept from one request of a transcript to the next."""

    def __init__(
        self, items: Callable[[Turn], list[Any]], origin: str = "", images: bool = True
    ) -> None:
        self._items, self._origin, self._images = items, origin, images
        self._seen: list[Message] = []
        self._done = 0
        self._blocks: list[bytes] = []
        self._first_use: dict[str, tuple[int, int]] = {}

    def blocks(self, transcript: Sequence[Message]) -> list[bytes]:
        """Pieces to send in turn. Joining them would copy the whole history at every step."""
        messages = _opened(transcript if isinstance(transcript, list) else list(transcript))
        self._seen += messages[len(self._seen) :]
        if self._seen != messages:  # identical objects compare by address alone
            self._seen, self._done, self._blocks, self._first_use = list(messages), 0, [], {}
        settled = max(self._done, _first_unsettled(messages))
        self._append(self._blocks, messages, self._done, settled)
        self._done, blocks = settled, list(self._blocks)
        self._append(blocks, messages, settled, len(messages))
        return blocks

    def _append(self, blocks: list[bytes], messages: list[Message], start: int, end: int) -> None:
        turns = self._repaired(messages, start, end)
        items = b",".join(encode(item) for turn in turns for item in self._items(turn))
        if items and blocks and len(blocks[-1]) < _BLOCK_BYTES:
            blocks[-1] += b"," + items
        elif items:
            blocks.append(b"," + items if blocks else items)

    def _repaired(self, messages: list[Message], at: int, end: int) -> Iterator[Turn]:
        """Each call gets exactly one result, right after it. No assistant message is empty."""
        while at < end:
            message, after = self._fitted(messages[at]), at + 1
            if message.tool_calls:
                while after < end and messages[after].role == "tool":
                    after += 1
                yield from self._paired(message, [*map(self._fitted, messages[at + 1 : after])], at)
            elif message.role == "tool":
                yield [_as_user_text(message)]
            elif message.role == "system" and at:
                yield [replace(message, role="user")]
            elif message.role != "assistant" or message.content.strip():
                yield [message]
            at = after

    def _fitted(self, message: Message) -> Message:
        if message.images and not self._images:
            parts = (message.content, *(image.marker for image in message.images))
            message = replace(message, content="\n".join(filter(None, parts)), images=())
        if message.role == "assistant" and message.origin != self._origin:
            calls = tuple(replace(call, opaque=None) for call in message.tool_calls)
            message = replace(message, reasoning="", opaque=None, tool_calls=calls)
        return message

    def _paired(self, message: Message, results: list[Message], place: int) -> Iterator[Turn]:
        calls, answers = list(message.tool_calls), list[Message]()
        for number, call in enumerate(calls):
            result = next((r for r in results if (r.tool_call_id or "") in (call.id, "")), None)
            if result is None:
                result = Message("tool", _NO_RESULT)
            else:
                results.remove(result)
            is_first = self._first_use.setdefault(call.id, (place, number)) == (place, number)
            if message.origin == self._origin:  # a server wants its own ids back, however odd
                stays = bool(call.id) and all(call.id != other.id for other in calls[:number])
            else:
                stays = is_first and bool(_PORTABLE_ID.fullmatch(call.id))
            call_id = call.id if stays else f"call_{place}_{number}"
            name = legal_name(call.name or "unnamed")
            calls[number] = replace(call, id=call_id, name=name)
            answers.append(replace(result, tool_call_id=call_id, name=name))
        yield [replace(message, tool_calls=tuple(calls)), *answers]
        yield from ([_as_user_text(result)] for result in results)


def _first_unsettled(transcript: Sequence[Message]) -> int:
    """Calls at the very end may yet get the results that they lack."""
    at = len(transcript) - 1
    while at > 0 and transcript[at].role == "tool":
        at -= 1
    if at < 0 or not transcript[at].tool_calls:
        return len(transcript)
    answered = [result.tool_call_id for result in transcript[at + 1 :]]
    return len(transcript) if answered == [call.id for call in transcript[at].tool_calls] else at
