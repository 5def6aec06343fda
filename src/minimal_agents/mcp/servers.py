"""The servers that a config names, started together."""

import asyncio
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from ..contracts.errors import ConfigError
from ..contracts.text import redact
from ..threads import block_on
from .adapter import MCPToolAdapter, assign_names
from .clients import HTTPMCPClient, ServerClient, StdioMCPClient


class _Entry(msgspec.Struct):
    """One server's settings. Other keys belong to other readers of the same config."""

    command: str = ""
    args: list[str | int | float] | None = None
    env: dict[str, Any] | None = None
    cwd: str | None = None
    url: str = ""
    headers: dict[str, Any] | None = None
    transport: str = ""
    type: str = ""  # what `mcpServers` blocks call the transport
    timeout: float = 120
    start_timeout: float = 60
    untrusted: bool = False
    disabled: bool = False


@dataclass
class Connections:
    """The servers that `connect_servers` started. They stop on `close()` or garbage collection."""

    tools: list[MCPToolAdapter] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by server name
    clients: dict[str, ServerClient] = field(default_factory=dict)

    def close(self) -> None:
        """Close every client, and stop the servers that they started."""
        for client in self.clients.values():  # all at once
            client._connection.abandon()
        for client in self.clients.values():
            client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def connect_servers(
    servers: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None,
    *,
    folder: str | os.PathLike[str] | None = None,
    taken: Iterable[str] = (),
) -> Connections:
    """Start a list of servers, or an `mcpServers` block. No tool gets a name that is `taken`."""
    started = Connections()
    for name, entry in _by_name(servers or ()).items():
        try:
            settings = msgspec.convert(entry, _Entry, strict=False)
            if not settings.disabled:
                started.clients[name] = _client(name, settings, folder)
        except (ConfigError, msgspec.ValidationError, ValueError) as error:
            started.errors[name] = f"The settings of the MCP server {name!r} are wrong: {error}"

    async def start(name: str, client: ServerClient) -> list[MCPToolAdapter]:
        try:
            return await client._tools()
        except Exception as error:
            started.errors[name] = redact(str(error))
            await started.clients.pop(name)._connection.close()
            return []

    async def start_all() -> None:
        for tools in await asyncio.gather(*(start(*pair) for pair in started.clients.items())):
            started.tools += tools

    try:
        block_on(start_all())
    except KeyboardInterrupt:
        started.close()
        raise
    assign_names(started.tools, taken)
    return started


def _by_name(servers: Any) -> dict[str, Any]:
    if isinstance(servers, Mapping):
        return {str(name): entry for name, entry in servers.get("mcpServers", servers).items()}
    named: dict[str, Any] = {}
    for number, entry in enumerate(servers, 1):
        if not isinstance(entry, Mapping):
            raise ConfigError(f"MCP server {number} must be a mapping with a `command` or a `url`.")
        name = str(entry.get("name") or f"server{number}")
        if name in named:
            raise ConfigError(f"Two MCP servers are named {name!r}. Rename one.")
        named[name] = entry
    return named


def _client(name: str, entry: _Entry, folder: str | os.PathLike[str] | None) -> ServerClient:
    shared = {key: getattr(entry, key) for key in ("timeout", "start_timeout", "untrusted")}
    kind: Any = (entry.transport or entry.type).lower()
    if entry.url and kind != "stdio":
        kind = kind or ("sse" if entry.url.split("?")[0].rstrip("/").endswith("/sse") else "http")
        kind = "http" if kind.startswith("streamable") else kind
        return HTTPMCPClient(entry.url, entry.headers, name=name, transport=kind, **shared)
    if not entry.command or kind not in ("", "stdio"):
        raise ConfigError("give a `command` for the transport stdio, or a `url` for http or sse.")
    command, cwd = os.path.expanduser(entry.command), os.path.expanduser(entry.cwd or "")
    if folder is not None:
        cwd = str(Path(folder, cwd))
        if command in ("python", "python3"):
            command = sys.executable
        elif os.path.dirname(command):
            command = os.path.abspath(Path(folder, command))
    args = [str(word) for word in entry.args or ()]
    return StdioMCPClient(command, args, cwd, entry.env, name=name, **shared)
