"""Reading a web page from an allow-listed host."""

import asyncio
import contextlib
import re
import socket
import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from ....contracts.tools import Risk, ToolContext, ToolError, ToolErrorCode, ToolExample
from ....decoding import decode
from ...base import Tool, ToolParameter
from ...direct import DirectContext

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

Resolve = Callable[[str], Awaitable[Sequence[str]]]

_MAX_BYTES = 2 * 2**20
_SECONDS = 30.0
_MAX_REDIRECTS = 5
_EXAMPLE = ToolExample(
    {"url": "https://kites.example/hours"},
    task="Read https://kites.example/hours: when does the kite shop open?",
    result="Open from nine.",
    answer="It opens at nine.",
)

_MAX_DEPTH = 200  # the converter is recursive
_MAX_ELEMENTS = 100_000
_MAX_NUMBERED = 5_000  # the converter takes quadratic time on numbered lists and header rows
_MAX_ADDED = 10_000_000  # characters by which the Markdown may outgrow the page
_DECLARED = re.compile(rb"""(?i)<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""")
# Pages that declare these mean their supersets, or (Latin-1) are a server's untouched default.
_MEANT = {"gb2312": "gb18030", "gbk": "gb18030", "x-gbk": "gb18030", "iso-8859-1": ""}
_INDENTING = {"blockquote", "ol", "li", "dd"}
_UNSEEN = ["script", "style", "template", "svg", "nav", "img", "video"]


def fetch_tool(
    allow: Sequence[str],
    *,
    max_bytes: int = _MAX_BYTES,
    seconds: float = _SECONDS,
    resolve: Resolve | None = None,
) -> Tool:
    """Make `fetch_url` for the domains, addresses and networks given. `resolve` replaces DNS."""
    return Fetch(allow or (), max_bytes, seconds, resolve)


class Fetch(Tool):
    risk: Risk | None = "network"
    zone = "network"
    untrusted = True
    idempotent = True
    examples = (_EXAMPLE,)

    def __init__(
        self,
        allow: Sequence[str] | None,
        size: int = _MAX_BYTES,
        seconds: float = _SECONDS,
        resolve: Resolve | None = None,
    ) -> None:
        from .allow_list import AllowList

        self._allow, self._size = AllowList(allow), size
        self._seconds, self.timeout = seconds, seconds + 30
        self._resolve = resolve or _system_resolve
        sites = ", ".join(self._allow.entries[:10]) or "no site"
        super().__init__("fetch_url", f"Read a web page on: {sites}.")

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("url")]

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        return f"GET {self._allow.check_url(self._prepare(arguments)['url'])}"

    async def admit(self, url: "URL", context: ToolContext) -> None:
        """Raise `ToolError` to refuse a URL that the list allows, before its name is looked up."""

    async def run(self, parameters: dict[str, Any]) -> str:
        return await self.run_in_context(parameters, DirectContext())

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        from aiohttp import ClientError

        url = self._allow.check_url(values["url"])
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(_MAX_REDIRECTS + 1):
                    await self.admit(url, context)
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
            advice = "Try another page."
            raise ToolError(ToolErrorCode.TIMEOUT, message, suggestion=advice) from None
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
        return await asyncio.to_thread(_page_text, raw, kind, reply.charset, str(reply.url))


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


def _page_text(raw: bytes, kind: str, charset: str | None, url: str) -> str:
    """Decode a page, and convert it to Markdown if it is HTML."""
    decoded, declared = decode(raw), _DECLARED.search(raw[:4096])
    if decoded is None or kind == "application/pdf":
        raise _failure(f"The page is {kind}, not text.")
    # A declared charset outranks a guess, but not valid Unicode: declarations are often stale.
    labels = [declared[1].decode() if declared else "", charset or ""]  # the last one wins
    for label in () if decoded.encoding.startswith("utf") else labels:
        with contextlib.suppress(LookupError, ValueError):
            stated = decode(raw, _MEANT.get(label.lower(), label) or decoded.encoding)
            decoded = stated if stated and "\ufffd" not in stated.text else decoded
    text = decoded.text
    if "html" in kind or re.match(r"(?i)\s*<(!doctype )?html", text):
        text = _markdown(text, url)
    return text + decoded.notice if text else "The page has no text. It may need JavaScript."


def _check_limit(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise _failure(f"The page has {count:,} {what}, over the limit of {limit:,}.")


def _markdown(html: str, url: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    _check_limit(len(re.findall("<[a-zA-Z]", html)), "elements", _MAX_ELEMENTS)  # parsing is slow
    # Python's own parser nests the cells and items whose end tags a page leaves out.
    page = BeautifulSoup(f"<!doctype html>{html}", "lxml")
    size, added, depths, indents = 0, 0, {id(page): 0}, {id(page): 0}
    for tag in page.find_all(True):
        depths[id(tag)] = depths[id(tag.parent)] + 1
        # Every line in a list or a quote is indented, and every link gets the page's address.
        indent = 4 + len(str(tag.get("start", ""))) if tag.name in _INDENTING else 0
        indents[id(tag)] = indent = indents[id(tag.parent)] + indent
        lines = 1 + sum(text.count("\n") for text in tag.children if isinstance(text, str))
        added += lines * indent + len(url) * (tag.name == "a")
        span = str(tag.get("colspan", ""))
        size += max(1, min(1000, int(span))) if span.isdecimal() else 1
    numbered = len(page.select("ol > li, thead > tr"))
    _check_limit(max(depths.values()), "levels of nesting", _MAX_DEPTH)
    _check_limit(size, "elements", _MAX_ELEMENTS)
    _check_limit(numbered, "numbered list items and header rows", _MAX_NUMBERED)
    _check_limit(added, "characters of indentation and link addresses", _MAX_ADDED)
    for tag in page.find_all(_UNSEEN):
        tag.extract()
    for link in page.find_all("a", href=True):
        href = str(link.attrs.pop("href"))
        with contextlib.suppress(ValueError):
            if not href.startswith("#") and (target := urljoin(url, href)).startswith("http"):
                link["href"] = target
    options: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False}
    options |= {"heading_style": "atx", "wrap": True, "wrap_width": None}  # a paragraph is one line
    return str(MarkdownConverter(**options).convert_soup(page)).strip()
