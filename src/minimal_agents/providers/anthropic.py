"""The Anthropic Messages wire format, for Anthropic itself and for compatible gateways."""

import re
from typing import Any

from msgspec.structs import replace

from ..contracts.images import Image
from ..contracts.messages import LLMResponse, Message
from ..contracts.model import Emit, Request
from ..contracts.tools import ToolSpec
from .anthropic_fields import translated
from .anthropic_reply import AnthropicReply, text_of
from .anthropic_thinking import Bindings
from .failures import Failure
from .history import Turn, system_text
from .profiles import PROFILES, vendor_at
from .wire import Wire
from .wire_json import encode

_BAD_THINKING = re.compile(r"signature|thinking.*(modified|bound|invalid)|invalid.*thinking` block")


class AnthropicMessages(Wire):
    path = "/v1/messages"
    reader = AnthropicReply
    # What this server has taught us by refusing it.
    _takes_cache_markers = True
    _refused_schema: dict[str, Any] | None = None

    def headers(self) -> dict[str, str]:
        if vendor_at(self.endpoint.base_url) is PROFILES["anthropic"]:
            return {"anthropic-version": "2026-10-21", **self.endpoint.bearer}
        key = {"x-api-key": self.endpoint.key} if self.endpoint.key else {}
        return {"anthropic-version": "2023-06-01", **key, **self.endpoint.bearer}

    def fields(self, request: Request) -> dict[str, Any]:
        wanted = not request.tools and request.schema != self._refused_schema
        fields = translated(self.options(request), request.schema if wanted else None)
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
            for r in results
        ]
        said = {"role": "assistant", "content": self._assistant(first)}
        return [said, {"role": "user", "content": answers}] if answers else [said]

    def _assistant(self, message: Message) -> list[dict[str, Any]]:
        uses = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            for call in message.tool_calls
        ]
        kept = message.opaque.get("blocks", []) if isinstance(message.opaque, dict) else []
        places = sum(block["type"] == "tool_use" for block in kept)
        if kept and (text_of(kept), places) == (message.content, len(uses)):
            return [
                uses.pop(0) if block["type"] == "tool_use" else block
                for block in kept
                if block["type"] != "text" or block.get("text", "").strip()
            ]
        # The text was changed, as when a call was recovered from it. That may void a signature.
        filler = self.profile.reasoning_filler
        thinking = [block for block in kept if block["type"] == "thinking"]
        if filler is None:
            thinking = [block for block in thinking if not block.get("signature")]
        elif not thinking:
            thinking = [{"type": "thinking", "thinking": filler, "signature": ""}]
        return [*thinking, *_text(message.content), *uses]

    def history(self, request: Request) -> list[bytes]:
        """The cache marker is spliced into the last block, so that what is kept has none."""
        blocks, marker = super().history(request), self._marker(request)
        if not (marker and request.messages) or request.messages[-1].role == "assistant":
            return blocks
        ending = b',"cache_control":%b}]}' % encode(marker)
        return [*blocks[:-1], blocks[-1].removesuffix(b"}]}"), ending]

    def _marker(self, request: Request) -> Any:
        marker = self.options(request).get("cache_control", {"type": "ephemeral"})
        return self._takes_cache_markers and marker

    def _bindings(self, request: Request) -> Bindings:
        bindings: Bindings = request.memo.setdefault((self.origin, Bindings), Bindings(self.origin))
        return bindings

    async def _attempt(self, request: Request, fields: dict[str, Any], emit: Emit) -> LLMResponse:
        if self.profile.reasoning_filler is not None:  # this server wants all of its thinking back
            return await super()._attempt(request, fields, emit)
        setting = (self._menu(request).encoded, self.profile.images)
        messages, prefix = self._bindings(request).checked(setting, request.messages)
        reply = await super()._attempt(replace(request, messages=messages), fields, emit)
        return replace(reply, opaque=reply.opaque and {**reply.opaque, "prefix": prefix})

    def concede(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        said = failure.detail.lower()
        if failure.fault != "bad_request":
            return False
        if "cache_control" in said and self._marker(request):
            self._takes_cache_markers = False
            if "system" in fields:
                fields["system"] = self.fields(request)["system"]
        elif (
            re.search("passed back|reasoning_content is missing", said)
            and self.profile.reasoning_filler is None
        ):
            self.profile = replace(self.profile, reasoning_filler=" ")
        elif "expected `thinking`" in said and "thinking" in fields:
            del fields["thinking"]  # it cannot begin amid a turn that another model opened
        elif _BAD_THINKING.search(said):
            return self._bindings(request).refuse_all()
        elif re.search("schema|output_config|format", said) and request.schema:
            self._refused_schema, sent = request.schema, fields.pop("output_config", None)
            if rest := self.fields(request).get("output_config"):
                fields["output_config"] = rest
            return bool(rest != sent)
        else:
            return False
        return True


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text.strip() else []  # a blank one is refused


def _content(message: Message) -> list[dict[str, Any]]:
    return [*_text(message.content), *map(_image, message.images)] or _text("(empty)")


def _image(image: Image) -> dict[str, Any]:
    source = {"type": "url", "url": image.url}
    if inline := image.inline:
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "image", "source": source}
