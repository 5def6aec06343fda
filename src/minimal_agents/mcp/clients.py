"""Clients of MCP servers, made one by one or from a config, and the conversion of results."""

import asyncio
import base64
import os
import re
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec.structs import replace

from ..contracts.errors import ConfigError
from ..contracts.messages import Image
from ..contracts.text import as_text, keep_secret, redact
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ..providers.http.endpoint import is_loopback
from ..threads import block_on
from .adapter import MCPToolAdapter, MCPToolSpec, assign_names
from .connection import Connection

_MAX_PAGES = 100
_SECRET = re.compile(r"(authorization|cookie|key|token|secret|passw(or)?d|_pat)$", re.IGNORECASE)
_LISTINGS = {  # the SDK's method: the field of its result, and what identifies an entry
    "list_tools": ("tools", "name"),
    "list_prompts": ("prompts", "name"),
    "list_resources": ("resources", "uri"),
    "list_resource_templates": ("resourceTemplates", "uriTemplate"),
}
_READS = {"readOnlyHint": True}


class ServerClient:
    def __init__(
        self, name: str, connection: Connection, timeout: float, untrusted: bool, remote: bool
    ) -> None:
        self.name, self.timeout, self.untrusted = name, timeout, untrusted
        self._connection, self._remote = connection, remote
        weakref.finalize(self, connection.abandon).atexit = False

    def list_tools(self) -> list[MCPToolSpec]:
        """Return the server's tools."""
        return block_on(self._specs())

    def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> ToolResponse:
        """Call a tool. After a `ConnectionError` or `TimeoutError`, it may have run."""
        return block_on(self._call(name, arguments or {}))

    def list_resources(self) -> list[dict[str, Any]]:
        """Return the server's resources. Each has a `uri`, or a `uriTemplate` to fill in."""
        return block_on(self._resources())

    def read_resource(self, uri: str) -> str:
        """Return the text of a resource. Binary content becomes a short marker."""
        return block_on(self._read(uri))

    def list_prompts(self) -> list[dict[str, Any]]:
        """Return the server's prompt templates."""
        return block_on(self._list_if_supported("prompts", "list_prompts"))

    def get_prompt(self, name: str, arguments: dict[str, Any] | None = None) -> str:
        """Fill in a prompt template, and return its messages as text."""
        return block_on(self._prompt(name, arguments))

    def close(self) -> None:
        """Close the connection, and stop the server if this client started it."""
        block_on(self._connection.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def _request(self, method: str, *args: Any, **options: Any) -> dict[str, Any]:
        result = await self._connection.send(
            lambda sdk: getattr(sdk, method)(*args, **options), self.timeout
        )
        return dict(result.model_dump(mode="json", by_alias=True, exclude_none=True))

    async def _list(self, method: str) -> list[dict[str, Any]]:
        field, key = _LISTINGS[method]
        entries: dict[str, Any] = {}
        cursors: list[str | None] = [None]
        while len(cursors) <= _MAX_PAGES:
            page = await self._request(method, cursor=cursors[-1])
            entries |= {entry[key]: entry for entry in page[field]}
            if page.get("nextCursor") in cursors:  # "" is a cursor like any other
                break
            cursors.append(page["nextCursor"])
        return list(entries.values())

    async def _list_if_supported(self, capability: str, method: str) -> list[dict[str, Any]]:
        async def declared(sdk: Any) -> bool:
            return getattr(sdk.server_capabilities, capability) is not None

        try:
            return await self._list(method)
        except ToolError:  # an error only if the server declared that it has tools
            if capability == "tools" and await self._connection.send(declared, self.timeout):
                raise
            return []

    async def _specs(self) -> list[MCPToolSpec]:
        return [
            MCPToolSpec(
                t["name"], t.get("description", ""), t["inputSchema"], t.get("annotations", {})
            )
            for t in await self._list_if_supported("tools", "list_tools")
        ]

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResponse:
        return _tool_response(await self._request("call_tool", name, arguments))

    async def _resources(self) -> list[dict[str, Any]]:
        fixed = await self._list_if_supported("resources", "list_resources")
        return fixed + await self._list_if_supported("resources", "list_resource_templates")

    async def _read(self, uri: str) -> str:
        return "\n".join(map(_block_text, (await self._request("read_resource", uri))["contents"]))

    async def _prompt(self, prompt: str, arguments: dict[str, Any] | None = None) -> str:
        texts = {key: str(value) for key, value in (arguments or {}).items()}
        messages = (await self._request("get_prompt", prompt, texts))["messages"]
        return "\n\n".join(f"{m['role']}: {_block_text(m['content'])}" for m in messages)

    async def _tools_of_server(self) -> list[MCPToolAdapter]:
        tools: list[MCPToolAdapter] = [
            _ServerTool(self, spec, partial(self._call, spec.name)) for spec in await self._specs()
        ]

        def add(name: str, about: str, call: Callable[..., Any], **fields: str) -> None:
            properties = {field: {"type": kind} for field, kind in fields.items()}
            schema = {"properties": properties, "required": list(fields)[:1]}
            spec = MCPToolSpec(name, f"{about} of the {self.name} server.", schema, _READS)
            tools.append(_ServerTool(self, spec, lambda values: call(**values)))

        if await self._resources():
            add("list_resources", "List the resources (documents and data)", self._resources)
            add("read_resource", "Read, by its URI, a resource", self._read, uri="string")
        if await self._list_if_supported("prompts", "list_prompts"):
            add("list_prompts", "List the prompt templates", partial(self._list, "list_prompts"))
            fields = {"prompt": "string", "arguments": "object"}
            add("get_prompt", "Fill in a prompt template", self._prompt, **fields)
        return tools


class _ServerTool(MCPToolAdapter):
    def __init__(
        self, client: ServerClient, spec: MCPToolSpec, call: Callable[[Any], Awaitable[Any]]
    ) -> None:
        super().__init__(client, spec)
        self._call, hints = call, spec.annotations
        self.server, self.timeout, self.untrusted = client.name, client.timeout, client.untrusted
        self.risk = "read" if hints.get("readOnlyHint") else None
        # The protocol gives destructiveHint no meaning on a tool that only reads.
        self.confirm = self.risk is None and bool(hints.get("destructiveHint"))
        self.idempotent = bool(hints.get("idempotentHint"))
        self.outbound = client._remote or bool(hints.get("openWorldHint"))

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        return await self._call(values)


class StdioMCPClient(ServerClient):
    """A client that runs its server as a child process, with `env`, PATH, HOME and little else."""

    def __init__(
        self,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, Any] | None = None,
        *,
        name: str = "",
        timeout: float = 120,
        start_timeout: float = 60,
        untrusted: bool = False,
    ) -> None:
        if isinstance(args, str):
            raise ConfigError(f"`args` must be a list, such as {args.split()}.")
        name = name or os.path.basename(command)
        connection = Connection(
            name,
            "stdio",
            start_timeout,
            command=os.fspath(command),
            args=[str(word) for word in args or ()],
            cwd=os.path.abspath(cwd) if cwd else None,
            env=_register_secrets((env or {}).items()),
        )
        super().__init__(name, connection, timeout, untrusted, remote=False)


class HTTPMCPClient(ServerClient):
    """A client of a server that speaks streamable HTTP, or the older SSE transport."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, Any] | None = None,
        *,
        name: str = "",
        transport: Literal["http", "sse"] = "http",
        timeout: float = 120,
        start_timeout: float = 60,
        untrusted: bool = False,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError("An MCP server's `url` must start with http:// or https://.")
        if transport not in ("http", "sse"):
            raise ConfigError(f"With a `url`, `transport` is http or sse, not {transport!r}.")
        _register_secrets([*parse_qsl(parts.query), ("password", parts.password or "")])
        name, sent = name or parts.hostname, _register_secrets((headers or {}).items())
        connection = Connection(name, transport, start_timeout, url=url, headers=sent)
        super().__init__(name, connection, timeout, untrusted, not is_loopback(url))


def _register_secrets(pairs: Iterable[tuple[str, Any]]) -> dict[str, str]:
    texts = {
        str(key): str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in pairs
        if value is not None
    }
    for key, text in texts.items():
        if _SECRET.search(key):
            keep_secret(re.sub(r"(?i)^(bearer|basic|token) +", "", text.strip()))
    return texts


def _tool_response(result: dict[str, Any]) -> ToolResponse:
    text = "\n".join(map(_block_text, result.get("content", ())))
    structured = result.get("structuredContent")
    data: dict[str, Any] = {}
    if structured is not None:
        data = structured if isinstance(structured, dict) else {"output": structured}
        text = text or as_text(structured)
    if result.get("isError"):
        message = text or "The tool failed and gave no reason."
        return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message, data=data)
    response = ToolResponse.success(text or "The tool returned nothing.", data)
    return replace(response, images=tuple(filter(None, map(_image, result.get("content", ())))))


def _image(block: dict[str, Any]) -> Image | None:
    try:
        is_image = block["type"] == "image"
        return Image.from_bytes(base64.b64decode(block["data"])) if is_image else None
    except (ValueError, KeyError):  # vendors do not accept this format, so only its marker stays
        return None


def _block_text(block: dict[str, Any]) -> str:
    """A content block or a resource's contents as text. Binary data becomes a short marker."""
    block = block.get("resource", block)
    if "text" in block:
        return str(block["text"])
    if block.get("type") == "resource_link":
        return f"[resource {block.get('name', '')}: {block['uri']}]"
    size = len((block.get("data") or block.get("blob") or "").rstrip("=")) * 3 // 4
    return f"[{block.get('mimeType', 'binary data')}, {size} bytes]"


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
            return await client._tools_of_server()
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
