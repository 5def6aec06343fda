"""The SDK's transports, each writing what would explain a failure into `diagnostics`.

Importing this module imports the SDK, which is slow.
"""

import logging
import os
import shutil
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from ..network import certificate_variables, proxy_variables
from . import oauth

_HERE = Path(__file__).parent
_TAIL_BYTES = 1500

# With no handler, Python prints a traceback for each stray line that a server writes.
logging.getLogger("mcp").addHandler(logging.NullHandler())


@asynccontextmanager
async def stdio(
    diagnostics: bytearray, command: str, args: list[str], cwd: str | None, env: dict[str, str]
) -> AsyncIterator[Any]:
    if cwd and not os.path.isdir(cwd):
        raise FileNotFoundError(f"There is no folder {cwd}. Correct `cwd`.")
    program = os.path.abspath(os.path.join(cwd or "", command)) if os.sep in command else command
    if not (found := shutil.which(program, path=env.get("PATH"))):
        raise FileNotFoundError(f"There is no program {command!r}. Install it, or give its path.")
    line = [found, *_through_launcher(Path(found), args)]
    if os.name == "posix":  # on Windows the SDK's job object does this work
        line = [sys.executable, "-I", "-S", str(_HERE / "guard.py"), str(os.getpid()), *line]
    env = proxy_variables() | certificate_variables() | env  # `npx` and `uvx` download with them
    server = StdioServerParameters(command=line[0], args=line[1:], cwd=cwd, env=env)
    reading, writing = os.pipe()
    drain = threading.Thread(target=_keep_tail, args=(reading, diagnostics), daemon=True)
    drain.start()
    try:
        with open(writing, "w") as errlog:
            async with stdio_client(server, errlog) as streams:
                yield streams
    finally:
        drain.join(0.05)  # the server has exited, so its last output is already in the pipe


def _through_launcher(program: Path, args: list[str]) -> list[str]:
    """Only our own interpreter is known to have the 2.x SDK."""
    ours = program.parent == Path(sys.executable).parent and program.name.startswith("python")
    for at, word in enumerate(args if ours else ()):
        if word == "-m" or word.endswith(".py"):
            return [*args[:at], "-P", str(_HERE / "launcher.py"), *args[at:]]
    return args


def _keep_tail(pipe: int, tail: bytearray) -> None:
    while chunk := os.read(pipe, 65536):
        tail[:] = (tail + chunk)[-_TAIL_BYTES:]
    os.close(pipe)


@asynccontextmanager
async def http(diagnostics: bytearray, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    async def examine(response: httpx2.Response) -> None:
        request, status = response.request, response.status_code
        if request.method != "POST":
            return
        diagnostics[:] = _advice(response, url, headers) if 400 <= status < 500 else b""
        if status == 400 and "mcp-session-id" in request.headers:
            if b"session" in (await response.aread()).lower():
                response.status_code = 404  # how the protocol says that a session has expired
        elif status >= 500 and b'"tools/call"' in request.content:
            raise ConnectionError(f"HTTP {status}")  # a gateway gave up; the server may not have

    auth = await oauth.stored_auth(url, headers)
    timeout, hooks = httpx2.Timeout(30, read=None), {"response": [examine]}
    async with (
        httpx2.AsyncClient(
            headers=headers, timeout=timeout, event_hooks=hooks, auth=auth
        ) as client,
        streamable_http_client(url, http_client=client) as streams,
    ):
        yield streams


@asynccontextmanager
async def sse(diagnostics: bytearray, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    auth = await oauth.stored_auth(url, headers)
    try:
        async with sse_client(url, headers, 30, sse_read_timeout=24 * 3600, auth=auth) as streams:
            yield streams
    except* httpx2.HTTPStatusError as errors:
        for error in errors.exceptions:
            if isinstance(error, httpx2.HTTPStatusError):
                diagnostics[:] = _advice(error.response, url, headers)
        raise


def _advice(response: httpx2.Response, url: str, headers: dict[str, str]) -> bytes:
    status, challenge = response.status_code, response.headers.get("www-authenticate", "")
    advice = "Check `headers`." if status in (401, 403) else "Check `url` and `transport`."
    if status == 401 and "bearer" in challenge.lower() and not oauth.has_own_token(headers):
        advice = f"Put a token in `headers`, or use OAuth. {oauth.advice(url)}"
    return f"HTTP {status}. {advice}".encode()
