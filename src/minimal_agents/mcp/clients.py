"""Clients of MCP servers, and the conversion of their results."""

import base64
import os
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from msgspec.structs import replace

from ..contracts.errors import ConfigError
from ..contracts.messages import Image
from ..contracts.text import as_text, keep_secret
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ..providers.http.endpoint import is_loopback
from ..threads import block_on
from .adapter import MCPToolSpec
from .connection import Connection
from .elicitation import ServerCall, explain_unsent_question

_MAX_PAGES = 100
_SECRET = re.compile(r"(authorization|cookie|key|token|secret|passw(or)?d|_pat)$", re.IGNORECASE)
_LISTINGS = {  # the SDK's method: the field of its result, and what identifies an entry
    "list_tools": ("tools", "name"),
    "list_prompts": ("prompts", "name"),
    "list_resources": ("resources", "uri"),
    "list_resource_templates": ("resourceTemplates", "uriTemplate"),
}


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
        return await self._connection.send(
            lambda sdk, _: getattr(sdk, method)(*args, **options), self.timeout
        )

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
        """List what the server has declared. Some serve tools without declaring them."""
        declared = capability in (await self._connection.about()).capabilities
        try:
            return await self._list(method) if declared or capability == "tools" else []
        except (ToolError, TimeoutError) as error:
            if declared and (capability == "tools" or isinstance(error, TimeoutError)):
                raise
            return []

    def _warn(self, problem: str) -> None:
        self._connection.warn(problem)

    async def _specs(self) -> list[MCPToolSpec]:
        return [
            MCPToolSpec(
                t["name"], t.get("description", ""), t["inputSchema"], t.get("annotations", {})
            )
            for t in await self._list_if_supported("tools", "list_tools")
        ]

    async def _call(
        self,
        name: str,
        arguments: dict[str, Any],
        context: ToolContext | None = None,
        repeatable: bool = False,
    ) -> ToolResponse:
        call = ServerCall(self._connection, name, arguments, self.timeout, repeatable)
        try:
            return explain_unsent_question(_tool_response(await call.result(context)))
        except ToolError as error:
            error.response = explain_unsent_question(error.response)
            error.args = (error.response.text,)
            raise

    async def _resources(self) -> list[dict[str, Any]]:
        fixed = await self._list_if_supported("resources", "list_resources")
        return fixed + await self._list_if_supported("resources", "list_resource_templates")

    async def _read(self, uri: str) -> str:
        return "\n".join(map(_block_text, (await self._request("read_resource", uri))["contents"]))

    async def _prompt(self, prompt: str, arguments: dict[str, Any] | None = None) -> str:
        texts = {key: str(value) for key, value in (arguments or {}).items()}
        messages = (await self._request("get_prompt", prompt, texts))["messages"]
        return "\n\n".join(f"{m['role']}: {_block_text(m['content'])}" for m in messages)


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
        legacy_protocol: bool = False,
    ) -> None:
        if isinstance(args, str):
            raise ConfigError(f"`args` must be a list, such as {args.split()}.")
        name = name or os.path.basename(command)
        connection = Connection(
            name,
            "stdio",
            start_timeout,
            legacy_protocol,
            command=os.fspath(command),
            args=[str(word) for word in args or ()],
            cwd=os.path.abspath(cwd) if cwd else None,
            env=register_secrets((env or {}).items()),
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
        legacy_protocol: bool = False,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError("An MCP server's `url` must start with http:// or https://.")
        if transport not in ("http", "sse"):
            raise ConfigError(f"With a `url`, `transport` is http or sse, not {transport!r}.")
        register_secrets([*parse_qsl(parts.query), ("password", parts.password or "")])
        name, sent = name or parts.hostname, register_secrets((headers or {}).items())
        connection = Connection(
            name, transport, start_timeout, legacy_protocol, url=url, headers=sent
        )
        super().__init__(name, connection, timeout, untrusted, not is_loopback(url))
        self._url, self._headers = url, sent

    def sign_in(self, scopes: Sequence[str] = ()) -> None:
        """Sign in with OAuth, in this machine's browser. The tokens are stored for later runs."""
        from . import oauth

        block_on(oauth.sign_in(self._url, self._headers, scopes))
        block_on(self._connection.disconnect())

    def sign_out(self) -> None:
        """Delete this server's stored tokens, and revoke them if its authorisation server can."""
        from . import oauth

        block_on(self._connection.disconnect())
        block_on(oauth.sign_out(self._url))


def register_secrets(pairs: Iterable[tuple[str, Any]]) -> dict[str, str]:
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
