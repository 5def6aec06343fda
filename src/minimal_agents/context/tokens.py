"""Token counts without a tokenizer."""

from collections.abc import Iterable, Sequence

from ..contracts.messages import Message
from ..contracts.text import as_text
from ..contracts.tools import ToolSpec

_PER_MESSAGE = 6
_PER_IMAGE = 1200


def estimate(text: str) -> int:
    """A token for each Chinese character, and for every 3.5 ASCII ones: on the high side."""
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


def estimate_tools(specs: Iterable[ToolSpec]) -> int:
    return sum(estimate(as_text(spec.to_dict())) for spec in specs)


def clip(text: str, tokens: int) -> str:
    """The start of a text, within a number of tokens."""
    while (size := estimate(text)) > max(tokens, 1):
        text = text[: len(text) * max(tokens, 0) // size]
    return text


class Gauge:
    """Sizes one transcript's requests, anchored on what the server reported for the last one."""

    def __init__(self) -> None:
        self.scale = 1.0  # real tokens for each estimated one
        self._messages: Sequence[Message] = ()
        self._tools: Sequence[ToolSpec] = ()
        self._for_messages = self._for_tools = self._anchor = 0

    def size(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
        """Only what is new since the last request is estimated, so the cost stays flat."""
        known = len(self._messages)
        if messages[:known] != self._messages:
            known = self._for_messages = 0
        self._for_messages += estimate_messages(messages[known:])
        if tools != self._tools:
            self._for_tools = estimate_tools(tools)
        self._messages, self._tools = messages, tools
        whole = self._for_messages + self._for_tools
        seen = min(whole, self._anchor)
        return int(seen * self.scale + (whole - seen) * max(self.scale, 1.0))

    def anchor(self, reported: int) -> None:
        """The real size of the request last sized. A count far too low means dropped input."""
        self._anchor = self._for_messages + self._for_tools
        if reported > self._anchor * 0.3 > 0:
            self.scale = reported / self._anchor
