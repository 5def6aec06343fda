"""The table of routes, and the ASGI app and OpenAPI document that are built from it."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..contracts.errors import AgentError, ConfigError
from ..contracts.events import AnyEvent
from ..contracts.model import Delta
from ..contracts.store import SessionInfo
from ..contracts.text import keep_secret
from ..core import AgentBase
from ..log.views import RunChanges
from .adapters import Completion, McpRoute, OpenAIRoute
from .api import Answer, Api, Approval, Fork, Input, Resolution, Resume, SessionStatus, Signal
from .http import Guard, failure, reply
from .page_api import PageApi
from .service import Service

_OPTIONS = {
    "Idempotency-Key": ("header", "string", "A request that is sent again changes nothing."),
    "Last-Event-ID": ("header", "integer", "The last event that the client has."),
    "after": ("query", "integer", "The `seq` of the last event that the client has seen."),
    "follow": ("query", "boolean", "Stay open for later runs too."),
    "status": ("query", "string", "Only the sessions that have this status."),
    "metadata": ("query", "string", "Only those that have this JSON object's keys and values."),
    "before": ("query", "string", "The id of the last session of the previous page."),
    "limit": ("query", "integer", "At most this many; 200 by default."),
}
_PAGE = {path.name: path for path in Path(__file__).with_name("page").iterdir()}
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
}


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    body: Any = None
    result: Any = dict
    options: Sequence[str] = ()
    media: str = "application/json"
    id: str = ""  # the released operationId, if it is not the handler's name


class _Cause(msgspec.Struct):
    message: str
    code: int


class Failure(msgspec.Struct):
    error: _Cause


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    kinds = [Failure, *(kind for op in operations for kind in (op.body, op.result) if kind)]
    reference = "#/components/schemas/{name}"
    made, components = msgspec.json.schema_components(kinds, ref_template=reference)

    def content(kind: Any, media: str = "application/json") -> dict[str, Any]:
        return {"content": {media: {"schema": made[kinds.index(kind)]}}}

    paths: dict[str, dict[str, Any]] = {}
    for op in operations:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", op.path)
        ]
        for name in op.options:
            place, kind, about = _OPTIONS[name]
            schema = {"type": kind}
            parameters.append({"name": name, "in": place, "description": about, "schema": schema})
        paths.setdefault(op.path, {})[op.method.lower()] = {
            "operationId": op.id or op.handler.__name__,
            "summary": op.handler.__doc__,
            "parameters": parameters,
            "responses": {
                "2XX": {"description": "Done, or accepted.", **content(op.result, op.media)},
                "default": {"description": "Refused, with the cause.", **content(Failure)},
            },
        } | ({"requestBody": content(op.body)} if op.body else {})
    return {
        "openapi": "3.1.0",
        "info": {"title": "minimal-agents", "version": version("minimal-agents")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def create_app(
    agent: AgentBase[Any], *, token: str, hosts: Collection[str] = (), origins: Collection[str] = ()
) -> Starlette:
    """Return an ASGI app that serves the agent: a page, a JSON API, Chat Completions and MCP.

    Requests need the bearer `token`, and a `Host` that is a loopback name or one of `hosts`. A web
    page of another site may send them only if its origin is one of `origins`.
    """
    return app_for(Service(agent), token, hosts, origins)


def app_for(
    service: Service, token: str, hosts: Collection[str], origins: Collection[str] = ()
) -> Starlette:
    if not (isinstance(token, str) and token and all("!" <= c <= "~" for c in token)):
        raise ConfigError("The token must be ASCII text without spaces, and not empty.")
    keep_secret(token)
    json_api, mcp = Api(service), McpRoute(service)
    api = _operations(json_api, OpenAIRoute(service))

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with mcp.app.router.lifespan_context(mcp.app):
            await service.open()
            yield
            await service.close()

    routes = [
        *(Route(o.path.replace("{id}", "{id:path}"), o.handler, methods=[o.method]) for o in api),
        *PageApi(service, json_api).routes(),
        Route("/openapi.json", lambda _: reply(document(api))),
        Route("/mcp", mcp),
        Route("/", _page),
        Route("/page/{name}", _page),
    ]
    named = [*map(_origin, [origins] if isinstance(origins, str) else origins)]
    guard = Middleware(Guard, token, [hosts] if isinstance(hosts, str) else hosts)
    return Starlette(
        routes=routes,
        middleware=[Middleware(_allowing, named), guard],
        exception_handlers={HTTPException: failure, AgentError: failure},
        lifespan=lifespan,
    )


def _origin(given: str) -> str:
    """Spell an origin as a browser sends it. Any site can send "null", so that is refused too."""
    found = re.fullmatch(r"(file://|[a-z][\w+.-]*://[^\s/?#@*]+)/?", given.lower())
    if not found:
        raise ConfigError(f"{given!r} is not an origin. Write it as https://chat.example.com.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", found[1])


def _allowing(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Give requests from these origins CORS headers, and let them pass the guard's origin check."""

    async def without_origin(scope: Scope, receive: Receive, send: Send) -> None:
        headers = [header for header in scope["headers"] if header[0] != b"origin"]
        await app({**scope, "headers": headers}, receive, send)

    cors = CORSMiddleware(
        without_origin,
        origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-should-retry", "mcp-session-id"],
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope["type"] == "http" and Request(scope).headers.get("origin") in origins
        await (cors if allowed else app)(scope, receive, send)

    return choose


def _operations(api: Api, openai: OpenAIRoute) -> list[Operation]:
    one, keyed = "/api/sessions/{id}", ["Idempotency-Key"]
    filters = ["limit", "status", "metadata", "before"]
    resumable, sse = ["Last-Event-ID", "after", "follow"], "text/event-stream"
    return [
        Operation("GET", "/api/sessions", api.sessions, None, list[SessionInfo], filters),
        Operation("POST", "/api/sessions", api.start, Input, SessionStatus, keyed),
        Operation("POST", f"{one}/input", api.input, Input, SessionStatus, keyed),
        Operation("POST", f"{one}/approve", api.approve, Approval, SessionStatus, keyed),
        Operation("POST", f"{one}/deny", api.deny, Answer, SessionStatus, keyed),
        Operation("POST", f"{one}/resolve", api.resolve, Resolution, SessionStatus, keyed),
        Operation("POST", f"{one}/resume", api.resume, Resume, SessionStatus, keyed),
        Operation("POST", f"{one}/signal", api.signal, Signal, SessionStatus, keyed),
        Operation("POST", f"{one}/cancel", api.cancel, None, SessionStatus, keyed),
        Operation("POST", f"{one}/fork", api.fork, Fork, SessionStatus, keyed),
        Operation("GET", f"{one}/events", api.events, None, AnyEvent | Delta, resumable, sse),
        Operation("GET", f"{one}/runs", api.runs, None, RunChanges, ["after"]),
        Operation("GET", f"{one}/requests/{{number}}", api.request),
        Operation("GET", one, api.status, None, SessionStatus, id="standing"),
        Operation("GET", "/v1/models", openai.models),
        Operation("POST", "/v1/chat/completions", openai.complete, Completion, dict, keyed),
    ]


def _page(request: Request) -> Response:
    if not (path := _PAGE.get(request.path_params.get("name", "index.html"))):
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA.get(path.suffix))
