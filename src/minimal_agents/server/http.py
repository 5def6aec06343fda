"""The HTTP layer of every route: request checks, body parsing, responses and errors."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterable, Collection, Mapping
from itertools import accumulate
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.text import clean, redact
from .service import NotFound, Stopping

MAX_BODY_MIB, MAX_NESTING, BODY_SECONDS = 32, 64, 30

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
T = TypeVar("T")

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_CODES = {NotFound: 404, SessionBusy: 409, ConfigError: 400, StoreError: 503, Stopping: 503}
_MAX_KEY = 200


class Guard:
    """Middleware that checks each request's host, origin, token, body size and nesting."""

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str]) -> None:
        self._app, self._token = app, token.encode()
        self._hosts = {host.lower().strip("[]") for host in (*_LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send) if scope["type"] == "lifespan" else None
        request = Request(scope, receive)
        try:
            self._admit(request)
            unread: list[Message] = [{"type": "http.request", "body": await _body(request)}]
        except HTTPException as refusal:
            return await failure(request, refusal)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _admit(self, request: Request) -> None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if _name_of(host) not in self._hosts:  # prevents DNS rebinding
            raise HTTPException(403, f"The Host {host!r:.80} is not allowed; see --allow-host.")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise HTTPException(403, f"The Origin {origin!r:.80} is another site's.")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if request.method in ("GET", "HEAD") and (path == "/" or path.startswith("/page/")):
            return  # the page's own files hold no data, and a link cannot carry a header
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given, self._token):
            advice = "Send the server's token as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _name_of(host: str) -> str | None:
    try:
        return None if re.search(r"[@/?#\\]", host) else urlsplit(f"//{host}").hostname
    except ValueError:
        return None


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_MIB} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_MIB << 20:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_MIB << 20:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The body took over {BODY_SECONDS} seconds.") from None
    brackets = _STRING.sub(b"", body).translate(None, _NOT_BRACKETS)
    if any(depth > MAX_NESTING for depth in accumulate(1 if b in b"[{" else -1 for b in brackets)):
        raise HTTPException(400, f"The body nests deeper than the limit of {MAX_NESTING} levels.")
    return bytes(body)


async def read(request: Request, kind: type[T]) -> T:
    body = (await request.body()).removeprefix(b"\xef\xbb\xbf")
    try:
        return msgspec.json.decode(body.strip() or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"The body is not as expected: {error!s:.300}") from None


def idempotency_key(request: Request) -> str:
    if len(key := request.headers.get("idempotency-key", "")) > _MAX_KEY:
        raise HTTPException(400, f"Idempotency-Key is over the limit of {_MAX_KEY} characters.")
    return key


def reply(value: Any, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return Response(msgspec.json.encode(value), status, {**_HEADERS, **headers}, "application/json")


def stream(events: AsyncIterable[bytes]) -> Response:
    headers = _HEADERS | {"X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


def data(value: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def failure(_: Request, error: Exception) -> Response:
    """Build an OpenAI-style error. It forbids retries, which could repeat a run's effects."""
    headers = {"x-should-retry": "false"}
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        headers |= error.headers or {}
    else:
        assert isinstance(error, AgentError)
        status = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 500)
        message = redact(str(error))
    return reply({"error": {"message": clean(message), "code": status}}, status, headers)
