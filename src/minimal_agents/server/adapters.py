"""The agent for other programs' clients: as a Chat Completions model, and as an MCP tool."""

import hashlib
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, TypedDict

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..contracts import events as ev
from ..contracts.errors import AgentError
from ..contracts.messages import Image, Message
from ..contracts.model import TextDelta
from ..contracts.result import Result
from ..core import Session
from .http import data, idempotency_key, read, reply, stream
from .service import Service

_RECENT = 1000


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
        return Message(
            self.role.replace("developer", "system"),
            "\n".join(part.text for part in parts if part.text),
            images=tuple(Image(part.image_url.url) for part in parts if part.image_url),
        )


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Completion(Struct):
    """Other fields are ignored: the model, its options and its tools are the server's."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class OpenAIRoute:
    """Serves Chat Completions. Each request is a session of its own."""

    def __init__(self, service: Service) -> None:
        self._service, self._agent = service, service.agent
        self._keys: dict[bytes, str] = {}  # of recent requests, by their bodies

    async def models(self, request: Request) -> Response:
        """The agent, as the one model."""
        model = {"id": self._agent.name, "object": "model", "created": 0, "owned_by": "user"}
        return reply({"object": "list", "data": [model]})

    async def complete(self, request: Request) -> Response:
        """Run the agent on the last message, with those before it as its history."""
        given, key = await read(request, Completion), await self._key(request)
        *earlier, last = (message.as_ours() for message in given.messages)
        if last.role != "user":
            raise HTTPException(400, "The last message must be the user's.")
        history = [message for message in earlier if message.role != "tool" and message.content]
        session = self._service.opened_by(key)
        text = last.content or " ".join(image.marker for image in last.images)
        started = await self._service.submit(session, text, {"images": last.images}, key, history)
        head = {"id": f"chatcmpl-{session.id}", "created": int(started.time), "session": session.id}
        head["model"] = self._agent.name
        if given.stream:
            usage = bool(given.stream_options and given.stream_options.include_usage)
            return stream(self._chunks(session, started, head, usage))
        result = await self._answer(session, started)
        message = {"role": "assistant", "content": reply_text(result)}
        choice = {"index": 0, "message": message, "finish_reason": _finish(result)}
        return reply(head | {"object": "chat.completion", "choices": [choice], **_usage(result)})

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

    async def _answer(self, session: Session, started: ev.RunStarted) -> Result:
        result = await self._service.outcome(session, started)
        if result.status in ("failed", "cancelled"):
            raise HTTPException(502, f"{result.text} (Session {session.id})")
        return result

    async def _chunks(
        self, session: Session, started: ev.RunStarted, head: dict[str, Any], with_usage: bool
    ) -> AsyncIterator[bytes]:
        head = head | {"object": "chat.completion.chunk"}

        def chunk(finish: str | None = None, **delta: str) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return data(head | {"choices": [choice]})

        yield chunk(role="assistant", content="")
        said, gap = "", ""  # what was sent cannot be taken back, so a new reply is a new paragraph
        try:
            async for item in self._service.follow(session, started.seq):
                if item is None:
                    yield b": working\n\n"
                elif ev.parent_of(item.step) != started.step:
                    continue
                elif isinstance(item, TextDelta):
                    yield chunk(content=gap + item.text)
                    said, gap = said + item.text, ""
                elif said and item.type in ("model_asked", "retrying"):
                    said, gap = "", "\n\n"
            result = await self._answer(session, started)
        except (AgentError, HTTPException) as error:
            yield data({"error": {"message": getattr(error, "detail", str(error))}})
            return
        if (text := reply_text(result)).strip() != said.strip():
            rest = text[len(said) :] if text.startswith(said) else f"\n\n{text}"
            yield chunk(content=gap + rest)
        yield chunk(_finish(result))
        if with_usage:
            yield data(head | {"choices": [], **_usage(result)})
        yield b"data: [DONE]\n\n"


def _finish(result: Result) -> str:
    return "length" if result.status == "limit" else "stop"


def _usage(result: Result) -> dict[str, Any]:
    usage = result.usage
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    return {"usage": counts | {"total_tokens": usage.total_tokens}}


class Reply(TypedDict):
    text: str
    status: str
    session: str


def mcp_server(service: Service) -> MCPServer:
    """Build the MCP server. It offers no way to approve, since its caller is a model."""
    agent = service.agent
    server: MCPServer = MCPServer(agent.name, log_level=None)
    about = f"Give a task to the agent {agent.name}. To follow up, pass the reply's session."

    @server.tool(description=about)
    async def ask(task: str, session: str = "") -> Reply:
        try:
            opened = agent.session(session or None)
            result = await service.outcome(opened, await service.submit(opened, task, {}))
        except AgentError as error:
            raise ToolError(str(error)) from None
        if result.status in ("failed", "cancelled"):
            raise ToolError(f"{result.text} (Session {result.session})")
        return {"text": reply_text(result), "status": result.status, "session": result.session}

    return server


def reply_text(result: Result) -> str:
    """Return the answer or, for a waiting run, a text that lists its pending questions."""
    if not (result.status == "waiting" and result.pending):
        return result.text
    questions = "\n".join(
        f"- [seq {ask.seq}] {ask.question}\n{ask.preview}".strip() for ask in result.pending
    )
    return (
        f"This run is waiting for a person.\n{questions}\n"
        f"Approve or deny it in session {result.session}: on the server's page, through its API, "
        f"or with `minimal-agents approve {result.session} --seq {result.pending[0].seq}`."
    )
