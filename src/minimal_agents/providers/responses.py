"""The OpenAI Responses wire format. The server stores nothing: the log is the only history."""

import re
from typing import Any

from ..contracts.messages import Message
from ..contracts.model import Request
from ..contracts.tools import ToolSpec
from .failures import Failure
from .history import Turn
from .responses_reply import ResponsesReply, text_of
from .tool_menu import legal_name
from .wire import Wire
from .wire_json import encode

_BAD_REASONING = re.compile(r"encrypted.content|item.*(reasoning|not found)|reasoning.*item")


class Responses(Wire):
    path = "/responses"
    reader = ResponsesReply
    history_field = "input"
    # What this server has taught us by refusing it.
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
        unchanged = kept and (text_of(kept), places) == (message.content, len(calls))
        if unchanged and all(map(self._can_return, _thoughts(kept))):
            while kept[-1]["type"] == "reasoning":  # refused without the item that it led to
                kept = kept[:-1]
            return [i | calls.pop(0) if i["type"] == "function_call" else i for i in kept]
        # Without ids, which would make the server look for the reasoning that went with them.
        said = {"role": "assistant", "content": message.content}
        if phases := [item["phase"] for item in kept if "phase" in item]:
            said["phase"] = phases[-1]
        return [said, *calls] if message.content.strip() else calls

    def _kept(self, message: Message) -> list[dict[str, Any]]:
        ours = message.origin == self.origin and isinstance(message.opaque, dict)
        return message.opaque.get("items", []) if ours else []

    def _can_return(self, thought: dict[str, Any]) -> bool:
        whole = thought.get("encrypted_content") or thought.get("content")
        return bool(whole) and hash(encode(thought)) not in self._refused_reasoning

    def concede(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        said = failure.detail.lower()
        if failure.fault != "bad_request" and failure.status != 404:
            return False
        if "include" in fields and re.search(r"\binclude\b|encrypted content is not supp", said):
            self._takes_include = False
            del fields["include"]
        elif _BAD_REASONING.search(said):
            thoughts = (t for message in request.messages for t in _thoughts(self._kept(message)))
            sent = {hash(encode(thought)) for thought in thoughts if self._can_return(thought)}
            self._refused_reasoning |= sent
            self._forget_history(request)
            return bool(sent)
        elif re.search("schema|format", said) and request.schema:
            self._refused_schema, text = request.schema, fields.pop("text", None)
            if rest := self.fields(request).get("text"):
                fields["text"] = rest
            return bool(rest != text)
        else:
            return False
        return True

    def _forget_history(self, request: Request) -> None:
        for key in list(request.memo):
            if isinstance(key, tuple) and key[:2] == (self.origin, self.path):
                del request.memo[key]


def _translated(fields: dict[str, Any]) -> dict[str, Any]:
    """From Chat's options. One with no counterpart is left for the server to judge."""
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


def _thoughts(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [item for item in items if item["type"] == "reasoning"]


def _content(message: Message) -> str | list[dict[str, Any]]:
    images = [{"type": "input_image", "image_url": i.url, "detail": "auto"} for i in message.images]
    text = [{"type": "input_text", "text": message.content}] if message.content.strip() else []
    return [*text, *images] if images else message.content
