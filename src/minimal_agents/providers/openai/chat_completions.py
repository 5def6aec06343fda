"""The Chat Completions wire format, which nearly every server accepts."""

import re
from typing import Any

from msgspec.structs import replace

from ...contracts.errors import ModelError
from ...contracts.messages import LLMResponse, Message, Usage
from ...contracts.model import Emit, ReasoningDelta, Request, Retrying, TextDelta
from ...contracts.text import repair_surrogates
from ...contracts.tools import ToolSpec
from ..http.failures import Failure, classify
from ..profiles import PROFILES
from ..reader import Reader
from ..repair.reply import CallAssembly
from ..repair.request import RESULTS_SEEN, Turn, legal_name, with_calls_as_text, with_one_call_each
from ..wire import Wire
from .responses import Responses

_AT_OUTPUT_CAP = ("length", "max_tokens", "max_output_tokens", "model_length")
_SERVER_FAILED = ("error", "network_error", "abort", "insufficient_system_resource")
_FILTERED = ("content_filter", "sensitive", "safety", "prohibited_content", "recitation", "spii")
_BAD_CALL = ("function_call_filter", "malformed_function_call", "unexpected_tool_call")
_CALL_AGAIN = "Your tool call was malformed, so nothing ran. Make it again, with valid JSON."
_NEEDS_RESPONSES = re.compile(r"v1/responses|responses api", re.IGNORECASE)
_REMEMBERED_SCHEMAS = 64
_ABOUT_REASONING = re.compile(r"reasoning_(content|details)|['\"`.\[]reasoning\b")


class ChatReply(Reader):
    """Reads one Chat Completions reply. Every field is optional."""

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
                self._add_reasoning(thought)
                break
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        if text := delta.get("content") or delta.get("refusal"):
            if isinstance(text, list):
                for thought in (piece for part in text for piece in part.get("thinking") or ()):
                    self._add_reasoning(thought if isinstance(thought, str) else thought["text"])
                text = "".join(part.get("text") or "" for part in text)
            self._stream(TextDelta, text)
            self._text.append(text)
        for position, entry in enumerate(delta.get("tool_calls") or ()):
            numbered = entry if choice.get("delta") else {**entry, "index": position}
            self.progress += self._calls.add(numbered)
        self._usage = dict(choice.get("usage") or self._usage)  # where Moonshot puts it
        if (stop := choice.get("finish_reason")) and stop != "null":
            self._stop, self.finished = str(stop), True

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter streams a signed block in fragments, and expects it back whole."""
        self.progress += 1
        kind, index = detail.get("type"), detail.get("index")
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(kind))
        if field and detail.get(field) and not self._reasoning_field:
            self._add_reasoning(detail[field])
        same = (d for d in self._details[::-1] if (d.get("type"), d.get("index")) == (kind, index))
        block = next(same, None)
        if not field or block is None or (block.get("signature") and detail.get(field)):
            self._details.append(dict(detail))
        else:
            text = (block.get(field) or "") + (detail.get(field) or "")
            block.update({key: value for key, value in detail.items() if value}, **{field: text})

    def _add_reasoning(self, thought: str) -> None:
        self._stream(ReasoningDelta, thought)
        self._reasoning.append(thought)

    def _conclude(self) -> LLMResponse:
        stop = self._stop.partition(":")[0].strip().lower()  # a detail may follow the colon
        if stop in _SERVER_FAILED:
            raise Failure("server", f"the reply ended with {self._stop}")
        if stop in _FILTERED:
            raise Failure("moderation", f"the reply ended with {self._stop}")
        if stop == "model_context_window_exceeded":
            raise Failure("overflow", stop)
        usage = read_usage(self._usage)
        cut_off = stop in _AT_OUTPUT_CAP or self._is_at_cap(usage)
        calls = self._calls.calls(cut_off)
        if not (stop or cut_off) and calls and calls[-1].raw:
            raise Failure("cut", "the stream ended inside a tool call")
        kept = {"reasoning_field": self._reasoning_field, "reasoning_details": self._details}
        return LLMResponse(
            repair_surrogates("".join(self._text)),
            calls,
            repair_surrogates("".join(self._reasoning)),
            usage,
            stop="length" if cut_off else self._stop,
            fault=_CALL_AGAIN if stop in _BAD_CALL else "",
            model=self._model,
            opaque={name: value for name, value in kept.items() if value} or None,
        )


def read_usage(usage: dict[str, Any]) -> Usage:
    """Read token counts under the Chat Completions names or the names of `Usage`."""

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


class ChatCompletions(Wire):
    """A model reached through Chat Completions."""

    path = "/chat/completions"
    reader = ChatReply
    # Learned from this server's refusals.
    _takes_stream_options = True
    _refused_schemas: tuple[dict[str, Any] | None, ...] = ()
    _responses: Responses | None = None

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        if self._responses:
            return await self._responses.respond(request, emit)
        refused = self._refused_schemas
        try:
            return await super().respond(request, emit)
        except ModelError as error:
            self._refused_schemas = refused  # the schema was not the cause
            if not _NEEDS_RESPONSES.search(str(error)):
                raise
            return await self._switch_to_responses(request, emit, error)

    async def _switch_to_responses(
        self, request: Request, emit: Emit, refusal: ModelError
    ) -> LLMResponse:
        """Use the format that a refusal names, from now on if it works."""
        emit(Retrying(f"{self.name} needs the Responses format."))
        url = self.endpoint.base_url.replace(self.path, "")
        responses = Responses(
            self.name, url, self.endpoint.key, profile=self.profile, retry_policy=self._retry_policy
        )
        try:
            reply = await responses.respond(request, emit)
        except ModelError as error:
            if error.fault != "unreachable":
                raise
            problem = f"{refusal} It has no Responses endpoint either; use a base URL that has one."
            raise ModelError(problem, "bad_request") from None
        self._responses = responses
        return reply

    def fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": self.name, "stream": True}
        if self._takes_stream_options and request.options.get("stream") is not False:
            fields["stream_options"] = {"include_usage": True}
        # A schema beside tools would stop a grammar-bound server from calling them.
        if request.schema and not request.tools and request.schema not in self._refused_schemas:
            wanted = {"name": "answer", "schema": request.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": wanted}
        for name, value in self.options(request).items():
            fields[self.profile.cap_field if name == "max_tokens" else name] = value
        if fields.get("cache_control") is False:
            del fields["cache_control"]
        match fields.get("tool_choice"):
            case {"function": {"name": str(name)}}:
                fields["tool_choice"] = {"type": "function", "function": {"name": legal_name(name)}}
        return fields

    def tool(self, tool: ToolSpec) -> dict[str, Any]:
        return tool.to_dict()

    def items(self, turn: Turn) -> list[Any]:
        turns = [turn]
        if turn[0].tool_calls and self._info.drops_calls:
            turns = with_calls_as_text(turn)
        elif turn[0].tool_calls and self._info.one_call:
            turns = with_one_call_each(turn)
        return [item for part in turns for item in self._entries(part)]

    def _entries(self, turn: Turn) -> list[Any]:
        first, *results = turn
        items = [self._assistant(first) if first.role == "assistant" else _entry(first)]
        named = self.profile.names_results
        items += [(result if named else replace(result, name=None)).to_dict() for result in results]
        # A tool message holds only text, and nothing may come between the results of a batch.
        if self.profile.answers_results and any(result.images for result in results):
            items.append(RESULTS_SEEN.to_dict())
        for result in results:
            if result.images:
                caption = f"The images from {result.name} ({result.tool_call_id}):"
                items.append(_entry(Message("user", caption, images=result.images)))
        return items

    def _assistant(self, message: Message) -> dict[str, Any]:
        entry, profile = message.to_dict(), self.profile
        if profile.returns_reasoning:
            kept = message.opaque if isinstance(message.opaque, dict) else {}
            if details := kept.get("reasoning_details"):
                entry["reasoning_details"] = details
            elif field := kept.get("reasoning_field"):
                entry[field] = message.reasoning
            elif profile.reasoning_filler is not None:
                entry["reasoning_content"] = profile.reasoning_filler
        if calls := entry.get("tool_calls"):
            for sent, call in zip(calls, message.tool_calls, strict=True):
                sent.update(call.opaque or {})
            if profile.signature_filler and not any(call.opaque for call in message.tool_calls):
                signature = {"thought_signature": profile.signature_filler}
                calls[0]["extra_content"] = {"google": signature}
            if not message.content.strip():
                entry["content"] = None if profile.null_content else ""
        return entry

    def adapt_request(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        """Remove or rename a refused field that we added. The user's options are never dropped."""
        detail, profile = failure.detail.lower(), self.profile
        about_schema = any(word in detail for word in ("schema", "grammar", "_format"))
        if not (failure.fault == "bad_request" or (failure.status and about_schema)):
            return False
        if "stream_options" in fields and ("stream_options" in detail or "_usage" in detail):
            self._takes_stream_options = False
            del fields["stream_options"]
            return True
        if "max_tokens" in fields and "'max_completion_tokens' instead" in detail:
            self.profile = replace(profile, cap_field="max_completion_tokens")
            fields["max_completion_tokens"] = fields.pop("max_tokens")
            return True
        if "thought_signature" in detail and "missing" in detail:  # Gemini behind a gateway
            self.profile = replace(profile, signature_filler=PROFILES["gemini"].signature_filler)
        elif "after role 'tool'" in detail:
            self.profile = replace(profile, answers_results=True)
        elif re.search(r"call.id.*length of 9", detail):
            self.profile = replace(profile, short_ids=True)
        elif _ABOUT_REASONING.search(detail):
            if re.search("missing|passed back|required", detail):
                filler = profile.reasoning_filler or " "
                self.profile = replace(profile, returns_reasoning=True, reasoning_filler=filler)
            else:
                self.profile = replace(profile, returns_reasoning=False)
        elif "text content blocks must" in detail or "text field in the contentblock" in detail:
            self.profile = replace(profile, null_content=True)
        elif "response_format" in fields and "response_format" not in request.options:
            self._refused_schemas = (request.schema, *self._refused_schemas[:_REMEMBERED_SCHEMAS])
            del fields["response_format"]
            return True
        return False  # a changed profile is retried anyway


def _entry(message: Message) -> dict[str, Any]:
    entry = message.to_dict()
    if isinstance(entry["content"], list) and not message.content.strip():
        del entry["content"][0]  # an empty text part is refused
    return entry
