"""The Chat Completions wire format, which nearly every server speaks."""

import re
from typing import Any

from msgspec.structs import replace

from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.model import Emit, Request
from ..contracts.tools import ToolSpec
from .chat_reply import ChatReply
from .failures import Failure
from .history import Turn
from .profiles import PROFILES
from .tool_menu import legal_name
from .wire import Wire

_REMEMBERED_SCHEMAS = 64
_ABOUT_REASONING = re.compile(r"reasoning_(content|details)|['\"`.\[]reasoning\b")


class ChatCompletions(Wire):
    path = "/chat/completions"
    reader = ChatReply
    # What this server has taught us by refusing it.
    _takes_stream_options = True
    _refused_schemas: tuple[dict[str, Any] | None, ...] = ()

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        refused = self._refused_schemas
        try:
            return await super().respond(request, emit)
        except ModelError:
            self._refused_schemas = refused  # so the schema was not the trouble
            raise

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
        match fields.get("tool_choice"):
            case {"function": {"name": str(name)}}:
                fields["tool_choice"] = {"type": "function", "function": {"name": legal_name(name)}}
        return fields

    def tool(self, tool: ToolSpec) -> dict[str, Any]:
        return tool.to_dict()

    def items(self, turn: Turn) -> list[Any]:
        first, *results = turn
        items = [self._assistant(first) if first.role == "assistant" else _entry(first)]
        named = self.profile.names_results
        items += [(result if named else replace(result, name=None)).to_dict() for result in results]
        # A tool message holds only text, and nothing may come between the results of a batch.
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

    def concede(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        """Ask again without what we added of our own accord. The user's options stay."""
        said, profile = failure.detail.lower(), self.profile
        about_schema = any(word in said for word in ("schema", "grammar", "_format"))
        if not (failure.fault == "bad_request" or (failure.status and about_schema)):
            return False
        if "stream_options" in fields and ("stream_options" in said or "_usage" in said):
            self._takes_stream_options = False
            del fields["stream_options"]
        elif "max_tokens" in fields and "'max_completion_tokens' instead" in said:
            self.profile = replace(profile, cap_field="max_completion_tokens")
            fields["max_completion_tokens"] = fields.pop("max_tokens")
        elif "thought_signature" in said and "missing" in said:  # Gemini behind a gateway
            self.profile = replace(profile, signature_filler=PROFILES["gemini"].signature_filler)
            return False
        elif _ABOUT_REASONING.search(said):
            if re.search("missing|passed back|required", said):
                filler = profile.reasoning_filler or " "
                self.profile = replace(profile, returns_reasoning=True, reasoning_filler=filler)
            else:
                self.profile = replace(profile, returns_reasoning=False)
            return False
        elif "text content blocks must" in said or "text field in the contentblock" in said:
            self.profile = replace(profile, null_content=True)
            return False
        elif "response_format" in fields and "response_format" not in request.options:
            self._refused_schemas = (request.schema, *self._refused_schemas[:_REMEMBERED_SCHEMAS])
            del fields["response_format"]
        else:
            return False
        return True


def _entry(message: Message) -> dict[str, Any]:
    entry = message.to_dict()
    if isinstance(entry["content"], list) and not message.content.strip():
        del entry["content"][0]  # an empty text part is refused
    return entry
