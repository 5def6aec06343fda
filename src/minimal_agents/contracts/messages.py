"""Messages, images, tool calls and replies, in a form that does not depend on the vendor."""

import base64
import json
import math
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from .errors import ConfigError
from .text import as_text

MAX_IMAGE_BYTES = 10 * 2**20
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
NOTICE = "notice"  # the `origin` of a message from background work, which has the user's role
BEFORE_REQUEST = "\n\nThe request:\n"  # separates recalled memory from the user's input


class Image(Struct, frozen=True):
    """A picture in a user's input or a tool's result, given by its URL."""

    url: str  # a `data:` URL, or an HTTP one that the provider fetches

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Make an image from the bytes of a PNG, JPEG, GIF or WebP file of up to 10 MiB."""
        kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
        kind = "webp" if data[:4] + data[8:12] == b"RIFFWEBP" else kind
        if not kind:
            raise ConfigError("An image must be a PNG, JPEG, GIF or WebP file.")
        if len(data) > MAX_IMAGE_BYTES:
            raise ConfigError(f"An image may have {MAX_IMAGE_BYTES >> 20} MiB at most; shrink it.")
        return cls(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")

    @property
    def inline(self) -> tuple[str, str] | None:
        """The media type and the base64 data, if the URL holds them."""
        head, mark, data = self.url.partition(";base64,")
        return (head.removeprefix("data:"), data) if mark and head.startswith("data:") else None

    @property
    def marker(self) -> str:
        """A short text that replaces the image where only text can be shown."""
        if inline := self.inline:
            return f"[image: {inline[0]}, {len(inline[1]) * 3 // 4 // 1024 + 1} KiB]"
        return f"[image: {self.url[:200]}]"


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A model's request to run a tool. The vendor chooses `id`, so two replies may share one."""

    id: str  # the provider's id for the call
    name: str  # the tool's name
    arguments: dict[str, Any] = {}  # the arguments, as JSON data
    fault: str = ""  # if the call cannot run, such as with broken JSON, the reason for the model
    raw: str = ""  # the text of the arguments, kept only when it could not be read
    opaque: Any = None  # the provider's own data, which is sent back only to that provider

    def to_dict(self) -> dict[str, Any]:
        """Return the call in the Chat Completions form, with its arguments as JSON text."""
        function = {"name": self.name, "arguments": as_text(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}

    @classmethod
    def read(cls, id: str, name: str, arguments: Any) -> Self:
        """Make a call from arguments that are a dict or JSON text. Broken text sets `fault`."""
        value, problem = arguments, "they are not an object"
        try:
            for _ in range(2):  # some servers encode the text twice
                if isinstance(value, str):
                    value = _read_json(value) if value.strip() else None
        except (ValueError, RecursionError) as error:
            problem = str(error)
        if _nests_past(value, MAX_NESTING):
            return cls(id, name, fault=f"The arguments nest more than {MAX_NESTING} levels deep.")
        if value is None or isinstance(value, Mapping):
            return cls(id, name, dict(value or {}))
        fault = f"The arguments are not one valid JSON object: {problem}."
        return cls(id, name, fault=fault, raw=str(arguments))

    @classmethod
    def from_dict(cls, call: Mapping[str, Any]) -> Self:
        """Read the Chat Completions form, or a flat `{"id", "name", "arguments"}`."""
        function = call.get("function", call)
        return cls.read(call.get("id") or "", function.get("name") or "", function.get("arguments"))


MAX_NESTING = 64


def _finite(number: str) -> float:
    if not math.isfinite(float(number)):
        raise ValueError(f"{number[:30]} is not a finite number")
    return float(number)


_read_json = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite).decode


def _nests_past(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_nests_past(child, depth - 1) for child in children)


def with_unique_ids(calls: Iterable[ToolCall]) -> list[ToolCall]:
    """Give each call of one reply a unique id, keeping the vendor's id where possible."""
    by_id: dict[str, ToolCall] = {}
    for call in calls:
        if not call.id or call.id in by_id:
            call = replace(call, id=f"call_{os.urandom(8).hex()}")
        by_id[call.id] = call
    return list(by_id.values())


class Message(Struct, frozen=True, omit_defaults=True):
    """One entry of a conversation."""

    role: str  # one of "system", "user", "assistant" and "tool"
    content: str  # the text
    name: str | None = None  # for a tool result, the tool's name
    tool_call_id: str | None = None  # for a tool result, the id of its call
    tool_calls: tuple[ToolCall, ...] = ()  # for an assistant message, the calls that it makes
    reasoning: str = ""  # for an assistant message, the model's reasoning
    origin: str = ""  # the endpoint and model that wrote it
    opaque: Any = None  # the provider's own data, which is sent back only to `origin`
    images: tuple[Image, ...] = ()  # the pictures in a user message or a tool result

    def to_dict(self) -> dict[str, Any]:
        """Return the message in the Chat Completions form."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.images and self.role == "user":
            pictures = ({"type": "image_url", "image_url": {"url": i.url}} for i in self.images)
            message["content"] = [{"type": "text", "text": self.content}, *pictures]
        if self.name:
            message["name"] = self.name
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message

    @classmethod
    def from_dict(cls, message: Mapping[str, Any]) -> Self:
        """Read a message in the Chat Completions form. A missing role raises `ConfigError`."""
        if not isinstance(message, Mapping) or "role" not in message:
            raise ConfigError(
                f'A message is a dict with "role" and "content", not {message!r:.80}.'
            )
        content = message.get("content") or ""
        parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
        images = tuple(Image(part["image_url"]["url"]) for part in parts if "image_url" in part)
        content = "\n".join(str(part["text"]) for part in parts if "text" in part)
        calls = tuple(
            call if isinstance(call, ToolCall) else ToolCall.from_dict(call)
            for call in message.get("tool_calls") or ()
        )
        name, call_id = message.get("name"), message.get("tool_call_id")
        return cls(message["role"], content, name, call_id, calls, images=images)


def as_message(message: Message | Mapping[str, Any]) -> Message:
    """Take a message as it is, or read it from a dict."""
    return message if isinstance(message, Message) else Message.from_dict(message)


class Usage(Struct, frozen=True, omit_defaults=True):
    """The tokens and the cost of a model call or of a whole run. Add two with `+`.

    `input_tokens` includes the cached tokens, and `output_tokens` includes the reasoning tokens.
    """

    input_tokens: int = 0  # all tokens of the requests
    output_tokens: int = 0  # all tokens of the replies
    cached_tokens: int = 0  # the input tokens that were read from the provider's cache
    reasoning_tokens: int = 0  # the output tokens that were spent on reasoning
    cache_write_tokens: int = 0  # the input tokens that were written to the provider's cache
    cost: float = 0.0  # the cost, in the currency of `AgentConfig.prices`

    @property
    def total_tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))


class LLMResponse(Struct, frozen=True, omit_defaults=True):
    """One whole reply of a model."""

    content: str = ""  # the text
    tool_calls: list[ToolCall] = []  # the tool calls that the model asks for
    reasoning: str = ""  # the model's reasoning, if the provider shows it
    usage: Usage = Usage()  # the tokens and the cost of this call
    stop: str = ""  # the server's reason for stopping. A reply cut at the token limit has "length"
    fault: str = ""  # if the reply is unusable, such as with a half-written call, the reason
    model: str = ""  # the exact version that answered
    # How the tools were offered: "native", "text", "constrained" or "reasoned".
    calling: str = "native"
    origin: str = ""  # the endpoint and model that wrote it
    opaque: Any = None  # the provider's own data, which is sent back only to `origin`
    warning: str = ""  # what was left out of the request because the server refused it
    # The input tokens of the request itself, if `usage` also counts further requests.
    _request_tokens: int = field(default=0, name="request_tokens")

    def to_message(self) -> Message:
        """Return the reply as the assistant message that joins the conversation."""
        return Message(
            "assistant",
            self.content,
            tool_calls=tuple(self.tool_calls),
            reasoning=self.reasoning,
            origin=self.origin,
            opaque=self.opaque,
        )


def request_tokens(reply: LLMResponse) -> int:
    """Return the size that the server reported for the request that got this reply."""
    return reply._request_tokens or reply.usage.input_tokens
