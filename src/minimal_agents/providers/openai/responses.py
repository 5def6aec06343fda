"""The OpenAI Responses wire format. The server stores nothing: the log is the only history."""

import re
from collections import defaultdict
from typing import Any

from ...contracts.errors import ModelFault
from ...contracts.messages import LLMResponse, Message, Usage
from ...contracts.model import ReasoningDelta, Request, TextDelta
from ...contracts.text import repair_surrogates
from ...contracts.tools import ToolSpec
from ..http.failures import Failure, classify
from ..reader import Reader, tokens
from ..repair.reply import finish_calls, read_call
from ..repair.request import Turn, legal_name
from ..wire import Wire
from ..wire_json import encode

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response")
_DELTAS: dict[str, type[TextDelta | ReasoningDelta] | None] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": TextDelta,
    "response.reasoning_text.delta": ReasoningDelta,
    "response.reasoning_summary_text.delta": ReasoningDelta,
    "response.function_call_arguments.delta": None,
}
_BAD_REASONING = re.compile(r"encrypted.content|item.*(reasoning|not found)|reasoning.*item")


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
                self._stream(delta, "\n\n" * follows_another + event["delta"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._stream(ReasoningDelta, "\n\n")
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
                self._stream(ReasoningDelta, _reasoning_of([item]))
                self._stream(TextDelta, _text_of([item]))
            items.append({name: value for name, value in item.items() if value is not None})
        return items

    def _unfinished(self, index: int) -> dict[str, Any]:
        item = self._begun.get(index, {"type": "message", "role": "assistant"})
        text = repair_surrogates("".join(self._pieces.get(index, ())))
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
            transient = re.search("^(None|server_error)$|rate_limit|timeout", code)
            fault: ModelFault = "server" if transient else "bad_request"
            raise classify(200, {"error": error}, otherwise=fault)
        reason = (response.get("incomplete_details") or {}).get("reason") or status
        if reason == "content_filter":
            raise Failure("moderation", "the reply ended with content_filter")
        items, usage = self._items(response.get("output") or []), _read_usage(response.get("usage"))
        uses = [item for item in items if item["type"] == "function_call"]
        at_cap = status == "incomplete" or self._is_at_cap(usage)
        calls = [read_call(u.get("call_id"), u.get("name"), u.get("arguments")) for u in uses]
        # Only a call's position is stored. Its arguments are added when it is sent back.
        kept = [{**item, "arguments": ""} if item in uses else item for item in items]
        return LLMResponse(
            repair_surrogates(_text_of(items)),
            finish_calls(calls, cut_off=at_cap and items[-1:] == uses[-1:]),
            repair_surrogates(_reasoning_of(items)),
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


def _text_of(items: list[dict[str, Any]]) -> str:
    messages = (item.get("content") or () for item in items if item["type"] == "message")
    texts = ("".join(p.get("text") or p.get("refusal") or "" for p in parts) for parts in messages)
    return "\n\n".join(filter(None, texts))


def _reasoning_of(items: list[dict[str, Any]]) -> str:
    thoughts = _reasoning_items(items)
    parts = (part for item in thoughts for part in item.get("summary") or item.get("content") or ())
    return "\n\n".join(part["text"] for part in parts if part.get("text"))


class Responses(Wire):
    """A model reached through OpenAI Responses."""

    path = "/responses"
    reader = ResponsesReply
    history_field = "input"
    # Learned from this server's refusals.
    _takes_include = True
    _refused_schema: dict[str, Any] | None = None
    _refused_reasoning: frozenset[int] = frozenset()

    def fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": self.name, "stream": True, "store": False}
        if self._takes_include:
            fields["include"] = ["reasoning.encrypted_content"]
        if request.schema and not request.tools and request.schema != self._refused_schema:
            wanted = {"name": "answer", "schema": request.schema, "strict": False}
            fields["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return _translated(fields | self.options(request))

    def tool(self, tool: ToolSpec) -> dict[str, Any]:
        # Strict mode would make every optional argument required.
        return {"type": "function", **tool.to_dict()["function"], "strict": False}

    def items(self, turn: Turn) -> list[Any]:
        first, *results = turn
        if first.role != "assistant":
            return [{"role": first.role, "content": _content(first)}]
        return self._assistant(first) + [
            {"type": "function_call_output", "call_id": r.tool_call_id, "output": _content(r)}
            for r in results
        ]

    def _assistant(self, message: Message) -> list[dict[str, Any]]:
        calls = [
            {"type": "function_call", "call_id": call.id, **call.to_dict()["function"]}
            for call in message.tool_calls
        ]
        kept = self._kept(message)
        places = sum(item["type"] == "function_call" for item in kept)
        unchanged = kept and (_text_of(kept), places) == (message.content, len(calls))
        if unchanged and all(map(self._can_return, _reasoning_items(kept))):
            while kept[-1]["type"] == "reasoning":  # refused without the item that it led to
                kept = kept[:-1]
            return [i | calls.pop(0) if i["type"] == "function_call" else i for i in kept]
        # Without ids, which would make the server look for the reasoning that went with them.
        reply = {"role": "assistant", "content": message.content}
        if phases := [item["phase"] for item in kept if "phase" in item]:
            reply["phase"] = phases[-1]
        return [reply, *calls] if message.content.strip() else calls

    def _kept(self, message: Message) -> list[dict[str, Any]]:
        ours = message.origin == self.origin and isinstance(message.opaque, dict)
        return message.opaque.get("items", []) if ours else []

    def _can_return(self, thought: dict[str, Any]) -> bool:
        whole = thought.get("encrypted_content") or thought.get("content")
        return bool(whole) and hash(encode(thought)) not in self._refused_reasoning

    def adapt_request(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        detail = failure.detail.lower()
        if failure.fault != "bad_request" and failure.status != 404:
            return False
        if "include" in fields and re.search(r"\binclude\b|encrypted content is not supp", detail):
            self._takes_include = False
            del fields["include"]
            return True
        if _BAD_REASONING.search(detail):
            thoughts = _reasoning_items([i for m in request.messages for i in self._kept(m)])
            sent = {hash(encode(thought)) for thought in thoughts if self._can_return(thought)}
            self._refused_reasoning |= sent
            for key in list(request.cache):  # the cached history holds that reasoning
                if isinstance(key, tuple) and key[:2] == (self.origin, self.path):
                    del request.cache[key]
            return bool(sent)
        if re.search("schema|format", detail) and request.schema:
            self._refused_schema, text = request.schema, fields.pop("text", None)
            if rest := self.fields(request).get("text"):
                fields["text"] = rest
            return bool(rest != text)
        return False


def _translated(fields: dict[str, Any]) -> dict[str, Any]:
    """Translate Chat Completions options. An option with no counterpart is sent unchanged."""
    fields.pop("stream_options", None)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in fields:
            fields["max_output_tokens"] = fields.pop(name)
    match fields.get("response_format"):
        case {"json_schema": dict(wanted)}:
            fields["response_format"] = {"type": "json_schema", **wanted}
    match fields.get("tool_choice"):
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            fields["tool_choice"] = {"type": "function", "name": legal_name(name)}
    for name, group, member in (
        ("reasoning_effort", "reasoning", "effort"),
        ("response_format", "text", "format"),
        ("verbosity", "text", "verbosity"),
    ):
        if name in fields:
            fields[group] = {member: fields.pop(name), **fields.get(group, {})}
    return fields


def _reasoning_items(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [item for item in items if item["type"] == "reasoning"]


def _content(message: Message) -> str | list[dict[str, Any]]:
    images = [{"type": "input_image", "image_url": i.url, "detail": "auto"} for i in message.images]
    text = [{"type": "input_text", "text": message.content}] if message.content.strip() else []
    return [*text, *images] if images else message.content
