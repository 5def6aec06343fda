"""What the readers of Responses and Messages share: events that each name their type."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ..contracts.messages import LLMResponse, ToolCall
from ..contracts.model import Emit, ReasoningDelta, TextDelta
from .call_assembly import CUT_OFF, with_ids
from .failures import Failure, classify
from .wire_json import decode, whole_characters

_MISSHAPEN = (AttributeError, TypeError, KeyError, ValueError)


class TypedReply(ABC):
    def __init__(self, emit: Emit, origin: str, output_cap: int | None) -> None:
        self.progress = 0
        self.finished = self.closed = False
        self._emit, self._origin, self._output_cap = emit, origin, output_cap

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
        if event.get("error") or event.get("type") == "error":
            raise classify(200, {"error": event.get("error") or event})
        try:
            self._read(event.get("type") or event.get("object") or "", event)
        except _MISSHAPEN as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error

    def result(self) -> LLMResponse:
        if not self.finished:
            raise Failure("cut", "the stream ended before its final event")
        try:
            return self._conclude()
        except _MISSHAPEN as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error

    def _is_at_cap(self, usage: Any) -> bool:
        """Some servers report a reply that was cut there as complete."""
        return 0 < (self._output_cap or 0) <= tokens(usage, "output_tokens")

    def _show(self, delta: type[TextDelta | ReasoningDelta], text: str | None) -> None:
        if text:
            self._emit(delta(whole_characters(text)))


def read_calls(calls: Iterable[tuple[Any, Any, Any]], cut_off: bool) -> list[ToolCall]:
    """From ids, names and arguments. `cut_off` says that the last was still being written."""
    read = [ToolCall.read(str(id or ""), str(name or ""), given) for id, name, given in calls]
    if cut_off and read:
        read[-1] = replace(read[-1], fault=CUT_OFF)
    return with_ids(read)


def tokens(usage: Any, *path: str) -> int:
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) else 0
