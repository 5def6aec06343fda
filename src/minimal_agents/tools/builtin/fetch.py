"""Reading a web page from an allow-listed host."""

import asyncio
import socket
import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample
from ..base import Tool, ToolParameter

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

Resolve = Callable[[str], Awaitable[Sequence[str]]]

_MAX_REDIRECTS = 5
_EXAMPLE = ToolExample(
    {"url": "https://kites.example/hours"},
    task="Read https://kites.example/hours: when does the kite shop open?",
    result="Open from nine.",
    answer="It opens at nine.",
)


def fetch_tool(
    allow: Sequence[str],
    *,
    max_bytes: int = 2 * 2**20,
    seconds: float = 30.0,
    resolve: Resolve | None = None,
) -> Tool:
    """`fetch_url` for these domains, addresses and networks. `resolve` replaces DNS."""
    return _Fetch(allow, max_bytes, seconds, resolve or _system_resolve)


class _Fetch(Tool):
    risk = "network"
    zone = "network"
    untrusted = True
    idempotent = True
    examples = (_EXAMPLE,)

    def __init__(self, allow: Sequence[str], size: int, seconds: float, resolve: Resolve) -> None:
        from .allow_list import AllowList

        self._allow, self._size = AllowList(allow), size
        self._seconds, self._resolve, self.timeout = seconds, resolve, seconds + 30
        sites = ", ".join(self._allow.entries[:10]) or "no site"
        super().__init__("fetch_url", f"Read a web page on: {sites}.")

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("url")]

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        return f"GET {self._allow.check_url(self._prepare(arguments)['url'])}"

    async def run(self, parameters: dict[str, Any]) -> str:
        from aiohttp import ClientError

        url = self._allow.check_url(parameters["url"])
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(_MAX_REDIRECTS + 1):
                    addresses = await self._resolve(url.raw_host or "")
                    for address in addresses:
                        self._allow.check_address(url, address)
                    async with (
                        _pinned(addresses) as http,
                        http.get(url, allow_redirects=False) as reply,
                    ):
                        if reply.status // 100 != 3 or "Location" not in reply.headers:
                            return await self._read(reply)
                        url = self._allow.check_url(reply.headers["Location"], url)
        except TimeoutError:
            message = f"{url.host} took over {self._seconds:g} seconds."
            raise ToolError(
                ToolErrorCode.TIMEOUT, message, suggestion="Try another page."
            ) from None
        except (ClientError, OSError, zlib.error) as error:
            raise _failure(f"{url} could not be read: {error}") from None
        raise _failure(f"The page redirects more than {_MAX_REDIRECTS} times.")

    async def _read(self, reply: "ClientResponse") -> str:
        from .page_text import page_text

        if reply.status >= 300:
            code = ToolErrorCode.NOT_FOUND if reply.status == 404 else ToolErrorCode.EXECUTION_ERROR
            again = reply.status == 429 or reply.status >= 500
            raise ToolError(code, f"{reply.url} answered HTTP {reply.status}.", retryable=again)
        body = bytearray()
        while len(body) <= self._size and (chunk := await reply.content.read(65_536)):
            body += chunk
        raw, packing = bytes(body), reply.headers.get("Content-Encoding", "identity").lower()
        if packing != "identity" and 0 < len(raw) <= self._size:
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib
            raw = inflater.decompress(raw, self._size + 1)
            if len(raw) <= self._size and (not inflater.eof or inflater.unused_data.strip()):
                raise _failure("The page's compressed data is damaged.")
        if len(raw) > self._size:
            raise _failure(f"The page is over the limit of {self._size:,} bytes.")
        kind = reply.content_type
        text = await asyncio.to_thread(page_text, raw, kind, reply.charset, str(reply.url))
        if text is None or kind == "application/pdf":
            raise _failure(f"The page is {kind}, not text.")
        return text or "The page has no text. It may need JavaScript."


def _failure(message: str) -> ToolError:
    return ToolError(ToolErrorCode.EXECUTION_ERROR, message)


async def _system_resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


def _pinned(addresses: Sequence[str]) -> "ClientSession":
    """A client that never looks the name up again, since a second answer could differ."""
    from aiohttp import ClientSession, ClientTimeout, TCPConnector
    from aiohttp.abc import AbstractResolver, ResolveResult

    class Checked(AbstractResolver):
        async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
            families = {a: socket.AF_INET6 if ":" in a else socket.AF_INET for a in addresses}
            return [
                ResolveResult(hostname=host, host=a, port=port, family=f, proto=0, flags=0)
                for a, f in families.items()
            ]

        async def close(self) -> None:
            pass

    return ClientSession(
        connector=TCPConnector(resolver=Checked()),
        headers={"Accept-Encoding": "gzip", "User-Agent": "minimal-agents"},
        timeout=ClientTimeout(),
        auto_decompress=False,
    )
