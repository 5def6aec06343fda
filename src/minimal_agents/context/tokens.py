"""Token counts without a tokenizer."""

from collections.abc import Iterable

from ..contracts.messages import Message
from ..contracts.observation import as_text
from ..contracts.tools import ToolSpec

_PER_MESSAGE = 4


def estimate(text: str) -> int:
    """A token for each Chinese character, and for every 3.5 ASCII ones: on the high side."""
    wide = 0 if text.isascii() else len(text) - len(text.encode("ascii", "ignore"))
    return wide + int((len(text) - wide) / 3.5 + 0.99)


def estimate_messages(messages: Iterable[Message]) -> int:
    return sum(
        _PER_MESSAGE
        + estimate(message.content)
        + estimate(message.reasoning)
        + sum(
            estimate(f"{call.name}{call.arguments}") + _PER_MESSAGE for call in message.tool_calls
        )
        for message in messages
    )


def estimate_tools(specs: Iterable[ToolSpec]) -> int:
    return sum(estimate(as_text(spec.to_dict())) for spec in specs)
