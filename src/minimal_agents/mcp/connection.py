"""One server's connection, which lives on the background loop and is made again when it is lost."""

import asyncio
import atexit
import contextlib
import contextvars
import importlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from ..contracts.text import redact
from ..contracts.tools import ToolError, ToolErrorCode
from ..threads import background_loop, block_on, in_thread

Request = Callable[[Any], Awaitable[Any]]  # given the SDK's client

_CLOSE_SECONDS = 3
# How the SDK reports, as if the server had said so, a reply that was cut or is not MCP.
_UNREADABLE = ("Failed to parse", "Unexpected content type")
_links: set["_Link"] = set()


class _Link:
    """One connection attempt. A single task opens and closes it, as the SDK requires."""

    def __init__(self, transport: Callable[[bytearray], Any], seconds: float) -> None:
        import anyio

        self.client: Any = None
        self.settled, self.ending = asyncio.Event(), asyncio.Event()
        self._cause, self._diagnostics = "", bytearray()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        # An empty context, or the task would keep alive the run that happened to start it.
        self.owner = asyncio.create_task(self._own(transport), context=contextvars.Context())
        _links.add(self)

    def end(self) -> None:
        self.ending.set()
        grace = _CLOSE_SECONDS if self.client else 0
        self._scope.deadline = min(self._scope.deadline, self.owner.get_loop().time() + grace)

    async def close(self) -> str:
        """Close the link, and return why it ended."""
        self.end()
        await asyncio.wait([self.owner])
        diagnostics = self._diagnostics.decode(errors="replace").strip()
        return redact(f"{self._cause or 'The connection closed.'}\n{diagnostics}".strip())

    async def _own(self, transport: Callable[[bytearray], Any]) -> None:
        from mcp import Client

        try:
            with self._scope:
                watched = self._watch(transport(self._diagnostics))
                async with Client(watched, cache=None, validate_tool_results=False) as client:
                    self.client, self._scope.deadline = client, math.inf
                    self.settled.set()
                    await self.ending.wait()
            if self.client is None:
                self._cause = "It did not answer in time. If it is slow, raise `start_timeout`."
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self._cause = str(error) or type(error).__name__
        finally:
            self.ending.set()
            self.settled.set()
            _links.discard(self)

    @contextlib.asynccontextmanager
    async def _watch(self, transport: Any) -> AsyncIterator[Any]:
        """Notice a server that exits while idle, so that the next call reconnects first."""
        import anyio

        sender, receiver = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with sender, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await sender.send(message)
            self.ending.set()

        with sender, receiver:
            async with transport as (incoming, outgoing), anyio.create_task_group() as group:
                group.start_soon(relay, incoming)
                yield receiver, outgoing
                group.cancel_scope.cancel()


class Connection:
    def __init__(self, name: str, kind: str, start_timeout: float, **target: Any) -> None:
        self._name, self._kind, self._start_timeout = name, kind, start_timeout
        self._target = target
        self._link: _Link | None = None
        self._closed = False

    async def send(self, request: Request, seconds: float) -> Any:
        """Make a request from any loop."""
        work = self._send(request, seconds)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))

    def abandon(self) -> None:
        """Start closing, without a wait or a lock: the garbage collector calls this anywhere."""
        self._closed = True
        if self._link:
            self._link.owner.get_loop().call_soon_threadsafe(self._link.end)

    async def close(self) -> None:
        self._closed = True
        if self._link in _links:
            await self._link.close()

    async def _open(self) -> _Link:
        if self._link is None:
            await in_thread(importlib.import_module, ".transports", __package__)
        from . import transports

        if self._closed:
            raise ConnectionRefusedError(f"The MCP client {self._name!r} has been closed.")
        link = self._link
        if link is None or link not in _links or link.ending.is_set():
            make = getattr(transports, self._kind)
            link = self._link = _Link(partial(make, **self._target), self._start_timeout)
        await link.settled.wait()
        if link.ending.is_set():  # "refused" tells the runtime that nothing was sent
            problem = f"Cannot connect to the MCP server {self._name!r}."
            raise ConnectionRefusedError(f"{problem} {await link.close()}")
        return link

    async def _send(self, request: Request, seconds: float, again: bool = True) -> Any:
        link, server = await self._open(), f"The MCP server {self._name!r}"
        from mcp.shared import exceptions as sdk

        call = asyncio.ensure_future(request(link.client))
        try:
            await asyncio.wait([call, link.owner], timeout=seconds, return_when="FIRST_COMPLETED")
            if call.done():
                return call.result()
            if not link.owner.done():
                raise TimeoutError(f"{server} did not answer within {seconds:g} seconds.")
        except sdk.SessionNotFoundError:  # the server rejected the request, so nothing has run
            link.ending.set()
            if again:
                return await self._send(request, seconds, again=False)
            raise ConnectionRefusedError(f"{server} keeps forgetting its session.") from None
        except sdk.ConnectionClosedError:
            pass
        except sdk.MCPError as error:
            if str(error).startswith(_UNREADABLE):
                message = f"{server} gave an answer that cannot be read: {error}"
                raise ConnectionError(redact(message)) from None
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, redact(f"{server}: {error}")) from None
        except ValueError as error:
            raise ConnectionError(f"{server} gave an answer that cannot be read: {error}") from None
        finally:
            call.cancel()
        raise ConnectionError(
            f"{server} was lost during a call that may have run. {await link.close()}"
        )


@atexit.register
def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(link.close() for link in list(_links)))

    if _links:
        block_on(close())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_links.clear)  # they remain the parent's
