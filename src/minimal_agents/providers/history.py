"""Turn a transcript into messages that a strict server accepts, encoding each only once."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ..contracts.messages import Message

_BLOCK_BYTES = 2**16
_NO_RESULT = "No result was recorded for this call."


def repaired(messages: Sequence[Message], offset: int = 0) -> Iterator[Message]:
    """Each call gets exactly one result, right after it. No assistant message is empty.

    `offset` is the first message's place in the transcript, from which missing ids are made.
    """
    at = 0
    while at < len(messages):
        message, end = messages[at], at + 1
        if message.tool_calls:
            while end < len(messages) and messages[end].role == "tool":
                end += 1
            yield from _paired(message, list(messages[at + 1 : end]), offset + at)
        elif message.role == "tool":
            yield _as_user_text(message)
        elif message.role != "assistant" or message.content.strip():
            yield message
        at = end


def _paired(message: Message, results: list[Message], place: int) -> Iterator[Message]:
    calls, answers = list(message.tool_calls), list[Message]()
    for number, call in enumerate(calls):
        result = next((r for r in results if (r.tool_call_id or "") in (call.id, "")), None)
        if result is None:
            result = Message("tool", _NO_RESULT, call.name)
        else:
            results.remove(result)
        taken = not call.id or any(call.id == other.id for other in calls[:number])
        call_id = f"call_{place}_{number}" if taken else call.id
        calls[number] = replace(call, id=call_id, name=call.name or "unnamed")
        answers.append(replace(result, tool_call_id=call_id))
    yield replace(message, tool_calls=tuple(calls))
    yield from answers
    yield from map(_as_user_text, results)


def _as_user_text(result: Message) -> Message:
    return Message("user", f"Result of {result.name or 'a tool'}:\n{result.content}")


class EncodedHistory:
    """The items of a JSON array, kept from one request of a transcript to the next."""

    def __init__(self, encode: Callable[[Message], bytes]) -> None:
        self._encode = encode
        self._seen: list[Message] = []
        self._done = 0
        self._blocks: list[bytes] = []

    def blocks(self, transcript: Sequence[Message]) -> list[bytes]:
        """Pieces to send in turn. Joining them would copy the whole history at every step."""
        messages = transcript if isinstance(transcript, list) else list(transcript)
        self._seen += messages[len(self._seen) :]
        if self._seen != messages:  # identical objects compare by address alone
            self._seen, self._done, self._blocks = list(messages), 0, []
        settled = max(self._done, _first_unsettled(messages))
        self._append(self._blocks, messages, self._done, settled)
        self._done, blocks = settled, list(self._blocks)
        self._append(blocks, messages, settled, len(messages))
        return blocks

    def _append(self, blocks: list[bytes], messages: list[Message], start: int, end: int) -> None:
        items = b",".join(map(self._encode, repaired(messages[start:end], start)))
        if items and blocks and len(blocks[-1]) < _BLOCK_BYTES:
            blocks[-1] += b"," + items
        elif items:
            blocks.append(b"," + items if blocks else items)


def _first_unsettled(transcript: Sequence[Message]) -> int:
    """Calls at the very end may yet get the results that they lack."""
    at = len(transcript) - 1
    while at > 0 and transcript[at].role == "tool":
        at -= 1
    if at < 0 or not transcript[at].tool_calls:
        return len(transcript)
    answered = [result.tool_call_id for result in transcript[at + 1 :]]
    return len(transcript) if answered == [call.id for call in transcript[at].tool_calls] else at
