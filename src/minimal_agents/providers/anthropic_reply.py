"""Read one Anthropic Messages reply, streamed or whole."""

from collections import defaultdict
from typing import Any

from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import ReasoningDelta, TextDelta
from .call_assembly import as_ended, read_call
from .failures import Failure
from .reader import Reader, tokens
from .wire_json import decode, whole_characters

_STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")
_FAULTS = {
    "pause_turn": "Your turn was paused. Continue it.",
    "schema_enforcement_failed": "Your reply did not match its schema. Write it again.",
}


class AnthropicReply(Reader):
    def _begin(self) -> None:
        self._blocks: list[dict[str, Any]] = []
        self._places: dict[int | None, int] = {}  # gateways leave an index out, or use it again
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}

    def _read(self, kind: str, event: dict[str, Any]) -> None:
        if kind in ("message_start", "message"):
            self._note(message := event.get("message", event), message)
            for index, block in enumerate(message.get("content") or ()):
                self._open(index, block)
        elif kind == "content_block_start":
            self._open(event.get("index"), event["content_block"])
        elif kind == "content_block_delta":
            self._extend(event.get("index"), event["delta"])
        elif kind == "message_delta":
            self._note(event.get("delta") or {}, event)
        if kind in ("message_stop", "message"):
            self.finished = self.closed = True

    def _note(self, fields: dict[str, Any], counted: dict[str, Any]) -> None:
        self._message |= {name: value for name, value in fields.items() if value}
        # Counts are running totals, and a later event may leave some null or zero.
        self._usage |= {name: n for name, n in (counted.get("usage") or {}).items() if n}
        self.finished = "stop_reason" in self._message

    def _open(self, index: int | None, block: dict[str, Any]) -> None:
        self._places[index] = self._places[None] = len(self._blocks)
        self._blocks.append({"type": "", **{k: v for k, v in block.items() if v is not None}})
        self._extend(index, block)

    def _extend(self, index: int | None, delta: dict[str, Any]) -> None:
        if (place := self._places.get(index)) is None:
            raise Failure("cut", "the start of a block was lost")
        self.progress += 1
        for field in _STREAMED_FIELDS:
            if (piece := delta.get(field)) and isinstance(piece, str):
                self._pieces[place, field].append(piece)
        self._show(ReasoningDelta, delta.get("thinking"))
        if self._blocks[place]["type"] == "text":
            self._show(TextDelta, delta.get("text"))

    def _whole_blocks(self) -> list[dict[str, Any]]:
        for (place, field), pieces in self._pieces.items():
            block, text = self._blocks[place], whole_characters("".join(pieces))
            if field != "partial_json":
                block[field] = text
            else:
                block["input"] = text if block["type"] == "tool_use" else decode(text) or {}
        return self._blocks

    def _conclude(self) -> LLMResponse:
        stop, blocks = str(self._message.get("stop_reason", "")), self._whole_blocks()
        if stop == "refusal":  # a classifier stopped it, so what came before is no answer
            why = self._message.get("stop_details", {}).get("explanation")
            raise Failure("moderation", why or "the reply ended with refusal")
        if stop == "model_context_window_exceeded":
            raise Failure("overflow", stop)
        uses = [b for b in blocks if b["type"] == "tool_use" and stop not in _FAULTS]
        usage = _read_usage(self._usage)
        at_cap = stop == "max_tokens" or self._is_at_cap(usage)
        calls = [read_call(use.get("id"), use.get("name"), use.get("input")) for use in uses]
        calls = as_ended(calls, cut_off=at_cap and blocks[-1:] == uses[-1:])
        if not stop and calls and calls[-1].raw:
            raise Failure("cut", "the stream ended inside a tool call")
        # A call's place is kept, and is filled from the message when it is sent back.
        kept = [{"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks]
        plain = all(block["type"] in ("text", "tool_use") for block in blocks)
        return LLMResponse(
            text_of(blocks),
            calls,
            "\n\n".join(block["thinking"] for block in blocks if block.get("thinking")),
            usage,
            stop="length" if at_cap else stop,
            fault=_FAULTS.get(stop, ""),
            model=str(self._message.get("model", "")),
            opaque=None if plain else {"blocks": kept},
        )


def text_of(blocks: list[dict[str, Any]]) -> str:
    return "".join(block.get("text", "") for block in blocks if block["type"] == "text")


def _read_usage(usage: dict[str, Any]) -> Usage:
    read = tokens(usage, "cache_read_input_tokens")
    written = tokens(usage, "cache_creation_input_tokens")
    return Usage(
        tokens(usage, "input_tokens") + read + written,
        tokens(usage, "output_tokens"),
        read,
        tokens(usage, "output_tokens_details", "thinking_tokens"),
        written,
    )
