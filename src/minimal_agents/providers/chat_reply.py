"""Read one Chat Completions reply, streamed or whole. Every field is optional."""

from typing import Any

from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import ReasoningDelta, TextDelta
from .call_assembly import CallAssembly
from .failures import Failure, classify
from .reader import Reader
from .wire_json import whole_characters

_AT_OUTPUT_CAP = ("length", "max_tokens", "max_output_tokens", "model_length")
_BROKE_DOWN = ("error", "network_error", "abort", "insufficient_system_resource")
_FILTERED = ("content_filter", "sensitive", "safety", "prohibited_content")


class ChatReply(Reader):
    def _begin(self) -> None:
        self._calls = CallAssembly(self._offered)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = self._stop = self._model = ""
        self._usage: dict[str, Any] = {}
        self._details: list[dict[str, Any]] = []

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.finished = self.closed = True
        super().event(data)

    def whole(self, body: dict[str, Any]) -> None:
        self._stop, self.finished = "stop", bool(body.get("choices"))
        super().whole(body)

    def _read(self, kind: str, event: dict[str, Any]) -> None:
        self._model = str(event.get("model") or self._model)
        self._usage = dict(event.get("usage") or self._usage)
        for choice in (event.get("choices") or ())[:1]:
            self._choice(choice)

    def _choice(self, choice: dict[str, Any]) -> None:
        if choice.get("error"):
            raise classify(200, {"error": choice["error"]})
        delta = choice.get("delta") or choice.get("message") or {}
        for field in ("reasoning_content", "reasoning"):
            if (thought := delta.get(field)) and isinstance(thought, str):
                self._reasoning_field = field
                self._think(thought)
                break
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        if text := delta.get("content") or delta.get("refusal"):
            if isinstance(text, list):
                text = "".join(part.get("text") or "" for part in text)
            self._show(TextDelta, text)
            self._text.append(text)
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
            self._think(detail[field])
        same = (d for d in self._details[::-1] if (d.get("type"), d.get("index")) == (kind, index))
        block = next(same, None)
        if not field or block is None or (block.get("signature") and detail.get(field)):
            self._details.append(dict(detail))
        else:
            text = (block.get(field) or "") + (detail.get(field) or "")
            block.update({key: value for key, value in detail.items() if value}, **{field: text})

    def _think(self, thought: str) -> None:
        self._show(ReasoningDelta, thought)
        self._reasoning.append(thought)

    def _conclude(self) -> LLMResponse:
        stop = self._stop.lower()
        if stop in _BROKE_DOWN:
            raise Failure("server", f"the reply ended with {stop}")
        if stop in _FILTERED:
            raise Failure("moderation", f"the reply ended with {stop}")
        if stop == "model_context_window_exceeded":
            raise Failure("overflow", stop)
        usage = read_usage(self._usage)
        cut_off = stop in _AT_OUTPUT_CAP or self._is_at_cap(usage)
        calls = self._calls.calls(cut_off)
        if not (stop or cut_off) and calls and calls[-1].raw:
            raise Failure("cut", "the stream ended inside a tool call")
        kept = {"reasoning_field": self._reasoning_field, "reasoning_details": self._details}
        return LLMResponse(
            whole_characters("".join(self._text)),
            calls,
            whole_characters("".join(self._reasoning)),
            usage,
            stop="length" if cut_off else self._stop,
            model=self._model,
            opaque={name: value for name, value in kept.items() if value} or None,
        )


def read_usage(usage: dict[str, Any]) -> Usage:
    """Read the Chat Completions names, or our own."""

    def count(*names: str, details: str = "") -> int:
        inner = usage.get(details)
        for place in (inner, usage) if isinstance(inner, dict) else (usage,):
            for name in names:
                if isinstance(value := place.get(name), int) and value > 0:
                    return value
        return 0

    read = count("prompt_tokens", "input_tokens")
    written = count("completion_tokens", "output_tokens")
    # Gemini bills reasoning as output, but counts it only in the total.
    unlisted = max(0, count("total_tokens") - read - written) if read and written else 0
    return Usage(
        read,
        written + unlisted,
        count("cached_tokens", "prompt_cache_hit_tokens", details="prompt_tokens_details"),
        count("reasoning_tokens", details="completion_tokens_details") or unlisted,
        count("cache_write_tokens", "cache_creation_input_tokens", details="prompt_tokens_details"),
    )
