"""Clients of real servers. Each connects when it is first used."""

import os
import re
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from ..contracts.errors import ConfigError
from ..contracts.text import keep_secret
from ..contracts.tools import ToolContext, ToolError, ToolResponse
from ..providers.http.endpoint import is_loopback
from ..threads import block_on
from .adapter import MCPToolAdapter, MCPToolSpec
from .connection import Connection
from .results import block_text, tool_response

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
        return block_on(self._specs())

    def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> ToolResponse:
        """Raises `ConnectionError` or `TimeoutError` if it is unknown whether the tool ran."""
        return block_on(self._call(name, arguments or {}))

    def list_resources(self) -> list[dict[str, Any]]:
        """Entries have a `uri`, or a `uriTemplate` to fill in."""
        return block_on(self._resources())

    def read_resource(self, uri: str) -> str:
        return block_on(self._read(uri))

    def list_prompts(self) -> list[dict[str, Any]]:
        return block_on(self._offered("prompts", "list_prompts"))

    def get_prompt(self, name: str, arguments: dict[str, Any] | None = None) -> str:
        return block_on(self._prompt(name, arguments))

    def close(self) -> None:
        block_on(self._connection.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def _ask(self, method: str, *args: Any, **options: Any) -> dict[str, Any]:
        result = await self._connection.send(
            lambda sdk: getattr(sdk, method)(*args, **options), self.timeout
        )
        return dict(result.model_dump(mode="json", by_alias=True, exclude_none=True))

    async def _list(self, method: str) -> list[dict[str, Any]]:
        field, key = _LISTINGS[method]
        entries: dict[str, Any] = {}
        cursors: list[str | None] = [None]
        while len(cursors) <= _MAX_PAGES:
            page = await self._ask(method, cursor=cursors[-1])
            entries |= {entry[key]: entry for entry in page[field]}
            if page.get("nextCursor") in cursors:  # "" is a cursor like any other
                break
            cursors.append(page["nextCursor"])
        return list(entries.values())

    async def _offered(self, capability: str, method: str) -> list[dict[str, Any]]:
        async def declared(sdk: Any) -> bool:
            return getattr(sdk.server_capabilities, capability) is not None

        try:
            return await self._list(method)
        except ToolError:  # a server need not have every kind of thing, unless it promised tools
            if capability == "tools" and await self._connection.send(declared, self.timeout):
                raise
            return []

    async def _specs(self) -> list[MCPToolSpec]:
        return [
            MCPToolSpec(
                t["name"], t.get("description", ""), t["inputSchema"], t.get("annotations", {})
            )
            for t in await self._offered("tools", "list_tools")
        ]

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResponse:
        return tool_response(await self._ask("call_tool", name, arguments))

    async def _resources(self) -> list[dict[str, Any]]:
        fixed = await self._offered("resources", "list_resources")
        return fixed + await self._offered("resources", "list_resource_templates")

    async def _read(self, uri: str) -> str:
        return "\n".join(map(block_text, (await self._ask("read_resource", uri))["contents"]))

    async def _prompt(self, name: str, arguments: dict[str, Any] | None = None) -> str:
        texts = {key: str(value) for key, value in (arguments or {}).items()}
        messages = (await self._ask("get_prompt", name, texts))["messages"]
        return "\n\n".join(f"{m['role']}: {block_text(m['content'])}" for m in messages)

    def _make_tools(self) -> list[MCPToolAdapter]:
        return block_on(self._tools())

    async def _tools(self) -> list[MCPToolAdapter]:
        tools: list[MCPToolAdapter] = [
            _ServerTool(self, spec, partial(self._call, spec.name)) for spec in await self._specs()
        ]

        def add(name: str, about: str, call: Callable[..., Any], **fields: str) -> None:
            properties = {field: {"type": kind} for field, kind in fields.items()}
            schema = {"properties": properties, "required": list(fields)[:1]}
            spec = MCPToolSpec(name, f"{about} of the {self.name} server.", schema, _READS)
            tools.append(_ServerTool(self, spec, lambda values: call(**values)))

        async def prompt(prompt: str, arguments: dict[str, Any] | None = None) -> str:
            return await self._prompt(prompt, arguments)

        if await self._resources():
            add("list_resources", "List the resources (documents and data)", self._resources)
            add("read_resource", "Read, by its URI, a resource", self._read, uri="string")
        if await self._offered("prompts", "list_prompts"):
            add("list_prompts", "List the prompt templates", partial(self._list, "list_prompts"))
            add(
                "get_prompt",
                "Fill in a prompt template",
                prompt,
                prompt="string",
                arguments="object",
            )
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
    """A server run as a child process. It gets `env`, and of ours only PATH, HOME and the like."""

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
            env=_noting_secrets((env or {}).items()),
        )
        super().__init__(name, connection, timeout, untrusted, remote=False)


class HTTPMCPClient(ServerClient):
    """A server reached by streamable HTTP, or by the older SSE transport."""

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
        _noting_secrets([*parse_qsl(parts.query), ("password", parts.password or "")])
        name, sent = name or parts.hostname, _noting_secrets((headers or {}).items())
        connection = Connection(name, transport, start_timeout, url=url, headers=sent)
        super().__init__(name, connection, timeout, untrusted, not is_loopback(url))


def _noting_secrets(pairs: Iterable[tuple[str, Any]]) -> dict[str, str]:
    texts = {
        str(key): str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in pairs
        if value is not None
    }
    for key, text in texts.items():
        if _SECRET.search(key):
            keep_secret(re.sub(r"(?i)^(bearer|basic|token) +", "", text.strip()))
    return texts
