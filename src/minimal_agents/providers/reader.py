"""What reading a reply has in common, whatever the wire format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import Emit, ReasoningDelta, TextDelta
from .http.failures import Failure, classify
from .repair.think_tags import ThinkTags, without_think_tags
from .wire_json import decode, whole_characters

_MISSHAPEN = (AttributeError, TypeError, KeyError, ValueError)


class Reader(ABC):
    """Reads one attempt's reply, streamed or whole. Its calls keep their wire names."""

    def __init__(
        self,
        emit: Emit,
        origin: str = "",
        output_cap: int | None = None,
        offered: Collection[str] = (),
        starts_thinking: bool = False,
    ) -> None:
        self.progress = 0  # grows with content, and not with keep-alives
        self.finished = False  # the reply is whole
        self.closed = False  # and not even usage will follow
        self._emit, self._origin, self._output_cap = emit, origin, output_cap
        self._offered, self._starts_thinking = offered, starts_thinking
        self._tags = ThinkTags(starts_thinking)
        self._begin()

    @abstractmethod
    def _begin(self) -> None:
        """Set up what the format gathers."""

    @abstractmethod
    def _read(self, kind: str, event: dict[str, Any]) -> None:
        """Take an event or a whole body, and ignore a kind that is not known."""

    @abstractmethod
    def _conclude(self) -> LLMResponse:
        """The reply, once its last event has come."""

    def event(self, data: bytes) -> None:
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
        self._take(body)
        if not self.finished:
            raise classify(200, body, otherwise="unusable")

    def _take(self, event: dict[str, Any]) -> None:
        error, kind = event.get("error"), event.get("type") or event.get("object") or ""
        if error or kind == "error":
            raise classify(200, {"error": error} if isinstance(error, dict) else event)
        try:
            self._read(kind, event)
        except _MISSHAPEN as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error

    def result(self) -> LLMResponse:
        if not self.finished:
            raise Failure("cut", "the stream ended before its final event")
        try:
            reply = self._conclude()
        except _MISSHAPEN as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error
        self._tell(self._tags.end())
        return without_think_tags(replace(reply, origin=self._origin), self._starts_thinking)

    def _is_at_cap(self, usage: Usage) -> bool:
        """Some servers report a reply cut there as complete. Not all caps count reasoning."""
        written = usage.output_tokens, usage.output_tokens - usage.reasoning_tokens
        return bool(self._output_cap) and self._output_cap in written

    def _show(self, delta: type[TextDelta | ReasoningDelta], text: str | None) -> None:
        if text:
            self._tell(self._tags.feed(text) if delta is TextDelta else [delta(text)])

    def _tell(self, deltas: Iterable[TextDelta | ReasoningDelta]) -> None:
        for delta in deltas:
            self.progress += 1
            self._emit(type(delta)(whole_characters(delta.text)))


def tokens(usage: Any, *path: str) -> int:
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) else 0
