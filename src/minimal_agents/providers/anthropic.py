"""The Anthropic Messages wire format, for Anthropic itself and for compatible gateways."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from ..contracts.messages import Image, LLMResponse, Message, Usage
from ..contracts.model import Emit, ReasoningDelta, Request, TextDelta
from ..contracts.text import repair_surrogates
from ..contracts.tools import ToolSpec
from .http.failures import Failure
from .profiles import PROFILES, vendor_at
from .reader import Reader, tokens
from .repair.reply import finish_calls, read_call
from .repair.request import Turn, legal_name, system_text
from .wire import Wire
from .wire_json import decode, encode

_STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")
_FAULTS = {
    "pause_turn": "Your turn was paused. Continue it.",
    "schema_enforcement_failed": "Your reply did not match its schema. Write it again.",
}
_MISSING_THINKING = re.compile("passed back|reasoning_content is missing")
_BAD_THINKING = re.compile(r"signature|thinking.*(modified|bound|invalid)|invalid.*thinking` block")
_FAILED_RESULT = re.compile(r'\{"status": ?"error"')  # as `ToolResponse.to_message` writes it
_OUTPUT_CAP = 16_384  # the format requires one
_ENFORCED = ("type", "enum", "const", "required", "description", "$ref")


class AnthropicReply(Reader):
    def _begin(self) -> None:
        self._blocks: list[dict[str, Any]] = []
        self._places: dict[int | None, int] = {}  # gateways leave an index out, or use it again
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}

    def _read(self, kind: str, event: dict[str, Any]) -> None:
        if kind in ("message_start", "message"):
            self._update_message(message := event.get("message", event), message)
            for index, block in enumerate(message.get("content") or ()):
                self._open(index, block)
        elif kind == "content_block_start":
            self._open(event.get("index"), event["content_block"])
        elif kind == "content_block_delta":
            self._extend(event.get("index"), event["delta"])
        elif kind == "message_delta":
            self._update_message(event.get("delta") or {}, event)
        if kind in ("message_stop", "message"):
            self.finished = self.closed = True

    def _update_message(self, fields: dict[str, Any], counted: dict[str, Any]) -> None:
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
        self._stream(ReasoningDelta, delta.get("thinking"))
        if self._blocks[place]["type"] == "text":
            self._stream(TextDelta, delta.get("text"))

    def _whole_blocks(self) -> list[dict[str, Any]]:
        for (place, field), pieces in self._pieces.items():
            block, text = self._blocks[place], repair_surrogates("".join(pieces))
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
        calls = finish_calls(calls, cut_off=at_cap and blocks[-1:] == uses[-1:])
        if not stop and calls and calls[-1].raw:
            raise Failure("cut", "the stream ended inside a tool call")
        # Only a call's position is stored. The call is added when the message is sent back.
        kept = [{"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks]
        plain = all(block["type"] in ("text", "tool_use") for block in blocks)
        return LLMResponse(
            _text_of(blocks),
            calls,
            "\n\n".join(block["thinking"] for block in blocks if block.get("thinking")),
            usage,
            stop="length" if at_cap else stop,
            fault=_FAULTS.get(stop, ""),
            model=str(self._message.get("model", "")),
            opaque=None if plain else {"blocks": kept},
        )


def _text_of(blocks: list[dict[str, Any]]) -> str:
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


class _ThinkingSignatures:
    """Finds stale signed thinking, which is valid only after the messages that it followed.

    Each reply stores a checksum of the tools and messages before it.
    """

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._refused: set[int] = set()
        self._setting: tuple[bytes, bool] | None = None
        self._seen: list[Message] = []
        self._sent: list[Message] = []
        self._prefix = 0

    def checked(
        self, setting: tuple[bytes, bool], messages: Sequence[Message]
    ) -> tuple[list[Message], int]:
        """Return the messages without stale thinking, and their checksum.

        `setting` is the encoded tools, and whether images are sent.
        """
        if setting != self._setting or self._seen != list(messages[: len(self._seen)]):
            self._setting, self._seen, self._sent, self._prefix = setting, [], [], crc32(*setting)
        for message in messages[len(self._seen) :]:
            self._seen.append(message)
            if self._is_signed(message) and not self._is_valid(message):
                message = replace(message, opaque=None)
            self._sent.append(message)
            self._prefix = crc32(encode(message), self._prefix)
        return list(self._sent), self._prefix

    def refuse_all(self) -> bool:
        """Stop sending the signed thinking so far, and return whether there was any."""
        signed = {_fingerprint(message) for message in self._sent if self._is_signed(message)}
        self._refused |= signed
        self._setting = None
        return bool(signed)

    def _is_valid(self, message: Message) -> bool:
        refused = self._refused and _fingerprint(message) in self._refused
        return not refused and message.opaque.get("prefix") == self._prefix

    def _is_signed(self, message: Message) -> bool:
        ours = message.origin == self._origin and isinstance(message.opaque, dict)
        blocks = message.opaque.get("blocks", ()) if ours else ()
        return any(b.get("signature") or b["type"] == "redacted_thinking" for b in blocks)


def _fingerprint(message: Message) -> int:
    return hash(encode(message.opaque))


class AnthropicMessages(Wire):
    """A model reached through Anthropic Messages."""

    path = "/v1/messages"
    reader = AnthropicReply
    # Learned from this server's refusals.
    _takes_cache_markers = True
    _refused_schema: dict[str, Any] | None = None

    def headers(self) -> dict[str, str]:
        if vendor_at(self.endpoint.base_url) is PROFILES["anthropic"]:
            return {"anthropic-version": "2026-10-21", **self.endpoint.bearer}
        key = {"x-api-key": self.endpoint.key} if self.endpoint.key else {}
        return {"anthropic-version": "2023-06-01", **key, **self.endpoint.bearer}

    def fields(self, request: Request) -> dict[str, Any]:
        wanted = not request.tools and request.schema != self._refused_schema
        options = self.options(request)
        if self.profile.always_thinks and options.get("reasoning_effort") == "none":
            options["reasoning_effort"] = "low"
        fields = _translated(options, request.schema if wanted else None)
        if system := _text(system_text(request.messages)):
            marker = self._marker(request)
            fields["system"] = [system[0] | ({"cache_control": marker} if marker else {})]
        return {"model": self.name, "stream": True, **fields}

    def tool(self, tool: ToolSpec) -> dict[str, Any]:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def items(self, turn: Turn) -> list[Any]:
        first, *results = turn
        if first.role == "system":
            return []
        if first.role != "assistant":
            return [{"role": "user", "content": _content(first)}]
        answers = [
            {"type": "tool_result", "tool_use_id": r.tool_call_id, "content": _content(r)}
            | ({"is_error": True} if _FAILED_RESULT.match(r.content) else {})
            for r in results
        ]
        reply = {"role": "assistant", "content": self._assistant(first)}
        return [reply, {"role": "user", "content": answers}] if answers else [reply]

    def _assistant(self, message: Message) -> list[dict[str, Any]]:
        uses = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            for call in message.tool_calls
        ]
        kept = message.opaque.get("blocks", []) if isinstance(message.opaque, dict) else []
        places = sum(block["type"] == "tool_use" for block in kept)
        if kept and (_text_of(kept), places) == (message.content, len(uses)):
            return [
                uses.pop(0) if block["type"] == "tool_use" else block
                for block in kept
                if block["type"] != "text" or block.get("text", "").strip()
            ]
        # The text was changed, as when a call was recovered from it. That may break a signature.
        filler = self.profile.reasoning_filler
        thinking = [block for block in kept if block["type"] == "thinking"]
        if filler is None:
            thinking = [block for block in thinking if not block.get("signature")]
        elif not thinking:
            thinking = [{"type": "thinking", "thinking": filler, "signature": ""}]
        return [*thinking, *_text(message.content), *uses]

    def history(self, request: Request) -> list[bytes]:
        """Add the cache marker to the last block here, so that the cached encoding has none."""
        blocks, marker = super().history(request), self._marker(request)
        if not (marker and request.messages) or request.messages[-1].role == "assistant":
            return blocks
        ending = b',"cache_control":%b}]}' % encode(marker)
        return [*blocks[:-1], blocks[-1].removesuffix(b"}]}"), ending]

    def _marker(self, request: Request) -> Any:
        marker = self.options(request).get("cache_control", {"type": "ephemeral"})
        return self._takes_cache_markers and marker

    def _signatures(self, request: Request) -> _ThinkingSignatures:
        signatures: _ThinkingSignatures = request.cache.setdefault(
            (self.origin, _ThinkingSignatures), _ThinkingSignatures(self.origin)
        )
        return signatures

    async def _attempt(self, request: Request, fields: dict[str, Any], emit: Emit) -> LLMResponse:
        if self.profile.reasoning_filler is not None:  # this server requires all thinking back
            return await super()._attempt(request, fields, emit)
        setting = (self._encoded_tools(request).encoded, self.profile.images)
        messages, prefix = self._signatures(request).checked(setting, request.messages)
        reply = await super()._attempt(replace(request, messages=messages), fields, emit)
        return replace(reply, opaque=reply.opaque and {**reply.opaque, "prefix": prefix})

    def adapt_request(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        detail = failure.detail.lower()
        if failure.fault != "bad_request":
            return False
        if "cache_control" in detail and self._marker(request):
            self._takes_cache_markers = False
            if "system" in fields:
                fields["system"] = self.fields(request)["system"]
        elif re.search("thinking.*disabled", detail) and self._disabled_thinking(request, fields):
            self.profile = replace(self.profile, always_thinks=True)
            del fields["thinking"]
            fields["output_config"] = self.fields(request)["output_config"]
        elif _MISSING_THINKING.search(detail) and self.profile.reasoning_filler is None:
            self.profile = replace(self.profile, reasoning_filler=" ")
        elif "expected `thinking`" in detail and "thinking" in fields:
            del fields["thinking"]  # it cannot start in a turn that another model began
        elif _BAD_THINKING.search(detail):
            return self._signatures(request).refuse_all()
        elif re.search("schema|output_config|format", detail) and request.schema:
            self._refused_schema, sent = request.schema, fields.pop("output_config", None)
            if rest := self.fields(request).get("output_config"):
                fields["output_config"] = rest
            return bool(rest != sent)
        else:
            return False
        return True

    def _disabled_thinking(self, request: Request, fields: dict[str, Any]) -> bool:
        """Check whether the `thinking` field is our translation of `reasoning_effort="none"`."""
        return "thinking" in fields and "thinking" not in self.options(request)


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text.strip() else []  # a blank one is refused


def _content(message: Message) -> list[dict[str, Any]]:
    return [*_text(message.content), *map(_image, message.images)] or _text("(empty)")


def _image(image: Image) -> dict[str, Any]:
    source = {"type": "url", "url": image.url}
    if inline := image.inline:
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "image", "source": source}


def _translated(options: dict[str, Any], schema: dict[str, Any] | None) -> dict[str, Any]:
    """Translate Chat Completions options. An option with no counterpart is sent unchanged."""
    fields = {k: v for k, v in options.items() if k not in ("cache_control", "stream_options")}
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
    caps = [fields.pop(name, None) for name in ("max_completion_tokens", "max_output_tokens")]
    fields.setdefault("max_tokens", caps[0] or caps[1] or _OUTPUT_CAP + budget)
    if budget and fields["max_tokens"] <= budget:  # the cap includes the budget, so must exceed it
        fields["max_tokens"] += budget
    if stop := fields.pop("stop", None):
        fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := fields.pop("user", None):
        fields["metadata"] = {"user_id": user}
    if choice := _tool_choice(fields.get("tool_choice"), fields.pop("parallel_tool_calls", True)):
        fields["tool_choice"] = choice
    output = {}
    if (effort := fields.pop("reasoning_effort", None)) == "none":
        fields.setdefault("thinking", {"type": "disabled"})
    elif effort:
        output["effort"] = "low" if effort == "minimal" else effort
    match fields.pop("response_format", None):
        case {"json_schema": {"schema": dict(given)}}:
            schema = given
    with suppress(ValueError):  # then the prompt alone states the schema
        if schema:
            output["format"] = {"type": "json_schema", "schema": _strict_schema(schema)}
    if output:
        fields["output_config"] = output | fields.get("output_config", {})
    return fields


def _tool_choice(choice: Any, parallel: bool) -> Any:
    match choice:
        case "none":
            return {"type": "none"}
        case str():
            choice = {"type": "any" if choice == "required" else choice}
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            choice = {"type": "tool", "name": legal_name(name)}
    if parallel:
        return choice
    return {"type": "auto", **(choice or {}), "disable_parallel_tool_use": True}


def _strict_schema(schema: Any) -> dict[str, Any]:
    """Return the part of a schema that the server enforces. Raise for an object with free keys."""
    if not isinstance(schema, dict) or schema.get("additionalProperties"):
        raise ValueError
    closed = {key: schema[key] for key in _ENFORCED if key in schema}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions"):
            closed[key] = {name: _strict_schema(child) for name, child in value.items()}
        elif key in ("anyOf", "oneOf", "allOf"):
            closed[key.replace("one", "any")] = [_strict_schema(child) for child in value]
        elif key == "items":
            closed[key] = _strict_schema(value)
    if "properties" in closed:
        closed["additionalProperties"] = False
    elif not closed.keys() - {"description"} or "object" in closed.get("type", ()):
        raise ValueError
    return closed
