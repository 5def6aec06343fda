"""What all wire formats share. A format says how things are spelled, and nothing else."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse
from ..contracts.model import Emit, Request, Retrying
from ..contracts.tools import ToolSpec
from .http.endpoint import Endpoint
from .http.failures import Failure, output_cap_named, room_left, summarise, window_named
from .http.retries import Patience, with_retries
from .http.server_info import Facts, facts_from
from .profiles import Profile
from .reader import Reader
from .repair.history import EncodedHistory, Turn
from .repair.tool_calls import recover_calls
from .repair.tool_schemas import legal_name, simplified
from .wire_json import encode

_CAP_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_ABOUT_IMAGES = re.compile(r"image|vision|multi-?modal|mmproj|content.{0,30}string|图片")
_ABOUT_SCHEMAS = re.compile(r"schema|grammar|conflicting keywords|function_?declarations")
_MAX_CONCESSIONS = 8
_MAX_PROBES = 3
_MOST_CHARACTERS_A_TOKEN = 6


class _Menu(NamedTuple):
    tools: Sequence[ToolSpec]
    offered: Sequence[ToolSpec]  # the same, under their legal names
    real_names: dict[str, str]
    encoded: bytes


class Wire(ABC):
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
        patience: Patience | None = None,
    ) -> None:
        self.name = model
        self.endpoint = Endpoint(base_url, api_key)
        self.profile = profile or Profile()  # amended by what the server refuses
        self.origin = f"{self.endpoint.shown} {model}"
        self._patience = patience or msgspec.convert(self.profile.timeouts, Patience)
        self._checked = False
        self._output_cap: int | None = None
        self._facts, self._probes, self._may_probe = Facts(), 0, bool(self.profile.server)

    def headers(self) -> dict[str, str]:
        return self.endpoint.bearer

    @abstractmethod
    def fields(self, request: Request) -> dict[str, Any]:
        """The body, apart from the tools and the history."""

    @abstractmethod
    def tool(self, tool: ToolSpec) -> dict[str, Any]:
        """One entry of `tools`. The name is already legal and the schema simplified."""

    @abstractmethod
    def items(self, turn: Turn) -> list[Any]:
        """The history's entries for a repaired turn, asked for once and then kept.

        Only the first turn can be a system message. Names and ids are legal, other origins'
        reasoning and opaque data are gone, and images are left only if the model takes them.
        """

    @abstractmethod
    def concede(self, failure: Failure, request: Request, fields: dict[str, Any]) -> bool:
        """Change `fields` and say whether to ask again. A change of `profile` always does."""

    def options(self, request: Request) -> dict[str, Any]:
        """What the user set, with `extra_body` merged in."""
        options = {**request.options, **(request.options.get("extra_body") or {})}
        left_out = ["extra_body", self.history_field, "tools"]
        if not request.tools:
            left_out += ["tool_choice", "parallel_tool_calls"]
        if self.profile.max_tokens and not any(map(options.get, _CAP_FIELDS)):
            options["max_tokens"] = self.profile.max_tokens
        return {k: value for k, value in options.items() if value is not None and k not in left_out}

    def history(self, request: Request) -> list[bytes]:
        """The inside of the history's JSON array, in pieces."""
        profile, images = self.profile, self._shows_images(request)
        fillers = profile.reasoning_filler, profile.signature_filler
        style = images, profile.returns_reasoning, fillers, profile.null_content
        if (key := (self.origin, self.path, style)) not in request.memo:
            request.memo[key] = EncodedHistory(self.items, self.origin, images)
        blocks: list[bytes] = request.memo[key].blocks(request.messages)
        return blocks

    async def window(self) -> int | None:
        """The context window in tokens, as loaded, or None if nobody has told us."""
        return self.profile.window or (await self._told()).window

    async def shows_tools(self) -> bool | None:
        """Whether the chat template puts `tools` before the model, if the server tells."""
        return (await self._told()).shows_tools

    async def _told(self) -> Facts:
        if self._may_probe:
            self._facts = await facts_from(self.profile.server, self.endpoint, self.name)
            self._may_probe, self._probes = False, self._probes + 1
        return self._facts

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        if not self._checked:
            self.endpoint.check(self.name)
            self._checked = True
        attempt = partial(self._negotiate, request, emit)
        reply = await with_retries(attempt, emit, self._patience, self.endpoint, self.name)
        if self.profile.server and not self._facts.window:  # it may have loaded the model just now
            self._may_probe = self._probes < _MAX_PROBES
        return reply

    async def _negotiate(self, request: Request, emit: Emit) -> LLMResponse:
        fields, before, concessions = self.fields(request), self.profile, 0
        while True:
            used = self.profile
            try:
                return await self._attempt(request, fields, emit)
            except Failure as failure:
                concessions += 1
                refused = failure.fault in ("bad_request", "overflow", "server", "unreachable")
                if not (refused and concessions <= _MAX_CONCESSIONS) or not (
                    self._lower_cap(failure, fields)
                    or self._send_less(failure, request, used)
                    or self.concede(failure, request, fields)
                    or self.profile != used  # perhaps amended by a call running beside this one
                ):
                    self._give_up(failure, request, before)
                    raise
                emit(Retrying(summarise(failure, self.endpoint)))

    def _lower_cap(self, failure: Failure, fields: dict[str, Any]) -> bool:
        field, cap = _cap(fields)
        if cap and failure.fault == "overflow":
            fields[field] = min(cap, room_left(failure.detail, cap) or cap)
        elif cap and 0 < (most := output_cap_named(failure.detail) or 0) < cap:
            fields[field] = self._output_cap = most
        return bool(cap and fields[field] < cap)

    def _send_less(self, failure: Failure, request: Request, used: Profile) -> bool:
        said = failure.detail.lower()
        if failure.fault == "overflow" or (failure.fault == "unreachable" and not failure.status):
            return False
        has_images = self._shows_images(request) and any(m.images for m in request.messages)
        if has_images and _ABOUT_IMAGES.search(said):
            # For this transcript only, since the fault may lie in one of its images.
            request.memo[self.origin, "images"] = False
            return True
        if request.tools and used.schemas != "grammar" and _ABOUT_SCHEMAS.search(said):
            self.profile = replace(self.profile, schemas="grammar")
            return True
        return False

    def _shows_images(self, request: Request) -> bool:
        return bool(request.memo.get((self.origin, "images"), self.profile.images))

    def _give_up(self, failure: Failure, request: Request, before: Profile) -> None:
        self.profile = before  # the concessions did not help, so they taught us nothing
        request.memo.pop((self.origin, "images"), None)
        if failure.fault == "overflow" and (window := window_named(failure.detail)):
            self.profile = replace(before, window=min(window, before.window or window))
        if failure.fault not in ("bad_request", "server"):
            return
        said = failure.detail
        at = re.search(r"(?:tools|function_declarations)[.\[](\d+)(?!\]\.function_decl)", said)
        if request.tools and (at or _ABOUT_SCHEMAS.search(said.lower())):
            named = [t for t in request.tools if re.search(f"['\"`]{legal_name(t.name)}\\b", said)]
            suspects = named or (at and request.tools[int(at[1]) :][:1]) or request.tools
            failure.detail = f"the tool {' or '.join(t.name for t in suspects[:5])}: {said}"
        elif "tool_choice" in said and "tool_choice" in request.options:
            failure.detail = f"turn thinking off to force a tool call: {said}"

    async def _attempt(self, request: Request, fields: dict[str, Any], emit: Emit) -> LLMResponse:
        from .http.transport import post  # aiohttp is slow to import

        field, cap = _cap(fields)
        if cap and self._output_cap:
            fields[field] = cap = min(cap, self._output_cap)
        menu = self._menu(request)
        try:
            head = encode(fields)[:-1] + menu.encoded + b',"%b":[' % self.history_field.encode()
        except TypeError as error:
            problem = f"A model option is not JSON ({error}); pass only plain values."
            raise ModelError(problem, "bad_request") from None
        body = [head, *self.history(request), b"]}"]
        reader = self.reader(emit, self.origin, cap, menu.real_names, self.profile.starts_thinking)
        headers = self.headers() | self.profile.headers
        reply = await post(self.endpoint, self.path, headers, body, reader, self._patience)
        if self.profile.server in ("ollama", "lmstudio"):
            self._warn_of_dropped_input(request, reply.usage.input_tokens)
        reply = recover_calls(reply, menu.offered)
        calls = [replace(c, name=menu.real_names.get(c.name, c.name)) for c in reply.tool_calls]
        return replace(reply, tool_calls=calls)

    def _warn_of_dropped_input(self, request: Request, read: int) -> None:
        text = "".join(message.content for message in request.messages)
        sent = (len(text) + len(text.encode(errors="replace"))) // 2  # Chinese counts double
        if read > 1000 and sent > read * _MOST_CHARACTERS_A_TOKEN:
            warnings.warn(
                f"{self.endpoint.shown} seems to drop part of the conversation; load {self.name} "
                "with a larger context (for Ollama, PARAMETER num_ctx in a Modelfile).",
                stacklevel=1,
            )

    def _menu(self, request: Request) -> _Menu:
        if not request.tools:
            return _Menu((), (), {}, b"")
        level = self.profile.schemas
        menu: _Menu | None = request.memo.get((self.origin, self.path, level))
        if menu is None or menu.tools != request.tools:
            offered = [replace(tool, name=legal_name(tool.name)) for tool in request.tools]
            entries = [
                self.tool(replace(tool, parameters=simplified(tool.parameters, level)))
                for tool in offered
            ]
            real_names = {legal_name(tool.name): tool.name for tool in request.tools}
            menu = _Menu(request.tools, offered, real_names, b',"tools":' + encode(entries))
            request.memo[self.origin, self.path, level] = menu
        return menu


def _cap(fields: dict[str, Any]) -> tuple[str, int | None]:
    caps = ((name, fields[name]) for name in _CAP_FIELDS if isinstance(fields.get(name), int))
    return next(caps, ("", None))
