"""Builds the ASGI app from the routes of each protocol."""

import contextlib
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..contracts.errors import AgentError, ConfigError
from ..contracts.events import AnyEvent
from ..contracts.model import Delta
from ..contracts.store import SessionInfo
from ..contracts.text import keep_secret
from ..core import AgentBase
from ..log.views import RunChanges
from .api import Answer, Api, Fork, Input, Resume, SessionStatus
from .http import Guard, failure, reply
from .mcp_route import mcp_server
from .openai_route import Completion, OpenAIRoute
from .openapi import Operation, document
from .service import Service

_PAGE = {path.name: path for path in Path(__file__).with_name("page").iterdir()}
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
}


def create_app(agent: AgentBase, *, token: str, hosts: Collection[str] = ()) -> Starlette:
    """Return an ASGI app that serves the agent: a page, a JSON API, Chat Completions and MCP.

    Requests need the bearer `token`, and a `Host` that is a loopback name or one of `hosts`.
    """
    return app_for(Service(agent), token, hosts)


def app_for(service: Service, token: str, hosts: Collection[str]) -> Starlette:
    if not (isinstance(token, str) and token and all("!" <= c <= "~" for c in token)):
        raise ConfigError("The token must be ASCII text without spaces, and not empty.")
    keep_secret(token)
    api = _operations(Api(service), OpenAIRoute(service))
    off = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # Guard does this
    mcp = mcp_server(service).streamable_http_app(stateless_http=True, transport_security=off)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with mcp.router.lifespan_context(mcp):
            await service.open()
            yield
            await service.close()

    routes = [
        *(Route(o.path.replace("{id}", "{id:path}"), o.handler, methods=[o.method]) for o in api),
        Route("/openapi.json", lambda _: reply(document(api))),
        Route("/mcp", mcp),
        Route("/", _page),
        Route("/page/{name}", _page),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, token, [hosts] if isinstance(hosts, str) else hosts)],
        exception_handlers={HTTPException: failure, AgentError: failure},
        lifespan=lifespan,
    )


def _operations(api: Api, openai: OpenAIRoute) -> list[Operation]:
    one, keyed = "/api/sessions/{id}", ["Idempotency-Key"]
    resumable, sse = ["Last-Event-ID", "after", "follow"], "text/event-stream"
    return [
        Operation("GET", "/api/sessions", api.sessions, None, list[SessionInfo], ["limit"]),
        Operation("POST", "/api/sessions", api.start, Input, SessionStatus, keyed),
        Operation("POST", f"{one}/input", api.input, Input, SessionStatus, keyed),
        Operation("POST", f"{one}/approve", api.approve, Answer, SessionStatus),
        Operation("POST", f"{one}/deny", api.deny, Answer, SessionStatus),
        Operation("POST", f"{one}/resume", api.resume, Resume, SessionStatus),
        Operation("POST", f"{one}/cancel", api.cancel, None, SessionStatus),
        Operation("POST", f"{one}/fork", api.fork, Fork, SessionStatus),
        Operation("GET", f"{one}/events", api.events, None, AnyEvent | Delta, resumable, sse),
        Operation("GET", f"{one}/runs", api.runs, None, RunChanges, ["since"]),
        Operation("GET", f"{one}/requests/{{number}}", api.request),
        Operation("GET", one, api.status, None, SessionStatus, id="standing"),
        Operation("GET", "/v1/models", openai.models),
        Operation("POST", "/v1/chat/completions", openai.complete, Completion, dict, keyed),
    ]


def _page(request: Request) -> Response:
    if not (path := _PAGE.get(request.path_params.get("name", "index.html"))):
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA.get(path.suffix))
