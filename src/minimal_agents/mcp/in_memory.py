"""An MCP client with no server, for lessons and tests."""

from collections.abc import Callable
from typing import Any

from ..contracts.tools import ToolError, ToolErrorCode
from .adapter import MCPToolSpec


class InMemoryMCPClient:
    def __init__(self) -> None:
        self._tools: dict[str, tuple[MCPToolSpec, Callable[[dict[str, Any]], Any]]] = {}

    def register_tool(
        self,
        name: str,
        description: str,
        handler: Callable[[dict[str, Any]], Any],
        parameters: Any = None,
    ) -> None:
        """`handler` takes the arguments as one dict."""
        self._tools[name] = MCPToolSpec(name, description, parameters or {}), handler

    def list_tools(self) -> list[MCPToolSpec]:
        return [spec for spec, _ in self._tools.values()]

    def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        if name not in self._tools:
            raise ToolError(ToolErrorCode.NOT_FOUND, f"There is no MCP tool named {name!r}.")
        return self._tools[name][1](arguments or {})
