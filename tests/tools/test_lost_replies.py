"""Which failures leave a call's outcome unknown, with real clients and a server that misbehaves."""

import asyncio
import contextlib
import http.client
import socket
import struct
import threading
import urllib.request

import aiohttp
import httpx
import httpx2
import pytest
import requests

from minimal_agents import tool
from minimal_agents.tools import ToolError
from tests.support.scripts import call, scripted

WAIT = 0.3
REPLIES = {
    "close": b"",
    "reset": b"",
    "silence": b"",
    "garbage": b"HTT\r\n\r\n",
    "short": b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{",
    "chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n{",
    "gateway": b"HTTP/1.1 504 Timeout\r\nContent-Length: 0\r\n\r\n",
    "declined": b"HTTP/1.1 402 No\r\nContent-Length: 0\r\n\r\n",
}


async def with_aiohttp(url):
    limits = aiohttp.ClientTimeout(connect=WAIT, sock_read=WAIT)
    async with aiohttp.ClientSession(timeout=limits) as client, client.post(url) as reply:
        reply.raise_for_status()
        await reply.read()


async def with_async_httpx(url):
    async with httpx.AsyncClient(timeout=WAIT, trust_env=False) as client:
        (await client.post(url)).raise_for_status()


def with_urllib(url):
    try:
        with urllib.request.urlopen(url, b"", WAIT) as reply:
            reply.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


CLIENTS = {
    "urllib": with_urllib,
    "httpx": lambda url: httpx.post(url, timeout=WAIT).raise_for_status(),
    "httpx2": lambda url: httpx2.post(url, timeout=WAIT).raise_for_status(),
    "async httpx": lambda url: asyncio.run(with_async_httpx(url)),
    "requests": lambda url: requests.post(url, timeout=WAIT).raise_for_status(),
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@contextlib.contextmanager
def server(fault):
    def answer():
        with listener.accept()[0] as peer:
            peer.recv(65536)
            peer.sendall(REPLIES[fault])
            if fault == "reset":
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if fault == "silence":
                peer.recv(1)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if fault != "refused":
            listener.listen()
        if fault in REPLIES:
            threading.Thread(target=answer, daemon=True).start()
        scheme = "https" if fault == "no handshake" else "http"
        yield f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/"


def asks_before_repeating(attempt):
    """Whether an equal call waits for a person, after a first one in which `attempt` raised."""
    attempts = [attempt, lambda: "paid"]
    pay = tool(lambda: attempts.pop(0)(), name="pay", risk="write")
    agent, _ = scripted([call("pay"), call("pay"), "Done."], [pay], mode="auto")
    result = asyncio.run(agent.session().send("Go"))
    assert len(attempts) == len(result.pending)
    return [asked.kind for asked in result.pending] == ["unknown_outcome"]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", [*REPLIES, "refused", "no handshake"])
def test_only_a_request_that_may_have_taken_effect_is_unknown(client, fault):
    def attempt():
        try:
            CLIENTS[client](url)
        except Exception as error:
            raise ToolError("execution_failed", "The payment failed.") from error

    known = fault in ("declined", "refused", "no handshake")
    with server(fault) as url:
        assert asks_before_repeating(attempt) != known


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("faults", [("silence", "refused"), ("refused", "reset")])
def test_a_refused_attempt_does_not_vouch_for_another(client, faults):
    def attempt():
        try:
            CLIENTS[client](first)
        except Exception:
            CLIENTS[client](second)

    with server(faults[0]) as first, server(faults[1]) as second:
        assert asks_before_repeating(attempt)


def in_a_circle(inner):
    outer = ValueError()
    outer.__cause__, inner.__cause__ = inner, outer
    return outer


@pytest.mark.parametrize(
    "wrap",
    [
        urllib.error.URLError,
        lambda inner: RuntimeError("Failed", inner),
        lambda inner: ExceptionGroup("Failed", [ValueError(), ExceptionGroup("", [inner])]),
        in_a_circle,
    ],
)
@pytest.mark.parametrize(
    ("inner", "unknown"),
    [(lambda: http.client.IncompleteRead(b""), True), (socket.gaierror, False), (KeyError, False)],
)
def test_a_cause_is_found_however_it_is_wrapped(wrap, inner, unknown):
    def attempt():
        raise wrap(inner())

    assert asks_before_repeating(attempt) == unknown
