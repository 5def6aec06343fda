"""The `serve` command."""

import asyncio
import contextlib
import io
import os
import secrets
import signal
import socket
import sys
from argparse import Namespace
from urllib.parse import quote

import uvicorn

from ...contracts.errors import ConfigError
from ...paths import home
from ...server.adapters import mcp_server
from ...server.app import app_for
from ...server.service import Service
from ...threads import block_on
from ..output import say
from .run import open_service

_ANY_ADDRESS = ("", "0.0.0.0", "::")


class _Server(uvicorn.Server):
    service: Service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.service.close()  # first, or uvicorn would wait for event streams that never end
        await super().shutdown(sockets)


def serve(arguments: Namespace) -> None:
    address = arguments.host, arguments.port
    with contextlib.ExitStack() as stack:
        listener = None if arguments.stdio else stack.enter_context(_listen(*address))
        agent, settings = stack.enter_context(open_service(arguments))
        workers = None
        if arguments.temporal:
            from ...temporal.workers import Workers, connect

            workers = Workers(agent, arguments.temporal, queue=arguments.queue)
            block_on(connect(workers, settings))  # report a wrong address at once
        service = Service(agent, settings, workers)
        asyncio.run(_over_http(service, listener, arguments) if listener else _over_stdio(service))


async def _over_http(service: Service, listener: socket.socket, arguments: Namespace) -> None:
    host, port, token = arguments.host, listener.getsockname()[1], _token()
    shown = "127.0.0.1" if host in _ANY_ADDRESS else f"[{host}]" if ":" in host else host
    app = app_for(service, token, [shown, *arguments.allow_host], arguments.allow_origin)
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
    server = _Server(config)
    server.service = service
    for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has stopped
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    link = "" if os.environ.get("MINIMAL_AGENTS_TOKEN") else f"#token={quote(token)}"
    say(f"Serving {service.agent.name} at http://{shown}:{port}/{link}")
    await server.serve([listener])


async def _over_stdio(service: Service) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # While it serves, the SDK sends stdout to stderr. A tool's print must not wait until after.
        sys.stdout.reconfigure(line_buffering=True, write_through=True)
    try:
        await mcp_server(service).run_stdio_async()
    finally:
        await service.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: "
            f"{getattr(error, 'strerror', None) or error}. Choose another --port or --host."
        ) from None
    # Connections inherit it. Without it, each reply on a kept connection is 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _token() -> str:
    """Return the token. A generated one is saved, so that an open page works after a restart."""
    if token := os.environ.get("MINIMAL_AGENTS_TOKEN"):
        return token
    path = home() / "server-token"
    if not (path.exists() and path.read_text().strip()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()
