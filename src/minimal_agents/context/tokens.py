"""Token counts without a tokenizer."""

from collections.abc import Iterable, Sequence

from ..contracts.messages import Message
from ..contracts.model import Request
from ..contracts.text import as_text
from ..contracts.tools import ToolSpec
from ..providers.calling import as_sent

_PER_MESSAGE = 6
_PER_IMAGE = 1200


def estimate(text: str) -> int:
    """Count a token for each Chinese character and for every 3.5 ASCII ones, which errs high."""
    wide = 0 if text.isascii() else len(text) - len(text.encode("ascii", "ignore"))
    return wide + int((len(text) - wide) / 3.5 + 0.99)


def estimate_messages(messages: Iterable[Message]) -> int:
    return sum(
        _PER_MESSAGE * (1 + len(message.tool_calls))
        + _PER_IMAGE * len(message.images)
        + estimate(message.content + message.reasoning)
        + sum(estimate(f"{call.name}{call.arguments}") for call in message.tool_calls)
        for message in messages
    )


def estimate_tools(specs: Sequence[ToolSpec], calling: str = "native") -> int:
    """Estimate what it takes to offer tools. In a prompt, they come with rules and examples."""
    if calling != "native":
        return estimate_messages(as_sent(Request([], specs), calling).messages)
    return sum(estimate(as_text(spec.to_dict())) for spec in specs)


def clip(text: str, tokens: int) -> str:
    """Return as much of the start of a text as fits a number of tokens."""
    while (size := estimate(text)) > max(tokens, 1):
        text = text[: len(text) * max(tokens, 0) // size]
    return text


class TokenCounter:
    """Estimates the requests of one transcript. It counts only what is new since the last one."""

    def __init__(self) -> None:
        self._messages: Sequence[Message] = ()
        self._tools: tuple[Sequence[ToolSpec], str] = (), ""
        self._for_messages = self._for_tools = 0

    def count(self, messages: Sequence[Message], tools: Sequence[ToolSpec], calling: str) -> int:
        known = len(self._messages)
        if messages[:known] != self._messages:
            known = self._for_messages = 0
        self._for_messages += estimate_messages(messages[known:])
        if (tools, calling) != self._tools:
            self._for_tools = estimate_tools(tools, calling)
        self._messages, self._tools = messages, (tools, calling)
        return self._for_messages + self._for_tools
