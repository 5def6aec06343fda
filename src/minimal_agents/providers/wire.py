"""The base class of the wire formats, which sends requests and retries them."""

import asyncio
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from ..contracts.errors import ModelError
from ..contracts.messages import Image, LLMResponse
from ..contracts.model import Emit, Request, Retrying
from ..contracts.tools import ToolSpec
from .http.endpoint import Endpoint
from .http.failures import (
    Failure,
    RetryPolicy,
    explain,
    output_cap_affordable,
    output_cap_named,
    output_cap_that_fits,
    summarise,
    window_named,
)
from .http.server_info import ServerInfo, fetch_server_info
from .profiles import Profile
from .reader import Reader
from .repair.reply import recover_calls
from .repair.request import EncodedHistory, Turn, legal_name, simplified
from .wire_json import encode

_CAP_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_ABOUT_IMAGES = re.compile(r"image|vision|multi-?modal|mmproj|content.{0,30}string|图片")
_ABOUT_SCHEMAS = re.compile(r"schema|grammar|conflicting keywords|function_?declarations")
_REFUSALS = ("bad_request", "overflow", "quota", "server", "unreachable")
_MAX_ADAPTATIONS = 8
_MAX_PROBES = 3
_MAX_CHARACTERS_PER_TOKEN = 6


class _EncodedTools(NamedTuple):
    tools: Sequence[ToolSpec]
    offered: Sequence[ToolSpec]  # the same tools with legal names
    real_names: dict[str, str]
    encoded: bytes


class Wire(ABC):
    """A model behind HTTP. A subclass encodes requests, and adapts those that a server refuses."""

    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    history_field: ClassVar[str] = "messages"

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key: str | None = None,
        *,
        profile: Profile | None = None,
        retry_policy: RetryPolicy | None = None,
        info: ServerInfo | None = None,
    ) -> None:
        self.name = model
        self.endpoint = Endpoint(base_url, api_key)
        self.profile = profile or Profile()  # updated when the server refuses something
        self.origin = f"{self.endpoint.shown} {model}"
        self._retry_policy = retry_policy or msgspec.convert(self.profile.timeouts, RetryPolicy)
        self._checked = self._refuses_tools = False
        self._output_cap: int | None = None
        self._info, self._probes = info or ServerInfo(), 0
        self._may_probe = bool(self.profile.server) and info is None

    @property
    def self_hosted(self) -> bool:
        """Whether the server is of a kind that users run themselves."""
        return bool(self.profile.server)

    def headers(self) -> dict[str, str]:
        return self.endpoint.bearer

    @abstractmethod
    def fields(self, request: Request) -> dict[str, Any]:
        """Return the request body without the tools and the history."""

    @abstractmethod
    def tool(self, tool: ToolSpec) -> dict[str, Any]:
        """Return one entry of `tools`. The name is already legal and the schema simplified."""

    @abstractmethod
    def items(self, turn: Turn) -> list[Any]:
        """Return the history entries for one repaired turn. The result is cached.

        Only the first turn can be a system message. Names and ids are legal, other origins'
        reasoning and opaque data are gone, and images are left only if the model takes them.
        """

    @abstractmethod
    def adapt_request(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        """Change `fields` after a refusal, and return whether to retry. A new `profile` retries."""

    def options(self, request: Request) -> dict[str, Any]:
        """Return the user's model options, with `extra_body` merged in."""
        options = {**self._info.options, **self.profile.options, **request.options}
        options |= options.get("extra_body") or {}
        left_out = ["extra_body", self.history_field, "tools"]
        if not request.tools:
            left_out += ["tool_choice", "parallel_tool_calls"]
        if self.profile.max_tokens and not any(map(options.get, _CAP_FIELDS)):
            options["max_tokens"] = self.profile.max_tokens
        return {k: value for k, value in options.items() if value is not None and k not in left_out}

    def history(self, request: Request) -> list[bytes]:
        """Return the encoded items of the history's JSON array, in blocks."""
        style = self.profile, self._refused_images(request)
        history: EncodedHistory | None = request.cache.get(key := (self.origin, self.path))
        if history is None or (history.profile, history.refused) != style:
            history = request.cache[key] = EncodedHistory(self.items, self.origin, *style)
        return history.blocks(request.messages)

    async def window(self) -> int | None:
        """Return the context window in tokens, from the profile or the server, if it is known."""
        return self.profile.window or (await self._server_info()).window

    async def shows_tools(self) -> bool | None:
        """Return whether the model is shown tools and its own calls, if that is known."""
        if self._refuses_tools:
            return False
        return True if self.profile.key_variables else (await self._server_info()).shows_tools

    async def size(self) -> int:
        """Return the model's number of parameters, or 0 if the server does not say."""
        return (await self._server_info()).size

    async def _server_info(self) -> ServerInfo:
        if self._may_probe:
            info = await fetch_server_info(self.profile.server, self.endpoint, self.name)
            self._info = self._info if info == ServerInfo() else info  # a busy server says nothing
            self._may_probe, self._probes = False, self._probes + 1
        return self._info

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        if not self._checked:
            self.endpoint.check(self.name, bool(self.profile.headers))
            self._checked = True
        if self.profile.server in ("ollama", "llamacpp"):  # what they say shapes the request
            await self._server_info()
        reply = await self._send_with_retries(request, emit)
        if self.profile.server and not self._info.window:  # it may have loaded the model just now
            self._may_probe = self._probes < _MAX_PROBES
        return reply

    async def _send_with_retries(self, request: Request, emit: Emit) -> LLMResponse:
        tried, paused = 0, 0.0
        while True:
            try:
                return await self._send_and_adapt(request, emit)
            except Failure as failure:
                if (pause := self._retry_policy.pause_after(failure, tried, paused)) is None:
                    # The failure is not chained, because it may quote the API key.
                    raise explain(failure, self.endpoint, self.name) from None
                emit(Retrying(summarise(failure, self.endpoint), pause))
            await asyncio.sleep(pause)
            tried, paused = tried + 1, paused + pause

    async def _send_and_adapt(self, request: Request, emit: Emit) -> LLMResponse:
        fields, before, adaptations = self.fields(request), self.profile, 0
        hidden, warning = self._refused_images(request), ""
        suspects = _suspect_images(request, hidden)
        while True:
            used = self.profile
            try:
                reply = await self._attempt(request, fields, emit)
                break
            except Failure as failure:
                adaptations, said = adaptations + 1, summarise(failure, self.endpoint)
                if failure.by_model:
                    emit(Retrying(said))
                    fault = f"The server rejected your reply ({said}). Write it again."
                    return LLMResponse(fault=fault, origin=self.origin)
                self._refuses_tools |= failure.refuses_tools
                may_adapt = failure.fault in _REFUSALS and adaptations <= _MAX_ADAPTATIONS
                if may_adapt and self._is_about_images(failure) and (more := next(suspects, None)):
                    request.cache[self.origin, "images"] = hidden | more
                    warning = f"{self.name} does not see {len(more)} of the images ({said})."
                elif not may_adapt or not (
                    self._lower_cap(failure, fields)
                    or self._simplify(failure, request, fields, used)
                    or self.adapt_request(failure, request, fields)
                    or self.profile != used  # a concurrent call may have updated it
                ):
                    request.cache[self.origin, "images"] = hidden
                    self._give_up(failure, request, before)
                    raise
                emit(Retrying(said))
        if warning:
            warnings.warn(warning, stacklevel=1)
        return replace(reply, warning=warning)

    def _lower_cap(self, failure: Failure, fields: dict[str, Any]) -> bool:
        field, cap = _cap(fields)
        if cap and failure.fault == "quota":  # for this request only, as credit may be added
            fields[field] = min(cap, output_cap_affordable(failure.detail) or cap)
        elif cap and failure.fault == "overflow":
            fields[field] = min(cap, output_cap_that_fits(failure.detail, cap) or cap)
        elif cap and 0 < (most := output_cap_named(failure.detail) or 0) < cap:
            fields[field] = self._output_cap = most
        return bool(cap and fields[field] < cap)

    def _is_about_images(self, failure: Failure) -> bool:
        about = _is_about_content(failure) and _ABOUT_IMAGES.search(failure.detail.lower())
        return self.profile.images and bool(about)

    def _simplify(
        self, failure: Failure, request: Request, fields: dict[str, Any], used: Profile
    ) -> bool:
        detail = failure.detail.lower()
        if not _is_about_content(failure):
            return False
        if any(name in detail for name in used.tool_fields):
            self.profile = replace(self.profile, tool_fields={})
            return True
        if ours := [n for n in used.options if n in detail and n not in request.options]:
            kept = {name: value for name, value in used.options.items() if name not in ours}
            self.profile = replace(self.profile, options=kept)
            for name in ours:
                fields.pop(name, None)
            return True
        if request.tools and used.schemas != "grammar" and _ABOUT_SCHEMAS.search(detail):
            self.profile = replace(self.profile, schemas="grammar")
            return True
        return False

    def _refused_images(self, request: Request) -> frozenset[Image]:
        return frozenset(request.cache.get((self.origin, "images"), ()))

    def _give_up(self, failure: Failure, request: Request, before: Profile) -> None:
        self.profile = before  # the adaptations did not help, so undo them
        if failure.fault == "overflow" and (window := window_named(failure.detail)):
            self.profile = replace(before, window=min(window, before.window or window))
        if failure.fault not in ("bad_request", "server"):
            return
        detail = failure.detail
        at = re.search(r"(?:tools|function_declarations)[.\[](\d+)(?!\]\.function_decl)", detail)
        if request.tools and (at or _ABOUT_SCHEMAS.search(detail.lower())):
            named = [
                t for t in request.tools if re.search(f"['\"`]{legal_name(t.name)}\\b", detail)
            ]
            suspects = named or (at and request.tools[int(at[1]) :][:1]) or request.tools
            failure.detail = f"the tool {' or '.join(t.name for t in suspects[:5])}: {detail}"
        elif "tool_choice" in detail and "tool_choice" in request.options:
            failure.detail = f"turn thinking off to force a tool call: {detail}"

    async def _attempt(self, request: Request, fields: dict[str, Any], emit: Emit) -> LLMResponse:
        from .http.transport import post  # aiohttp is slow to import

        field, cap = _cap(fields)
        if cap and self._output_cap:
            fields[field] = cap = min(cap, self._output_cap)
        tools = self._encoded_tools(request)
        try:
            head = encode(fields)[:-1] + tools.encoded + b',"%b":[' % self.history_field.encode()
        except TypeError as error:
            problem = f"A model option is not JSON ({error}); pass only plain values."
            raise ModelError(problem, "bad_request") from None
        body = [head, *self.history(request), b"]}"]
        reader = self.reader(emit, cap, tools.real_names, self.profile.starts_thinking)
        headers = self.headers() | self.profile.headers
        reply = await post(self.endpoint, self.path, headers, body, reader, self._retry_policy)
        if self.profile.server in ("ollama", "lmstudio"):
            self._warn_of_dropped_input(request, reply.usage.input_tokens)
        reply = recover_calls(reply, tools.offered)
        calls = [replace(c, name=tools.real_names.get(c.name, c.name)) for c in reply.tool_calls]
        return replace(reply, tool_calls=calls, origin=self.origin)

    def _warn_of_dropped_input(self, request: Request, read: int) -> None:
        text = "".join(message.content for message in request.messages)
        sent = (len(text) + len(text.encode(errors="replace"))) // 2  # Chinese counts double
        if read > 1000 and sent > read * _MAX_CHARACTERS_PER_TOKEN:
            warnings.warn(
                f"{self.endpoint.shown} seems to drop part of the conversation; load {self.name} "
                "with a larger context (for Ollama, PARAMETER num_ctx in a Modelfile).",
                stacklevel=1,
            )

    def _encoded_tools(self, request: Request) -> _EncodedTools:
        if not request.tools:
            return _EncodedTools((), (), {}, b"")
        level, extra = self.profile.schemas, self.profile.tool_fields
        key = self.origin, self.path, level, bool(extra)
        tools: _EncodedTools | None = request.cache.get(key)
        if tools is None or tools.tools != request.tools:
            offered = [replace(tool, name=legal_name(tool.name)) for tool in request.tools]
            entries = [
                self.tool(replace(tool, parameters=simplified(tool.parameters, level))) | extra
                for tool in offered
            ]
            real_names = {legal_name(tool.name): tool.name for tool in request.tools}
            encoded = b',"tools":' + encode(entries)
            tools = _EncodedTools(request.tools, offered, real_names, encoded)
            request.cache[key] = tools
        return tools


def _is_about_content(failure: Failure) -> bool:
    answered = failure.fault != "unreachable" or bool(failure.status)
    return answered and failure.fault not in ("overflow", "quota")


def _suspect_images(request: Request, hidden: frozenset[Image]) -> Iterator[frozenset[Image]]:
    """Yield the images to leave out after a refusal: the earlier ones, the latest, and then all."""
    groups = [shown for m in request.messages if (shown := frozenset(m.images) - hidden)]
    if groups and (earlier := frozenset[Image]().union(*groups[:-1]) - groups[-1]):
        yield from (earlier, groups[-1], earlier | groups[-1])
    else:
        yield from groups[-1:]


def _cap(fields: dict[str, Any]) -> tuple[str, int | None]:
    caps = ((name, fields[name]) for name in _CAP_FIELDS if isinstance(fields.get(name), int))
    return next(caps, ("", None))
