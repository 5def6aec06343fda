"""Sends one HTTP request over a pooled connection, and feeds the response to a reader."""

import asyncio
import contextlib
import os
import ssl
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from ...contracts.messages import LLMResponse
from ...threads import close_at_exit, leave_to_the_parent
from ..reader import Reader
from ..wire_json import decode, encode
from .endpoint import Endpoint
from .failures import Failure, RetryPolicy, classify

MAX_REPLY_BYTES = 128 * 2**20
_MAX_ERROR_BYTES = 2**18
_ONE_WRITE_BYTES = 2**16
_PADDING = b"\xef\xbb\xbf \t\r\n"  # a byte order mark, or white space sent as a keep-alive
_USAGE_SECONDS = 5  # usage follows the finish reason
_HANG_UP_SECONDS = 0.25  # reading to the end lets the connection be used again
_Pool = tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]
_pools: dict[tuple[int, asyncio.AbstractEventLoop], _Pool] = {}  # a fork must not share sockets


class _Blocks(aiohttp.Payload):
    """A body of known length that is written without being joined."""

    @property
    def size(self) -> int:
        return sum(map(len, self._value))

    async def write(self, writer: AbstractStreamWriter) -> None:
        for block in self._value:
            await writer.write(block)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)


async def post(
    endpoint: Endpoint,
    path: str,
    headers: dict[str, str],
    body: list[bytes],
    reader: Reader,
    policy: RetryPolicy,
) -> LLMResponse:
    """Post a body and return the reader's result, or raise `Failure`."""
    client = await session()
    route = f" through the proxy {Endpoint(endpoint.proxy).shown}" if endpoint.proxy else ""

    def send() -> Awaitable[aiohttp.ClientResponse]:
        return client.post(
            endpoint.url(path),
            data=_Blocks(body) if sum(map(len, body)) > _ONE_WRITE_BYTES else b"".join(body),
            headers={"Content-Type": "application/json", **headers},
            proxy=endpoint.proxy,
            allow_redirects=False,  # the conversation goes only where the user said
            timeout=aiohttp.ClientTimeout(connect=policy.connect),
        )

    try:
        async with (
            asyncio.timeout(policy.first_token) as deadline,
            await _connect(send, route) as response,
        ):
            if response.status >= 300:
                failure = await _refusal(response)
                failure.detail += route  # the refusal may be the proxy's own
                raise failure
            await _read(response, reader, deadline, policy)
    except TimeoutError:
        if not reader.finished:
            awaited = "the rest" if reader.progress else "the first token"
            raise Failure("cut", f"timed out waiting for {awaited}", retries=1) from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        if not reader.finished:
            raise Failure("cut", "the connection was lost") from None
    return reader.result()


async def _connect(
    send: Callable[[], Awaitable[aiohttp.ClientResponse]], route: str, resend: bool = True
) -> aiohttp.ClientResponse:
    try:
        return await send()
    except aiohttp.ClientSSLError as error:
        raise Failure("unreachable", f"TLS failed{route}: {error.__cause__}") from None
    except aiohttp.ClientConnectorDNSError:
        raise Failure("unreachable", f"the host was not found{route}", retries=1) from None
    except aiohttp.ClientConnectorError as error:
        cause = os.strerror(error.errno) if error.errno else "no connection"
        raise Failure("unreachable", cause + route, retries=2) from None
    except aiohttp.ConnectionTimeoutError:
        raise Failure("unreachable", f"connecting timed out{route}", retries=1) from None
    except aiohttp.ClientHttpProxyError as error:
        raise Failure("unreachable", f"no way{route}", status=error.status, retries=1) from None
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
        if resend:  # most often an idle connection that the server had closed
            return await _connect(send, route, resend=False)
        raise Failure("unreachable", f"it hung up without answering{route}", retries=3) from None
    except aiohttp.ClientResponseError:
        raise Failure("unreachable", f"the answer{route} is not HTTP") from None
    except ValueError:
        problem = "the URL is malformed, or has a password beside the API key"
        raise Failure("unreachable", problem + route) from None


async def _refusal(response: aiohttp.ClientResponse) -> Failure:
    if response.status < 400:
        target = Endpoint(response.headers.get("location", "")).shown
        return Failure("unreachable", f"it redirects to {target}", status=response.status)
    body = b""
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):  # the status alone is enough
        async with asyncio.timeout(_USAGE_SECONDS):
            while len(body) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                body += chunk
    text = body.decode(errors="replace").strip().removeprefix("data:")
    return classify(response.status, decode(text) or text, response.headers)


async def _read(
    response: aiohttp.ClientResponse, reader: Reader, deadline: asyncio.Timeout, policy: RetryPolicy
) -> None:
    """Feed the body to the reader. Its first byte gives its type, as servers mislabel it."""
    clock, events = asyncio.get_running_loop().time, EventStream()
    held = bytearray()
    streamed, size, progress, content_due, ending = False, 0, 0, 0.0, float("inf")
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise Failure("cut", f"it passed {MAX_REPLY_BYTES >> 20} MiB", retries=0)
        if not streamed:
            held += chunk if held else chunk.lstrip(_PADDING)
            if held[:1] == b"<":
                raise Failure("unusable", "it sent a web page")
            if not held or held.startswith((b"{", b"[")):
                continue
            streamed, chunk = True, bytes(held)
        for data in events.feed(chunk):
            reader.event(data)
        now = clock()
        if reader.progress != progress:
            progress, content_due, ending = reader.progress, now + policy.stall, float("inf")
        if response.content.at_eof():
            break
        if reader.finished:
            ending = min(ending, now + (_HANG_UP_SECONDS if reader.closed else _USAGE_SECONDS))
            deadline.reschedule(ending)
        elif progress:
            deadline.reschedule(min(content_due, now + policy.silence))
    if held and not streamed:
        if not isinstance(body := decode(bytes(held)), dict | list):
            raise Failure("cut", "the JSON was not whole")
        reader.whole(body if isinstance(body, dict) else {"error": body})
    for data in events.end():
        reader.event(data)
    if not (reader.finished or reader.progress or "event-stream" in response.content_type) and held:
        raise classify(200, held[:1000].decode(errors="replace"), otherwise="unusable")


class EventStream:
    """Parses server-sent events from chunks of bytes, and returns each event's data."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = self._is_error = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # Splitting bytes, not text, keeps line separators such as U+2028 inside their JSON strings.
        *lines, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0] = b"".join((*self._partial, lines[0]))
            self._partial.clear()
        self._partial.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"error:"):  # older llama.cpp
                events.append(_as_error(line[6:]))
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif not line:
                if data := b"\n".join(self._data).strip():
                    events.append(_as_error(data) if self._is_error else data)
                self._data, self._is_error = [], False
        return events

    def end(self) -> list[bytes]:
        """Return a last event that lacks its blank line. It may be incomplete."""
        return self.feed(b"\n\n\n") if self._data or any(self._partial) else []


def _as_error(data: bytes) -> bytes:
    """Wrap an error event's data so that a reader recognises it as an error."""
    return encode({"error": data.decode(errors="replace").strip()})


async def session() -> aiohttp.ClientSession:
    """Return this event loop's connection pool, which is closed when the loop ends."""
    key = os.getpid(), asyncio.get_running_loop()
    if key not in _pools:
        _close_pools_of_closed_loops()
        connector = aiohttp.TCPConnector(limit=0, ssl=_certificates())
        client = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        _pools[key] = client, _until_shutdown(key, client)
        await anext(_pools[key][1])
    return _pools[key][0]


def _certificates() -> ssl.SSLContext | bool:
    """Trust the system's certificate store, and any that SSL_CERT_FILE adds."""
    if sys.platform == "linux":  # the default is that store; truststore rereads it per connection
        return True
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_default_verify_paths()
    return context


async def _until_shutdown(
    key: tuple[int, asyncio.AbstractEventLoop], client: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    # A loop has no hook for its end, but `asyncio.run` closes its suspended generators.
    try:
        yield
    finally:
        _pools.pop(key, None)
        await client.close()


def _close_pools_of_closed_loops() -> None:
    """Close without awaiting: a closed loop has no pending I/O, so one step finishes."""
    for (_, loop), (_, closer) in list(_pools.items()):
        if loop.is_closed():
            with contextlib.suppress(StopIteration, RuntimeError):
                closer.aclose().send(None)


@close_at_exit
def _close_all() -> None:
    _close_pools_of_closed_loops()
    for (pid, loop), (client, _) in list(_pools.items()):
        with contextlib.suppress(RuntimeError, TimeoutError):
            if pid == os.getpid() and loop.is_running():
                asyncio.run_coroutine_threadsafe(client.close(), loop).result(1)
            elif pid == os.getpid():
                loop.run_until_complete(client.close())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: leave_to_the_parent(*_pools.items()))
