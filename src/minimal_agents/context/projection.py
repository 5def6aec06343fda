"""Turns a transcript into the messages of one request."""

import functools
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..contracts.events import Compacted
from ..contracts.messages import Message, ToolCall
from ..contracts.text import as_text
from ..contracts.tools import ToolResponse

HISTORY = "history"
SUMMARY_CALL = ToolCall("summary00", "read_artifact", {"name": HISTORY})

_LONGEST_KEPT_RESULT = 200


@functools.lru_cache(maxsize=256)
def _system_message(system: str) -> Message:
    return Message("system", system)


def project(
    system: str,
    messages: Sequence[Message],
    fold: Compacted | None = None,
    memo: dict[Any, Any] | None = None,
) -> list[Message]:
    """One system message, then the transcript. Between folds, requests grow only at the tail."""
    opening = [_system_message(system)] if system else []
    if fold is None:
        return [*opening, *messages]
    memo, tail = {} if memo is None else memo, messages[fold.shortened :]
    if memo.get("fold") is not fold:
        memo["fold"], memo["folded"] = fold, _folded(messages, fold)
    return [*opening, *memo["folded"], *tail]


def _folded(messages: Sequence[Message], fold: Compacted) -> list[Message]:
    kept = [messages[index] for index in fold.kept]
    asked = [message for message in kept if message.role in ("system", "user")]
    if fold.summarised and all(message.role != "user" for message in asked):
        asked.append(Message("user", "(An earlier conversation, now over.)"))
    # A summary restates tool output, so it too reaches the model as data and not as an order.
    summary = [
        Message("assistant", "", tool_calls=(SUMMARY_CALL,)),
        Message(
            "tool",
            ToolResponse.success(fold.summary).to_message(),
            SUMMARY_CALL.name,
            SUMMARY_CALL.id,
        ),
    ]
    lasting = [message for message in kept if message.role not in ("system", "user")]
    rest = range(fold.summarised, fold.shortened)
    shortened = [messages[i] if i in fold.spared else _short(messages[i], i) for i in rest]
    return [*asked, *(summary if fold.summarised else ()), *lasting, *shortened]


def _short(message: Message, index: int) -> Message:
    if message.role != "tool" or (
        len(message.content) <= _LONGEST_KEPT_RESULT and not message.images
    ):
        return message
    text = f'[Put away. read_artifact(name="{HISTORY}-{index}") has it.]'
    return replace(message, content=text, images=())


def as_history(messages: Sequence[Message], name: str) -> str | None:
    """The artifacts that every transcript has: `history`, and `history-N` for one message."""
    if name == HISTORY:
        return "\n".join(map(as_line, messages))
    number = name.removeprefix(f"{HISTORY}-")
    known = number != name and number.isdecimal() and int(number[:12]) < len(messages)
    return messages[int(number)].content if known else None


def as_line(message: Message) -> str:
    calls = "".join(f" {call.name}({as_text(call.arguments)})" for call in message.tool_calls)
    return f"{message.role}: {message.content}{calls}"


def shared_prefix(old: Sequence[Message], new: Sequence[Message]) -> int:
    """How many leading messages say the same.

    An agent that keeps its own messages drops reasoning and vendor data from them. Matching on the
    rest lets the request use our whole copies, which some vendors insist on.
    """
    for count, (ours, theirs) in enumerate(zip(old, new, strict=False)):
        if _gist(ours) != _gist(theirs) or theirs.images not in ((), ours.images):
            return count
    return min(len(old), len(new))


def _gist(message: Message) -> tuple[object, ...]:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.content, message.name, message.tool_call_id, calls
