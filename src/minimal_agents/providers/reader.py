"""The base class that reads a model's reply, for every wire format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import Emit, ReasoningDelta, TextDelta
from ..contracts.text import repair_surrogates
from .http.failures import Failure, classify
from .repair.reply import ThinkTags, without_think_tags
from .wire_json import decode

_SHAPE_ERRORS = (AttributeError, TypeError, KeyError, ValueError)
_ONLY_THOUGHT = (
    "The reply reached the output limit (max_tokens) before any answer. Think less, then answer."
)


class Reader(ABC):
    """Reads one attempt's reply, streamed or whole. Tool calls keep the names that were sent."""

    def __init__(
        self, emit: Emit, output_cap: int | None, offered: Collection[str], starts_thinking: bool
    ) -> None:
        self.progress = 0  # grows with content, and not with keep-alives
        self.finished = False  # the reply is whole
        self.closed = False  # no more events will follow, not even usage
        self._emit, self._output_cap = emit, output_cap
        self._offered, self._starts_thinking = offered, starts_thinking
        self._tags = ThinkTags(starts_thinking)
        self._begin()

    @abstractmethod
    def _begin(self) -> None:
        """Initialise the state in which the format collects the reply."""

    @abstractmethod
    def _read(self, kind: str, event: dict[str, Any]) -> None:
        """Read an event or a whole body. Ignore an unknown kind."""

    @abstractmethod
    def _conclude(self) -> LLMResponse:
        """Build the reply after its last event."""

    def event(self, data: bytes) -> None:
        """Read the data of one server-sent event."""
        if self.closed:
            return
        if isinstance(event := decode(data), dict):
            self._take(event)
        elif b"\n" in data:  # events with no blank line between them
            for line in data.split(b"\n"):
                self.event(line)
        elif data.startswith(b"{") and not self.finished:
            raise Failure("cut", "an event was not whole")

    def whole(self, body: dict[str, Any]) -> None:
        """Read a reply that was not streamed."""
        self._take(body)
        if not self.finished:
            raise classify(200, body, otherwise="unusable")

    def _take(self, event: dict[str, Any]) -> None:
        error, kind = event.get("error"), event.get("type") or event.get("object") or ""
        if error or kind == "error":
            raise classify(200, {"error": error} if isinstance(error, dict) else event)
        try:
            self._read(kind, event)
        except _SHAPE_ERRORS as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error

    def result(self) -> LLMResponse:
        """Return the finished reply, or raise `Failure`."""
        if not self.finished:
            raise Failure("cut", "the stream ended before its final event")
        try:
            reply = self._conclude()
        except _SHAPE_ERRORS as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error
        self._emit_all(self._tags.end())
        reply = without_think_tags(reply, self._starts_thinking)
        said = reply.content.strip() or reply.tool_calls or reply.fault
        return replace(reply, fault=_ONLY_THOUGHT) if reply.stop == "length" and not said else reply

    def _is_at_cap(self, usage: Usage) -> bool:
        """Detect a reply cut at the output cap, which may or may not count reasoning tokens."""
        written = usage.output_tokens, usage.output_tokens - usage.reasoning_tokens
        return bool(self._output_cap) and self._output_cap in written

    def _stream(self, delta: type[TextDelta | ReasoningDelta], text: str | None) -> None:
        if text:
            self._emit_all(self._tags.feed(text) if delta is TextDelta else [delta(text)])

    def _emit_all(self, deltas: Iterable[TextDelta | ReasoningDelta]) -> None:
        for delta in deltas:
            self.progress += 1
            self._emit(type(delta)(repair_surrogates(delta.text)))


def tokens(usage: Any, *path: str) -> int:
    """Return the token count at a path in a usage object, or 0."""
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) else 0
