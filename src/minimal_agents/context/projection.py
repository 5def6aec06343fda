"""Turns a transcript into the messages of one request."""

import functools
from collections.abc import Sequence

from ..contracts.messages import Message


@functools.lru_cache(maxsize=256)
def _system_message(system: str) -> Message:
    return Message("system", system)


def project(system: str, messages: Sequence[Message]) -> list[Message]:
    """One system message, then the transcript. Requests grow only at the tail, for the cache."""
    return [_system_message(system), *messages] if system else list(messages)


def shared_prefix(old: Sequence[Message], new: Sequence[Message]) -> int:
    """How many leading messages say the same.

    An agent that keeps its own messages drops reasoning and vendor data from them. Matching on the
    rest lets the request use our whole copies, which some vendors insist on.
    """
    for count, (ours, theirs) in enumerate(zip(old, new, strict=False)):
        if _gist(ours) != _gist(theirs):
            return count
    return min(len(old), len(new))


def _gist(message: Message) -> tuple[object, ...]:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.content, message.name, message.tool_call_id, calls
