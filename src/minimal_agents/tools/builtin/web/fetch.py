"""Reading a web page from an allow-listed host."""

import asyncio
import contextlib
import re
import socket
import zlib
from collections.abc import Awaitable, Callable, Sequence
from html.parser import HTMLParser
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample
from ...base import Tool, ToolParameter
from ..encoding import decode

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

_DECLARED = re.compile(rb"""(?i)<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""")
# Pages that declare these mean their supersets, or (Latin-1) are a server's untouched default.
_MEANT = {"gb2312": "gb18030", "gbk": "gb18030", "x-gbk": "gb18030", "iso-8859-1": ""}
_UNSEEN = {"script", "style", "template", "svg", "nav"}
_BLOCK = re.compile(r"p|div|br|hr|li|tr|d[dt]|h\d|pre|title|table|section|article|blockquote")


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


def page_text(raw: bytes, kind: str, charset: str | None, url: str) -> str | None:
    """None for binary data."""
    if not (guess := decode(raw)):
        return None
    text, declared = guess[0], _DECLARED.search(raw[:4096])
    for label in (charset or "", declared[1].decode() if declared else ""):
        with contextlib.suppress(LookupError, ValueError):
            if not guess[1].startswith("utf"):  # valid UTF-8 outranks a label
                text = raw.decode(_MEANT.get(label.lower(), label))
                break
    if "html" not in kind and not re.match(r"(?i)\s*<(!doctype )?html", text):
        return text
    reader = _Reader(url)
    reader.feed(text)
    reader.close()
    return "\n".join(line.rstrip() for line in "".join(reader.parts).split("\n") if line.strip())


class _Reader(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.parts = ["\n"]
        self._url, self._link = url, ""
        self._open = dict.fromkeys([*_UNSEEN, "pre"], 0)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._edge(tag, 1)
        if tag in ("td", "th") and self.parts[-1] != "\n":
            self.handle_data(" | ")
        elif tag == "a" and (href := dict(attrs).get("href")) and not href.startswith("#"):
            with contextlib.suppress(ValueError):
                self._link = urljoin(self._url, href)

    def handle_endtag(self, tag: str) -> None:
        self._edge(tag, -1)
        if tag == "a":
            self.handle_data(f" ({self._link})" if self._link.startswith("http") else "")
            self._link = ""

    def handle_data(self, data: str) -> None:
        if not self._open["pre"]:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self.parts[-1][-1] in " \n" else data
        if data and not any(self._open[tag] for tag in _UNSEEN):
            self.parts.append(data)

    def _edge(self, tag: str, step: int) -> None:
        if tag in self._open:
            self._open[tag] = max(0, self._open[tag] + step)
        if _BLOCK.fullmatch(tag):
            self.parts.append("\n")
