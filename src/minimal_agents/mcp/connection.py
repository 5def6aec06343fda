"""One server's connection, which lives on the background loop and is made again when it is lost."""

import asyncio
import contextlib
import contextvars
import importlib
import logging
import os
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..contracts.text import redact
from ..contracts.tools import ToolError, ToolErrorCode
from ..threads import background_loop, block_on, close_at_exit, in_thread

if TYPE_CHECKING:
    from .link import Link

T = TypeVar("T")
Json = dict[str, Any]
Request = Callable[[Any, Any], Awaitable[Any]]  # given the SDK's client and a progress callback

LONGEST_CALL = 3600  # seconds, however much progress is reported, unless `timeout` is longer
_HOLD_SECONDS = 24 * 3600  # for a person's answer, while the server waits inside a call
_INVALID_PARAMS = -32602
_TOO_LATE = "The server stopped waiting before the user answered, so it never got the answer."
_RELIST_SECONDS = 1  # between two listings, for a server that reports changes without end
# How the SDK reports, as if the server had said so, a reply that was cut or is not MCP.
_UNREADABLE = ("Failed to parse", "Unexpected content type")
_links: set["Link"] = set()


class About(NamedTuple):
    """What a server says of itself when a client connects."""

    capabilities: Json
    instructions: str


class _Call:
    """A request that is under way."""

    def __init__(self, link: "Link", request: Request, may_ask: bool) -> None:
        self.link, self.last_heard = link, time.monotonic()
        self.question, self.answer = asyncio.Future[Json](), asyncio.Future[Json]()
        self.task = asyncio.ensure_future(request(link.client, self._progressed))
        self.task.add_done_callback(self._ended)
        if may_ask:
            link.askers.add(self._ask)

    def _ended(self, task: asyncio.Future[Any]) -> None:
        self.link.askers.discard(self._ask)
        if not task.cancelled():
            task.exception()  # or asyncio reports the failure of a call that nobody came back to

    async def _ask(self, question: Json) -> Json:
        self.link.askers.discard(self._ask)
        self.question.set_result(question)
        return await self.answer

    def give(self, answer: Json) -> None:
        """Hand an answer to the server, unless it has stopped waiting. It may then ask again."""
        if not self.answer.done():
            self.answer.set_result(answer)
        self.question, self.answer = asyncio.Future(), asyncio.Future()
        if not self.task.done():
            self.link.askers.add(self._ask)

    async def _progressed(self, *progress: object, **named: object) -> None:
        self.last_heard = time.monotonic()

    async def wait(self, seconds: float) -> None:
        """Wait for the end of the request or its link, or a question. Progress adds time."""
        began, longest = time.monotonic(), max(seconds, LONGEST_CALL)
        events: list[asyncio.Future[Any]] = [self.task, self.link.owner, self.question]
        while not any(event.done() for event in events):
            deadline = min(max(began, self.last_heard) + seconds, began + longest)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"{longest if deadline == began + longest else seconds:g}")
            await asyncio.wait(events, timeout=left, return_when="FIRST_COMPLETED")


class Connection:
    """Its public coroutines may be awaited on any loop."""

    def __init__(
        self, name: str, kind: str, start_timeout: float, legacy: bool, **target: Any
    ) -> None:
        self._name, self._kind, self._start_timeout = name, kind, start_timeout
        self._target, self.title = target, f"The MCP server {name!r}"
        self._legacy = legacy
        self._link: Link | None = None
        self._closed = False
        self._held: dict[str, _Call] = {}
        self._warned: set[str] = set()
        self._followers: list[weakref.WeakMethod[Callable[[], Awaitable[None]]]] = []
        self._stale, self._relisting = False, asyncio.Lock()
        self._relister: asyncio.Task[None] | None = None

    async def about(self) -> About:
        client = (await _in_background(self._open())).client
        return About(_plain(client.server_capabilities), client.instructions or "")

    async def send(self, request: Request, seconds: float) -> Json:
        return await _in_background(self._send(request, seconds))

    async def call_tool(
        self, name: str, arguments: Json, seconds: float, paused: Json, answers: Json
    ) -> Json:
        """Call a tool, or go on with the call that returned `paused`.

        Return its result; or its questions, as `is_paused` tells; or, under "lost", why the server
        can no longer take the answers. If the tools change, they are listed before this returns.
        """
        state = paused.get("requestState")

        async def request(sdk: Any, progressed: Any) -> Any:
            from mcp import MCPError

            from .link import InputRequired

            try:
                given = {"input_responses": answers or None, "request_state": state}
                return await sdk.call_tool(name, arguments, progress_callback=progressed, **given)
            except InputRequired as questions:
                return questions.args[0]
            except MCPError as error:
                if state is None or error.code != _INVALID_PARAMS:
                    raise
                return {"lost": f"{self.title} no longer accepts the call that asked: {error}."}

        if "held" in paused:
            result = await _in_background(self._go_on(paused["held"], answers["0"], seconds))
        else:
            result = await _in_background(self._send(request, seconds, may_ask=True))
        await _in_background(self._relist())
        return result

    def warn(self, problem: str) -> None:
        """Report, once, a problem that does not stop the server's other tools."""
        if (text := redact(f"{self.title} {problem}")) not in self._warned:
            self._warned.add(text)
            logging.getLogger("minimal_agents").warning(text)

    def on_change(self, method: Callable[[], Awaitable[None]]) -> None:
        """Await `method` after each change of the tools. Its object is not kept alive."""
        self._followers.append(weakref.WeakMethod(method))
        if self._stale:
            background_loop().call_soon_threadsafe(self._tools_changed)

    def abandon(self) -> None:
        """Start closing, without a wait or a lock: the garbage collector calls this anywhere."""
        self._closed = True
        if self._link:
            self._link.owner.get_loop().call_soon_threadsafe(self._link.end)

    async def close(self) -> None:
        self._closed = True
        await self.disconnect()

    async def disconnect(self) -> None:
        """End the link, so that the next request makes a new one."""
        if self._link in _links:
            await self._link.close()

    def _tools_changed(self) -> None:
        async def relist() -> None:
            while self._stale and self._followers:
                await self._relist()
                await asyncio.sleep(_RELIST_SECONDS)

        self._stale = True
        if not self._relister or self._relister.done():
            self._relister = asyncio.create_task(relist(), context=contextvars.Context())

    async def _relist(self) -> None:
        async with self._relisting:
            if self._stale and self._followers:
                self._stale = False
                if self._link and self._link.ending.is_set():  # the next link lists them
                    return
                for follower in filter(None, [reference() for reference in self._followers]):
                    with contextlib.suppress(ToolError, OSError):  # then the last list stays
                        await follower()

    async def _open(self) -> "Link":
        if self._link is None:
            for module in (".transports", ".link"):
                await in_thread(importlib.import_module, module, __package__)
        from . import transports
        from .link import Link

        if self._closed:
            raise ConnectionRefusedError(f"The MCP client {self._name!r} has been closed.")
        link = earlier = self._link
        if link is None or link not in _links or link.ending.is_set():
            make = partial(getattr(transports, self._kind), **self._target)
            link = self._link = Link(
                make, self._start_timeout, self._tools_changed, self.warn, self._legacy
            )
            _links.add(link)
            link.owner.add_done_callback(lambda _: _links.discard(link))
        await link.settled.wait()
        if link.ending.is_set():  # "refused" tells the runtime that nothing was sent
            problem = f"Cannot connect to the MCP server {self._name!r}."
            raise ConnectionRefusedError(f"{problem} {await link.close()}")
        if earlier and link is not earlier:
            self._tools_changed()
        return link

    async def _send(self, request: Request, seconds: float, may_ask: bool = False) -> Json:
        for _ in range(2):
            call = _Call(await self._open(), request, may_ask)
            from mcp.shared.exceptions import SessionNotFoundError

            try:
                return await self._outcome(call, seconds)
            except SessionNotFoundError:  # the server rejected the request, so nothing has run
                call.link.ending.set()
        raise ConnectionRefusedError(f"{self.title} keeps forgetting its session.")

    def _hold(self, call: _Call) -> Json:
        """Keep a call whose server waits for an answer, and return its question."""

        def give_up() -> None:
            if self._held.pop(ticket, None):
                call.answer.cancel()
                call.task.cancel()

        ticket = secrets.token_hex(16)
        self._held[ticket] = call
        background_loop().call_later(_HOLD_SECONDS, give_up, context=contextvars.Context())
        request = {"method": "elicitation/create", "params": call.question.result()}
        return {"resultType": "input_required", "inputRequests": {"0": request}, "held": ticket}

    async def _go_on(self, ticket: str, answer: Json, seconds: float) -> Json:
        call = self._held.pop(ticket, None)
        ended = call is not None and call.task.done() and not call.task.exception()
        if not call or (not ended and (call.task.done() or call.link.ending.is_set())):
            return {"lost": f"{self.title} no longer has the call that asked."}
        late = ended or call.answer.done()  # the server has stopped waiting
        call.give(answer)
        result = await self._outcome(call, seconds)
        if late and not is_paused(result):
            result["content"].append({"type": "text", "text": _TOO_LATE})
        return result

    async def _outcome(self, call: _Call, seconds: float) -> Json:
        from mcp.shared import exceptions as sdk

        from . import oauth

        server, held = self.title, False
        try:
            await call.wait(seconds)
            if call.task.done():
                return _plain(call.task.result())
            if held := call.question.done():
                return self._hold(call)
        except TimeoutError as limit:
            raise TimeoutError(f"{server} did not answer within {limit} seconds.") from None
        except sdk.SessionNotFoundError:
            raise
        except oauth.OAuthError as error:  # the server rejected the request, or never got it
            raise ConnectionRefusedError(redact(f"{server}: {oauth.explain(error)}")) from None
        except sdk.ConnectionClosedError:
            pass
        except sdk.MCPError as error:
            if str(error).startswith(_UNREADABLE):
                message = f"{server} gave an answer that cannot be read: {error}"
                raise ConnectionError(redact(message)) from None
            message = redact(f"{server}: {error}{call.link.refusal()}")
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message) from None
        except ValueError as error:
            raise ConnectionError(f"{server} gave an answer that cannot be read: {error}") from None
        finally:
            if not held:
                call.answer.cancel()
                call.task.cancel()
        raise ConnectionError(
            f"{server} was lost during a call that may have run. {await call.link.close()}"
        )


async def _in_background(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))


def _plain(model: Any) -> Json:
    if isinstance(model, dict):
        return model
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))


def is_paused(result: Json) -> bool:
    return result.get("resultType") == "input_required"


@close_at_exit
def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(link.close() for link in list(_links)))

    if _links:
        block_on(close())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_links.clear)  # they remain the parent's
