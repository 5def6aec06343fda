"""Read one OpenAI Responses reply, streamed or whole."""

from collections import defaultdict
from typing import Any

from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import ReasoningDelta, TextDelta
from .call_assembly import as_ended, read_call
from .failures import Failure, classify
from .reader import Reader, tokens
from .wire_json import whole_characters

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response")
_DELTAS: dict[str, type[TextDelta | ReasoningDelta] | None] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": TextDelta,
    "response.reasoning_text.delta": ReasoningDelta,
    "response.reasoning_summary_text.delta": ReasoningDelta,
    "response.function_call_arguments.delta": None,
}


class ResponsesReply(Reader):
    def _begin(self) -> None:
        self._places: dict[int, int] = {}
        self._begun: dict[int, dict[str, Any]] = {}
        self._done: dict[int, dict[str, Any]] = {}
        self._pieces: dict[int, list[str]] = defaultdict(list)
        self._last_shown: dict[type, int] = {}
        self._response: dict[str, Any] = {}
        self._status = ""

    def _read(self, kind: str, event: dict[str, Any]) -> None:
        index = self._place(kind, event)
        if kind in _DELTAS:
            self._pieces[index].append(event["delta"])
            if delta := _DELTAS[kind]:
                follows_another = self._last_shown.get(delta, index) != index
                self._last_shown[delta] = index
                self._show(delta, "\n\n" * follows_another + event["delta"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._show(ReasoningDelta, "\n\n")
        elif kind == "response.output_item.added":
            self._begun[index] = event["item"]
        elif kind == "response.output_item.done":
            self._done[index] = event["item"]
        elif kind in _ENDINGS:
            self._response = event.get("response", event)
            self._status = str(self._response.get("status") or kind.removeprefix("response."))
            self.finished = self.closed = True
        else:
            return
        self.progress += 1

    def _place(self, kind: str, event: dict[str, Any]) -> int:
        """Gateways leave an item's index out, or use it again."""
        index = event.get("output_index") or 0
        place = self._places.get(index, index)
        if kind in ("response.output_item.added", "response.output_item.done"):
            other = self._done.get(place) or (kind.endswith("added") and self._begun.get(place))
            if other and other != event["item"]:
                place = self._places[index] = max({*self._begun, *self._done}) + 1
        return place

    def _items(self, final: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Some gateways leave the final list empty, and others send no item as done."""
        whole = dict(enumerate(final)) | self._done
        items = []
        for index in sorted({*whole, *self._begun, *self._pieces}):
            item = whole.get(index) or self._unfinished(index)
            if index not in self._pieces:
                self._show(ReasoningDelta, _reasoning_of([item]))
                self._show(TextDelta, text_of([item]))
            items.append({name: value for name, value in item.items() if value is not None})
        return items

    def _unfinished(self, index: int) -> dict[str, Any]:
        item = self._begun.get(index, {"type": "message", "role": "assistant"})
        text = whole_characters("".join(self._pieces.get(index, ())))
        if item["type"] == "function_call":
            return {**item, "arguments": text or item.get("arguments")}
        if item["type"] == "reasoning":  # its encrypted content may be partial
            return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
        return {**item, "content": [{"type": "output_text", "text": text, "annotations": []}]}

    def _conclude(self) -> LLMResponse:
        response, status = self._response, self._status
        if response.get("error") or status in ("failed", "cancelled", "queued", "in_progress"):
            error = response.get("error") or {"message": f"the reply's status is {status}"}
            code = str(error.get("code"))
            passing = code in ("None", "server_error") or "rate_limit" in code or "timeout" in code
            raise classify(200, {"error": error}, otherwise="server" if passing else "bad_request")
        reason = (response.get("incomplete_details") or {}).get("reason") or status
        if reason == "content_filter":
            raise Failure("moderation", "the reply ended with content_filter")
        items, usage = self._items(response.get("output") or []), _read_usage(response.get("usage"))
        uses = [item for item in items if item["type"] == "function_call"]
        at_cap = status == "incomplete" or self._is_at_cap(usage)
        calls = [read_call(u.get("call_id"), u.get("name"), u.get("arguments")) for u in uses]
        # A call's place is kept, and is filled from the message when it is sent back.
        kept = [{**item, "arguments": ""} if item in uses else item for item in items]
        return LLMResponse(
            whole_characters(text_of(items)),
            as_ended(calls, cut_off=at_cap and items[-1:] == uses[-1:]),
            whole_characters(_reasoning_of(items)),
            usage,
            stop="length" if at_cap else status,
            model=str(response.get("model") or ""),
            opaque={"items": kept},
        )


def _read_usage(usage: Any) -> Usage:
    return Usage(
        tokens(usage, "input_tokens"),
        tokens(usage, "output_tokens"),
        tokens(usage, "input_tokens_details", "cached_tokens"),
        tokens(usage, "output_tokens_details", "reasoning_tokens"),
        tokens(usage, "input_tokens_details", "cache_write_tokens"),
    )


def text_of(items: list[dict[str, Any]]) -> str:
    messages = (item.get("content") or () for item in items if item["type"] == "message")
    texts = ("".join(p.get("text") or p.get("refusal") or "" for p in parts) for parts in messages)
    return "\n\n".join(filter(None, texts))


def _reasoning_of(items: list[dict[str, Any]]) -> str:
    thoughts = (item for item in items if item["type"] == "reasoning")
    parts = (part for item in thoughts for part in item.get("summary") or item.get("content") or ())
    return "\n\n".join(part["text"] for part in parts if part.get("text"))
