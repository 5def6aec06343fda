"""One session of the SDK's client, and the handling of what a server sends unasked.

Importing this module imports the SDK, which is slow.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any

import anyio
from mcp import Client, MCPError
from mcp.client import NotificationFilter
from mcp.client.subscriptions import SubscriptionLost
from mcp.types import INVALID_REQUEST, ElicitResult, ErrorData, Implementation
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from ..contracts.text import redact
from .oauth import OAuthError, explain

_CLOSE_SECONDS = 3
_LISTEN_SECONDS = 2  # to wait for a subscription to start, and before it is made again
_USED_KEYS = ("name", "description", "annotations")  # of a tool, beside its schema


class InputRequired(Exception):
    """Carries a tool call's questions past the SDK, which would want their answers at once."""


class Link:
    """One connection attempt. A single task opens and closes it, as the SDK requires."""

    def __init__(
        self,
        transport: Callable[[bytearray], Any],
        seconds: float,
        tools_changed: Callable[[], None],
        warn: Callable[[str], None],
        legacy: bool,
    ) -> None:
        self.client: Any = None
        self.settled, self.ending = asyncio.Event(), asyncio.Event()
        self._tools_changed, self._warn, self._legacy = tools_changed, warn, legacy
        # One for each tool call under way that is not waiting for an answer already.
        self.askers: set[Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]] = set()
        self._cause, self._diagnostics = "", bytearray()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        # An empty context, or the task would keep alive the run that happened to start it.
        self.owner = asyncio.create_task(self._own(transport), context=contextvars.Context())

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

    def refusal(self) -> str:
        """Give the advice for a request that got a 401. The next link reads the tokens again."""
        if not self._diagnostics.startswith(b"HTTP 401"):
            return ""
        self.end()
        return f" {self._diagnostics.decode()}"

    async def _own(self, transport: Callable[[bytearray], Any]) -> None:
        try:
            with self._scope:
                client = Client(
                    self._watch(transport(self._diagnostics)),
                    mode="legacy" if self._legacy else "auto",
                    cache=None,
                    validate_tool_results=False,
                    client_info=Implementation(
                        name="minimal-agents", version=version("minimal-agents")
                    ),
                    elicitation_callback=self._elicit,
                    middleware=[self._examine_result, NotificationFilter(self._notice)],
                )
                async with client, anyio.create_task_group() as group:
                    self.client, self._scope.deadline = client, math.inf
                    listening = asyncio.Event()
                    group.start_soon(self._listen, listening)
                    with anyio.move_on_after(_LISTEN_SECONDS):
                        await listening.wait()
                    self.settled.set()
                    await self.ending.wait()
                    group.cancel_scope.cancel()
            if self.client is None:
                self._cause = "It did not answer in time. If it is slow, raise `start_timeout`."
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            said = explain(error) if isinstance(error, OAuthError) else str(error)
            self._cause = said or type(error).__name__
        finally:
            self.ending.set()
            self.settled.set()

    @contextlib.asynccontextmanager
    async def _watch(self, transport: Any) -> AsyncIterator[Any]:
        """Notice a server that exits while idle, so that the next call reconnects first."""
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

    async def _listen(self, listening: asyncio.Event) -> None:
        """Subscribe to changes of the tools. Before 2026-07-28, servers send them unasked."""
        tools = self.client.server_capabilities.tools
        wanted = tools and tools.list_changed and self.client.session.discover_result
        with contextlib.suppress(MCPError, OAuthError):
            while wanted:
                with contextlib.suppress(SubscriptionLost):
                    async with self.client.listen(tools_list_changed=True) as events:
                        if self.settled.is_set():  # a change may have been missed
                            self._tools_changed()
                        listening.set()
                        async for _ in events:  # `_notice` has seen each of them
                            pass
                listening.set()
                await asyncio.sleep(_LISTEN_SECONDS)
        listening.set()

    async def _elicit(self, context: Any, params: Any) -> ElicitResult | ErrorData:
        """Pass a question to its call. The older protocol does not say which call that is."""
        if self.client is None or self.client.session.discover_result or not self.askers:
            return ElicitResult(action="cancel")
        if len(self.askers) > 1:  # a guess could show one user's question to another
            message = "Several calls were under way, so nobody was asked. Make this call alone."
            return ErrorData(code=INVALID_REQUEST, message=message)
        (ask,) = self.askers
        question = params.model_dump(mode="json", by_alias=True, exclude_none=True)
        return ElicitResult(**await ask(question))

    def _notice(self, message: Any) -> Any:
        """This runs in the order of the wire, so a change is known before the call's result."""
        if message.method == "notifications/tools/list_changed":
            self._tools_changed()
        return message

    async def _examine_result(self, message: Any, send: Any) -> Any:
        result = await send(message)
        if message.method == "tools/call" and result.get("resultType") == "input_required":
            validate_server_result("tools/call", message.context.protocol_version, result)
            raise InputRequired(result)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            version, empty = message.context.protocol_version, {**result, "tools": []}
            validate_server_result("tools/list", version, empty)
            tools = (self._checked(tool, version, empty) for tool in result["tools"])
            return {**result, "tools": list(filter(None, tools))}
        return result

    def _checked(self, given: Any, version: str, page: dict[str, Any]) -> dict[str, Any] | None:
        """Complete a tool's definition or leave it out, or the SDK would refuse the whole list."""
        given = given if isinstance(given, dict) else {}
        tool = {key: given[key] for key in _USED_KEYS if given.get(key) is not None}
        tool["inputSchema"] = schema = given.get("inputSchema") or {}
        if isinstance(schema, dict):
            unset = [key for key in ("type", "properties", "required") if schema.get(key) is None]
            tool["inputSchema"] = {"type": "object"} | {
                k: schema[k] for k in schema if k not in unset
            }
        try:
            validate_server_result("tools/list", version, {**page, "tools": [tool]})
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc'][2:]))}: {fault['msg']}"
            self._warn(
                f"has a tool {tool.get('name', 'with no name')}, which is left out. {cause}."
            )
            return None
        return tool
