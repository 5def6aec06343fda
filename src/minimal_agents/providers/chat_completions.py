"""The Chat Completions wire format, which nearly every server speaks."""

from functools import partial
from typing import Any

from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.model import Emit, Request, Retrying
from .chat_reply import ChatReply
from .endpoint import Endpoint
from .failures import Failure, summarise
from .history import EncodedHistory
from .profiles import Profile
from .retries import Patience, with_retries
from .wire_json import encode

_REMEMBERED_SCHEMAS = 64


class ChatCompletions:
    """A model behind `POST {base_url}/chat/completions`."""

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
        self._endpoint = Endpoint(base_url, api_key)
        self._profile = profile or Profile()
        self._patience = patience or Patience()
        self._origin = f"{self._endpoint.shown} {model}"
        self._checked = False
        # What this server has taught us by refusing it.
        self._takes_stream_options = True
        self._cap_field = "max_tokens"
        self._refused_schemas: list[dict[str, Any]] = []

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        if not self._checked:
            self._endpoint.check(self.name)
            self._checked = True
        attempt = partial(self._negotiate, request, emit)
        return await with_retries(attempt, emit, self._patience, self._endpoint, self.name)

    async def _negotiate(self, request: Request, emit: Emit) -> LLMResponse:
        """Ask again without what we added of our own accord. The user's options stay."""
        fields = self._fields(request)
        schema_refused = False
        while True:
            try:
                reply = await self._attempt(request, fields, emit)
                break
            except Failure as failure:
                said = failure.detail.lower()
                about_schema = any(word in said for word in ("schema", "grammar", "_format"))
                if not failure.status or not (failure.fault == "bad_request" or about_schema):
                    raise
                if "stream_options" in fields and ("stream_options" in said or "_usage" in said):
                    self._takes_stream_options = False
                    del fields["stream_options"]
                elif "max_tokens" in fields and "'max_completion_tokens' instead" in said:
                    self._cap_field = "max_completion_tokens"
                    fields[self._cap_field] = fields.pop("max_tokens")
                elif "response_format" in fields and "response_format" not in request.options:
                    schema_refused = True
                    del fields["response_format"]
                else:
                    raise
                emit(Retrying(summarise(failure, self._endpoint)))
        if schema_refused and request.schema:
            self._refused_schemas = [request.schema, *self._refused_schemas][:_REMEMBERED_SCHEMAS]
        return reply

    async def _attempt(self, request: Request, fields: dict[str, Any], emit: Emit) -> LLMResponse:
        from .transport import post  # aiohttp is slow to import

        offered, menu = self._menu(request)
        history = request.memo.get((self._origin, "history"))
        if history is None:
            history = EncodedHistory(partial(_encode_message, self._origin))
            request.memo[self._origin, "history"] = history
        try:
            head = encode(fields)[:-1]
        except TypeError as error:
            problem = f"A model option is not JSON ({error}); pass only plain values."
            raise ModelError(problem, "bad_request") from None
        body = [head + menu + b',"messages":[', *history.blocks(request.messages), b"]}"]
        cap = fields.get("max_completion_tokens") or fields.get("max_tokens")
        reply = ChatReply(
            emit,
            offered,
            origin=self._origin,
            output_cap=cap if isinstance(cap, int) else None,
            starts_thinking=self._profile.starts_thinking,
        )
        headers = {"Authorization": f"Bearer {self._endpoint.key}"} if self._endpoint.key else {}
        return await post(self._endpoint, "/chat/completions", headers, body, reply, self._patience)

    def _fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": self.name, "stream": True}
        if self._takes_stream_options and request.options.get("stream") is not False:
            fields["stream_options"] = {"include_usage": True}
        # A schema beside tools would stop a grammar-bound server from calling them.
        if request.schema and not request.tools and request.schema not in self._refused_schemas:
            wanted = {"name": "answer", "schema": request.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": wanted}
        options = {**request.options, **(request.options.get("extra_body") or {})}
        left_out = ["extra_body", "messages", "tools"]
        if not request.tools:
            left_out += ["tool_choice", "parallel_tool_calls"]
        for name, value in options.items():
            if value is not None and name not in left_out:
                fields[self._cap_field if name == "max_tokens" else name] = value
        return fields

    def _menu(self, request: Request) -> tuple[frozenset[str], bytes]:
        """The tools' names, and their part of the body."""
        if not request.tools:
            return frozenset(), b""
        known = request.memo.get((self._origin, "tools"))
        if known is None or known[0] != request.tools:
            menu = b',"tools":' + encode([tool.to_dict() for tool in request.tools])
            known = request.tools, frozenset(tool.name for tool in request.tools), menu
            request.memo[self._origin, "tools"] = known
        return known[1], known[2]


def _encode_message(origin: str, message: Message) -> bytes:
    entry = message.to_dict()
    if message.origin == origin:  # vendor data goes back only to where it came from
        if isinstance(message.opaque, dict) and (field := message.opaque.get("reasoning_field")):
            entry[field] = message.reasoning
        for sent, call in zip(entry.get("tool_calls", ()), message.tool_calls, strict=True):
            sent.update(call.opaque or {})
    return encode(entry)
