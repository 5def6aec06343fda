"""The agent for other programs' clients: as a Chat Completions model, and as an MCP tool."""

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Annotated, Any, Literal, TypedDict
from urllib.parse import quote

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from msgspec import Meta, Struct, field
from msgspec.structs import replace
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..contracts import events as ev
from ..contracts.errors import AgentError, ModelError
from ..contracts.messages import Image, Message
from ..contracts.model import TextDelta
from ..contracts.result import Result
from ..contracts.text import fenced, redact
from ..core import Session
from ..core.agent_base import has_checks
from ..core.llm import as_llm
from ..core.session import runner_of
from ..stores.nonblocking import off_loop
from ..threads import in_thread
from .http import data, idempotency_key, read, reply, stream
from .service import Service, Stopping

_RECENT = 1000
_NO_TOOLS = "-no-tools"  # ends the second model's name
_PROGRESS_SECONDS = 5
_MCP_SESSION = "mcp-session-id"
_FINISH_REASONS = {"limit": "length", "refused": "content_filter"}


class _Url(Struct):
    url: Annotated[str, Meta(pattern="^(data:image/|https?://)")]


class _Part(Struct):
    type: Literal["text", "image_url", "refusal"]
    text: str = ""
    image_url: _Url | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None

    def as_ours(self) -> Message:
        content = self.content or ""
        parts = [_Part("text", content)] if isinstance(content, str) else content
        images = tuple(Image(part.image_url.url) for part in parts if part.image_url)
        text = "\n".join(part.text for part in parts if part.text)
        text = text or " ".join(image.marker for image in images)
        return Message(self.role.replace("developer", "system"), text, images=images)


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Completion(Struct):
    """Other fields are ignored: the model's options and its tools are the server's."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: Any = None  # any name but that of the model without tools means the agent
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class OpenAIRoute:
    """Serves Chat Completions. Each request is a session of its own."""

    def __init__(self, service: Service) -> None:
        self._service, self._agent = service, service.agent
        self._keys: dict[bytes, str] = {}  # of recent requests, by their bodies

    async def models(self, request: Request) -> Response:
        """The agent, and its model without tools, for a client's titles and tags."""
        names = [self._agent.name, *[self._agent.name + _NO_TOOLS] * (not has_checks(self._agent))]
        models = [{"id": id, "object": "model", "created": 0, "owned_by": "user"} for id in names]
        return reply({"object": "list", "data": models})

    async def complete(self, request: Request) -> Response:
        """Run the agent on the last message, with those before it as its history."""
        given, key = await read(request, Completion), await self._key(request)
        *earlier, last = (message.as_ours() for message in given.messages)
        if last.role != "user":
            raise HTTPException(400, "The last message must be the user's.")
        history = [message for message in earlier if message.role != "tool" and message.content]
        if given.model == self._agent.name + _NO_TOOLS:
            if has_checks(self._agent):
                raise HTTPException(404, "This agent has checks, which that model would skip.")
            return await self._without_tools(given, [*history, last])
        session, options = self._service.opened_by(key), {"images": last.images}
        started = await self._service.submit(session, last.content, options, key, history)
        head = {"id": f"chatcmpl-{session.id}", "created": int(started.time), "session": session.id}
        answer = _Answer(given, head | {"model": self._agent.name}, request)
        if not given.stream:
            return answer.whole(await self._outcome(session, started))

        async def stop_if_hung_up() -> None:
            if not (answer.is_over or idempotency_key(request)):
                await _stop(self._service, session, started)

        return _AndThen(stream(self._chunks(session, started, answer)), stop_if_hung_up)

    async def _without_tools(self, given: Completion, messages: list[Message]) -> Response:
        """Make one model call. It has no effect, so it needs no session."""
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        answer = _Answer(given, head | {"model": given.model})
        try:
            said = await in_thread(as_llm(self._agent.llm).complete, messages)
        except ModelError as error:
            raise HTTPException(502, redact(str(error))) from None
        result = Result("limit" if said.stop == "length" else "done", said.content, "", said.usage)
        if not given.stream:
            return answer.whole(result)

        async def chunks() -> AsyncIterator[bytes]:
            yield answer.chunk(role="assistant", content=result.text) + answer.ending(result)

        return stream(chunks())

    async def _key(self, request: Request) -> str:
        """Choose an idempotency key, so that an OpenAI client's retry joins the first run."""
        digest = hashlib.sha256(await request.body()).digest()
        known = self._keys.pop(digest, "")
        retried = request.headers.get("x-stainless-retry-count", "0") != "0"
        key = idempotency_key(request) or (known if retried else "") or uuid.uuid4().hex
        self._keys[digest] = key
        if len(self._keys) > _RECENT:
            del self._keys[next(iter(self._keys))]
        return key

    async def _outcome(self, session: Session, started: ev.RunStarted) -> Result:
        result = await _outcome_for_caller(self._service, session, started)
        if result.status in ("failed", "cancelled"):
            raise HTTPException(502, f"{result.text} (Session {session.id})")
        return result

    async def _chunks(
        self, session: Session, started: ev.RunStarted, answer: "_Answer"
    ) -> AsyncIterator[bytes]:
        yield answer.chunk(role="assistant", content="")
        said, gap = "", ""  # what was sent cannot be taken back, so a new reply is a new paragraph
        try:
            async with contextlib.aclosing(self._service.follow(session, started.seq)) as items:
                async for item in items:
                    if item is None:
                        yield b": working\n\n"
                    elif isinstance(item, ev.RunStarted):  # of a queued message, or a notice
                        break
                    elif isinstance(item, TextDelta) and item.is_answer:
                        yield answer.chunk(content=gap + item.text)
                        said, gap = said + item.text, ""
                    elif said and item.type in ("model_asked", "retrying"):
                        said, gap = "", "\n\n"
            result = await self._outcome(session, started)
        except (AgentError, HTTPException) as error:
            answer.is_over = True
            yield data({"error": {"message": getattr(error, "detail", str(error))}})
            return
        answer.is_over = True
        if (text := reply_text(result, answer.request)).strip() != said.strip():
            rest = text[len(said) :] if text.startswith(said) else f"\n\n{text}"
            yield answer.chunk(content=gap + rest)
        yield answer.ending(result)


@dataclass
class _Answer:
    """Puts the answer to one request into the forms of Chat Completions."""

    given: Completion
    head: dict[str, Any]
    request: Request | None = None
    is_over: bool = False  # the stream has reached the end of its run

    def whole(self, result: Result) -> Response:
        message = {"role": "assistant", "content": reply_text(result, self.request)}
        choice = {"index": 0, "message": message, "finish_reason": _finish(result)}
        fields = {"object": "chat.completion", "choices": [choice], "usage": _usage(result)}
        return reply(self.head | fields)

    def chunk(self, finish: str | None = None, **delta: str) -> bytes:
        return self._data(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def ending(self, result: Result) -> bytes:
        wanted = self.given.stream_options and self.given.stream_options.include_usage
        usage = self._data(choices=[], usage=_usage(result)) if wanted else b""
        return self.chunk(_finish(result)) + usage + b"data: [DONE]\n\n"

    def _data(self, **fields: Any) -> bytes:
        return data(self.head | {"object": "chat.completion.chunk"} | fields)


class _AndThen(Response):
    """Sends a response, and calls a function once it is sent or the client has hung up.

    It is not called if the server itself ends the request, so that a restart cancels no run.
    """

    def __init__(self, response: Response, then: Callable[[], Awaitable[None]]) -> None:
        self._response, self._then = response, then

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            await self._response(scope, receive, send)
        await self._then()


async def _stop(service: Service, session: Session, started: ev.RunStarted) -> None:
    """Cancel a run whose caller has given it up, unless the session has moved on."""
    with contextlib.suppress(Stopping):  # then the run goes on after the restart
        if (await runner_of(session).refresh()).run.started.seq == started.seq:
            await service.cancel(session)


async def _events_of(session: Session, started: ev.RunStarted) -> list[ev.Event]:
    later = await off_loop(session.events, started.seq)
    return list(takewhile(lambda event: not isinstance(event, ev.RunStarted), later))


async def _outcome_for_caller(service: Service, session: Session, started: ev.RunStarted) -> Result:
    """Wait for a run. An error or a question may quote text that `check_output` holds back."""
    result = await service.outcome(session, started)
    state = {"failed": "has failed", "waiting": "is waiting", "cancelled": "was cancelled"}
    if result.status in state and any(
        (isinstance(event, ev.ModelAnswered) and event.needs_check) or ".output" in event.step
        for event in await _events_of(session, started)
    ):
        pending = [ev.HumanAsked(ask.kind, "", seq=ask.seq) for ask in result.pending]
        text = f"This run {state[result.status]}. The page has the reason."
        return replace(result, text=text, pending=pending)
    return result


def _finish(result: Result) -> str:
    return _FINISH_REASONS.get(result.status, "stop")


def _usage(result: Result) -> dict[str, int]:
    usage = result.usage
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    return counts | {"total_tokens": usage.total_tokens}


class Reply(TypedDict):
    text: str
    status: str
    session: str


_Calls = dict[tuple[str, str], Callable[[], Awaitable[None]]]  # how to stop each, by client and id


class _McpParams(Struct, rename="camel"):
    request_id: str | int = ""


class _McpMessage(Struct):
    method: str = ""
    params: _McpParams = field(default_factory=_McpParams)


class McpRoute:
    """Serves MCP over HTTP, with no state that a restart would lose.

    Before the protocol of 2026-07-28, a client cancels a call in another request, which the SDK
    cannot match without state. So each such client gets a session id that serves only for that.
    """

    def __init__(self, service: Service) -> None:
        self._calls: _Calls = {}
        off = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # Guard does this
        server = mcp_server(service, self._calls)
        self.app = server.streamable_http_app(stateless_http=True, transport_security=off)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, message = Request(scope, receive), _McpMessage()
        unread = [{"type": "http.request", "body": await request.body()}]
        with contextlib.suppress(HTTPException):  # the SDK answers a malformed message
            message = await read(request, _McpMessage)
        if message.method == "notifications/cancelled":
            call = request.headers.get(_MCP_SESSION, ""), str(message.params.request_id)
            if stop := self._calls.get(call):
                await stop()

        async def again() -> Any:
            return unread.pop() if unread else await receive()

        async def with_id(sent: Any) -> None:
            if message.method == "initialize" and sent["type"] == "http.response.start":
                MutableHeaders(scope=sent)[_MCP_SESSION] = uuid.uuid4().hex
            await send(sent)

        await self.app(scope, again, with_id)


def mcp_server(service: Service, calls: _Calls | None = None) -> MCPServer:
    """Build the MCP server. It offers no way to approve, since its caller is a model."""
    under_way = {} if calls is None else calls
    agent = service.agent
    server: MCPServer = MCPServer(agent.name, log_level=None)
    about = f"Give a task to the agent {agent.name}. To follow up, pass the reply's session."

    @server.tool(description=about)
    async def ask(task: str, context: Context, session: str = "") -> Reply:
        request = context.request_context.request  # None on stdio
        try:
            key = idempotency_key(request) if request else ""
            opened = agent.session(session) if session else service.opened_by(key and f"mcp {key}")
            with anyio.CancelScope(shield=True):  # or a cancel could leave a run that nobody knows
                started = await service.submit(opened, task, {}, key)
            call = (context.headers or {}).get(_MCP_SESSION, ""), context.request_id
            if call[0] and not key:
                under_way[call] = partial(_stop, service, opened, started)
            try:
                await _report_progress(service, opened, started, context)
                result = await _outcome_for_caller(service, opened, started)
            except asyncio.CancelledError:
                with anyio.CancelScope(shield=True):
                    if not key and (not request or await request.is_disconnected()):
                        await _stop(service, opened, started)
                raise
            finally:
                under_way.pop(call, None)
        except (AgentError, HTTPException) as error:
            raise ToolError(getattr(error, "detail", str(error))) from None
        if result.status in ("failed", "cancelled"):
            raise ToolError(f"{result.text} (Session {result.session})")
        text = reply_text(result, request)
        return {"text": text, "status": result.status, "session": result.session}

    return server


async def _report_progress(
    service: Service, session: Session, started: ev.RunStarted, context: Context
) -> None:
    """Until the run rests, name each tool call, and keep the caller's time limit from ending."""
    count, due, doing = 0, 0.0, "working"
    async with contextlib.aclosing(service.follow(session, started.seq - 1)) as items:
        async for item in items:
            if isinstance(item, ev.RunStarted) and item.seq != started.seq:
                break
            if isinstance(item, ev.ToolProposed):
                due, doing = 0, f"calling {item.tool}"
            elif isinstance(item, ev.ModelAsked):
                doing = "asking the model"
            if time.monotonic() >= due:
                count, due = count + 1, time.monotonic() + _PROGRESS_SECONDS
                await context.report_progress(count, message=f"Session {session.id}: {doing}")


def reply_text(result: Result, request: Request | None) -> str:
    """Return the answer or, for a waiting run, its pending questions and where to answer them."""
    if not (result.status == "waiting" and result.pending):
        return result.text
    questions = "\n".join(
        f"- [seq {ask.seq}] {ask.question}\n{ask.preview}".strip() for ask in result.pending
    )
    questions = fenced(questions)  # as Markdown, a preview could hide a part, or load a picture
    page = f"at <{request.base_url}#session={quote(result.session, '')}>, or " if request else ""
    return (
        f"This run is waiting for a person.\n{questions}\n\n"
        f"A message here does not answer it. Approve or deny it {page}with "
        f"`minimal-agents approve {result.session} --seq {result.pending[0].seq}`."
    )
