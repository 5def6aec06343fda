"""Read one Chat Completions reply, streamed or whole. Every field is optional."""

from collections.abc import Collection, Iterable
from typing import Any

from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import Emit, ReasoningDelta, TextDelta
from .call_assembly import CallAssembly
from .failures import Failure, classify
from .think_tags import ThinkTags, split_unopened
from .wire_json import decode, whole_characters

_AT_OUTPUT_CAP = ("length", "max_tokens", "max_output_tokens", "model_length")
_BROKE_DOWN = ("error", "network_error", "abort", "insufficient_system_resource")
_FILTERED = ("content_filter", "sensitive", "safety", "prohibited_content")
_UNCLOSED = "Your reply ended inside <think>. Close it with </think>, then give the answer."


class ChatReply:
    def __init__(
        self,
        emit: Emit,
        offered: Collection[str] = (),
        *,
        origin: str = "",
        output_cap: int | None = None,
        starts_thinking: bool = False,
    ) -> None:
        self.progress = 0
        self.finished = False
        self.closed = False
        self._emit, self._origin, self._output_cap = emit, origin, output_cap
        self._tags = ThinkTags(starts_thinking)
        self._calls = CallAssembly(offered)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = self._stop = self._model = ""
        self._usage: dict[str, Any] = {}
        self._details: list[dict[str, Any]] = []

    def event(self, data: bytes) -> None:
        if self.closed:
            return
        if data == b"[DONE]":
            self.finished = self.closed = True
        elif isinstance(chunk := decode(data), dict):
            self._read(chunk)
        elif b"\n" in data:  # events with no blank line between them
            for line in data.split(b"\n"):
                self.event(line)
        elif data.startswith(b"{") and not self.finished:
            raise Failure("cut", "an event was not whole")

    def whole(self, body: dict[str, Any]) -> None:
        self._read(body)
        if not body.get("choices"):
            raise classify(200, body, otherwise="unusable")
        self._stop = self._stop or "stop"
        self.finished = self.closed = True

    def _read(self, chunk: dict[str, Any]) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise classify(200, chunk)
        try:
            self._model = str(chunk.get("model") or self._model)
            self._usage = dict(chunk.get("usage") or self._usage)
            for choice in (chunk.get("choices") or ())[:1]:
                self._choice(choice)
        except (AttributeError, TypeError, KeyError, ValueError) as error:
            raise Failure("unusable", f"a reply of an unknown shape: {error}") from error

    def _choice(self, choice: dict[str, Any]) -> None:
        if choice.get("error"):
            raise classify(200, choice)
        delta = choice.get("delta") or choice.get("message") or {}
        for field in ("reasoning_content", "reasoning"):
            if (thought := delta.get(field)) and isinstance(thought, str):
                self._reasoning_field = field
                self._show([ReasoningDelta(thought)])
                break
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        if text := delta.get("content") or delta.get("refusal"):
            if isinstance(text, list):
                text = "".join(part.get("text") or "" for part in text)
            self._show(self._tags.feed(text))
        for position, entry in enumerate(delta.get("tool_calls") or ()):
            numbered = entry if choice.get("delta") else {**entry, "index": position}
            self.progress += self._calls.add(numbered)
        self._usage = dict(choice.get("usage") or self._usage)  # where Moonshot puts it
        if (stop := choice.get("finish_reason")) and stop != "null":
            self._stop, self.finished = str(stop), True

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter streams a signed block in fragments, and wants it back whole."""
        self.progress += 1
        kind, index = detail.get("type"), detail.get("index")
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(kind))
        if field and detail.get(field) and not self._reasoning_field:
            self._show([ReasoningDelta(detail[field])])
        same = (d for d in self._details[::-1] if (d.get("type"), d.get("index")) == (kind, index))
        block = next(same, None)
        if not field or block is None or (block.get("signature") and detail.get(field)):
            self._details.append(dict(detail))
        else:
            text = (block.get(field) or "") + (detail.get(field) or "")
            block.update({key: value for key, value in detail.items() if value}, **{field: text})

    def _show(self, deltas: Iterable[TextDelta | ReasoningDelta]) -> None:
        for delta in deltas:
            self.progress += 1
            (self._text if isinstance(delta, TextDelta) else self._reasoning).append(delta.text)
            text = whole_characters(delta.text)
            self._emit(delta if text == delta.text else type(delta)(text))

    def result(self) -> LLMResponse:
        stop = self._stop.lower()
        if not self.finished:
            raise Failure("cut", "the stream ended before its final event")
        if stop in _BROKE_DOWN:
            raise Failure("server", f"the reply ended with {stop}")
        if stop in _FILTERED:
            raise Failure("moderation", f"the reply ended with {stop}")
        if stop == "model_context_window_exceeded":
            raise Failure("overflow", stop)
        usage = read_usage(self._usage)
        cut_off = stop in _AT_OUTPUT_CAP or 0 < (self._output_cap or 0) <= usage.output_tokens
        calls = self._calls.calls(cut_off)
        if not (stop or cut_off) and calls and calls[-1].raw:
            raise Failure("cut", "the stream ended inside a tool call")
        self._show(self._tags.end())
        reasoning, text = "".join(self._reasoning), "".join(self._text)
        if not reasoning:
            reasoning, text = split_unopened(text)
        kept = {"reasoning_field": self._reasoning_field, "reasoning_details": self._details}
        return LLMResponse(
            whole_characters(text),
            calls,
            whole_characters(reasoning),
            usage,
            stop="length" if cut_off else self._stop,
            fault=_UNCLOSED if self._tags.thinking and not calls else "",
            model=self._model,
            origin=self._origin,
            opaque={name: value for name, value in kept.items() if value} or None,
        )


def read_usage(usage: dict[str, Any]) -> Usage:
    """Read the Chat Completions names, or our own."""

    def count(*names: str, details: str = "") -> int:
        places = (usage.get(details), usage)
        values = (place.get(name) for place in places if isinstance(place, dict) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    return Usage(
        count("prompt_tokens", "input_tokens"),
        count("completion_tokens", "output_tokens"),
        count("cached_tokens", "prompt_cache_hit_tokens", details="prompt_tokens_details"),
        count("reasoning_tokens", details="completion_tokens_details"),
    )
