"""Bodies in, and JSON, event streams and errors out."""

from collections.abc import AsyncIterable, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ..contracts.errors import AgentError, ConfigError, SessionBusy, StoreError
from ..contracts.text import clean, redact
from .service import Closing, Missing

T = TypeVar("T")

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_CODES = {Missing: 404, SessionBusy: 409, ConfigError: 400, StoreError: 503, Closing: 503}
_MAX_KEY = 200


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
    """In OpenAI's shape. Its clients would otherwise try again, and so repeat a run's effects."""
    headers = {"x-should-retry": "false"}
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        headers |= error.headers or {}
    else:
        assert isinstance(error, AgentError)
        status = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 500)
        message = redact(str(error))
    return reply({"error": {"message": clean(message), "code": status}}, status, headers)
