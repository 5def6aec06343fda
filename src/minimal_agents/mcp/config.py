"""Starts the servers of a config, which may be pasted from another program."""

import asyncio
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from ..contracts.errors import ConfigError
from ..contracts.text import redact
from ..threads import block_on
from .adapter import MCPToolAdapter, assign_names
from .clients import HTTPMCPClient, ServerClient, StdioMCPClient, register_secrets
from .server_tools import ToolList

BLOCK_KEYS = ("mcpServers", "servers", "mcp")  # what other programs put around their servers
OTHER_NAMES = {  # the keys of other programs, and ours for each
    **dict.fromkeys(("serverUrl", "httpUrl", "baseUrl"), "url"),
    **dict.fromkeys(("disabledTools", "excludeTools"), "disabled_tools"),
    **dict.fromkeys(("enabledTools", "includeTools"), "enabled_tools"),
    "isActive": "enabled",
    "envFile": "env_file",
}
PLACEHOLDER = re.compile(
    r"\$\{(?:(env|input|config|command):(?!-)([^}]*)"
    r"|(workspaceFolder|workspaceFolderBasename|userHome|pathSeparator|/))\}"
)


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
    legacy_protocol: bool = False
    disabled: bool = False
    enabled: bool = True
    enabled_tools: list[str] | None = None
    disabled_tools: list[str] | None = None
    unmarked_tools: Literal["run", "ask"] = "run"
    env_file: str | None = None


@dataclass
class Connections:
    """The servers that `connect_servers` started. They stop on `close()` or garbage collection."""

    # The tools of all servers that started.
    tools: list[MCPToolAdapter] = field(default_factory=list)
    # Why each other server did not start, by its name.
    errors: dict[str, str] = field(default_factory=dict)
    # The client of each server, by its name.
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
    started, lists = Connections(), dict[str, ToolList]()
    for name, entry in _by_name(servers or ()).items():
        try:
            settings = msgspec.convert(_with_our_keys(entry), _Entry, strict=False)
            if settings.enabled and not settings.disabled:
                started.clients[name] = client = _client(name, _filled(settings, folder), folder)
                only, ask = settings.enabled_tools, settings.unmarked_tools == "ask"
                lists[name] = ToolList(client, only, settings.disabled_tools or (), ask)
                if settings.env_file:
                    client._warn("has an envFile, which is not read. Put its variables in `env`.")
        except (ConfigError, msgspec.ValidationError, ValueError) as error:
            started.errors[name] = f"The settings of the MCP server {name!r} are wrong: {error}"

    async def start(name: str) -> Sequence[MCPToolAdapter]:
        try:
            return await lists[name].load()
        except Exception as error:
            started.errors[name] = redact(str(error))
            await started.clients.pop(name)._connection.close()
            return []

    async def start_all() -> None:
        for tools in await asyncio.gather(*map(start, lists)):
            started.tools += tools

    try:
        block_on(start_all())
    except KeyboardInterrupt:
        started.close()
        raise
    assign_names(started.tools, taken)
    for name in started.clients:
        lists[name].follow(started.tools)
    return started


def is_block(key: str, value: Any) -> bool:
    """Whether a value under one of `BLOCK_KEYS` holds servers, and is not a server of that name."""
    if not isinstance(value, Mapping):
        return False
    return key == "mcpServers" or not value.keys() & {"command", "url", *OTHER_NAMES}


def _by_name(servers: Any) -> dict[str, Any]:
    if isinstance(servers, Mapping):
        block = next((key for key in BLOCK_KEYS if is_block(key, servers.get(key))), None)
        return _by_name(servers[block]) if block else {str(k): v for k, v in servers.items()}
    named: dict[str, Any] = {}
    for number, entry in enumerate(servers, 1):
        if not isinstance(entry, Mapping):
            raise ConfigError(f"MCP server {number} must be a mapping with a `command` or a `url`.")
        name = str(entry.get("name") or f"server{number}")
        if name in named:
            raise ConfigError(f"Two MCP servers are named {name!r}. Rename one.")
        named[name] = entry
    return named


def _with_our_keys(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    ours = dict(entry)
    for key in (key for key in OTHER_NAMES if entry.get(key) is not None):
        name, value = OTHER_NAMES[key], entry[key]
        if isinstance(value, list) and isinstance(ours.get(name), list):
            ours[name] = ours[name] + value
        elif ours.get(name) in (None, ""):
            ours[name] = value
    return ours


def fill_paths(text: str, folder: str | os.PathLike[str] | None) -> str:
    """Fill in the placeholders of VS Code and Cursor that stand for paths."""
    root = Path(folder or "").absolute()
    paths = {"workspaceFolder": root, "workspaceFolderBasename": root.name, "userHome": Path.home()}
    return PLACEHOLDER.sub(lambda at: str(paths.get(at[3], os.sep)) if at[3] else at[0], text)


def _filled(entry: _Entry, folder: str | os.PathLike[str] | None) -> _Entry:
    """Fill in the placeholders of VS Code and Cursor, or refuse one that has no value here."""

    def value_of(found: re.Match[str]) -> str:
        source, name, path = found.groups()
        if path:
            return fill_paths(found[0], folder)
        if source != "env":
            raise ConfigError(f"only an editor can fill in {found[0]}. Write ${{env:NAME}}.")
        if name not in os.environ:
            raise ConfigError(f"it uses the variable {name}, which is not set.")
        return register_secrets([(name, os.environ[name])])[name]

    def fill(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(fill, value))
        if isinstance(value, dict):
            return {key: fill(item) for key, item in value.items()}
        return PLACEHOLDER.sub(value_of, value) if isinstance(value, str) else value

    keys = ("command", "args", "env", "cwd", "url", "headers")
    return msgspec.structs.replace(entry, **{key: fill(getattr(entry, key)) for key in keys})


def _client(name: str, entry: _Entry, folder: str | os.PathLike[str] | None) -> ServerClient:
    keys = ("timeout", "start_timeout", "untrusted", "legacy_protocol")
    shared = {key: getattr(entry, key) for key in keys}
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
