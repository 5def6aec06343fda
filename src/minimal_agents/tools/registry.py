"""A named collection of tools."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolErrorCode, ToolResponse
from .base import Tool
from .direct import run_directly
from .function import FunctionTool, as_tool


class ToolRegistry:
    """Tools in registration order. Registering a name again replaces that tool, in its place."""

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]] = ()) -> None:
        self._tools: dict[str, Tool] = {}
        self._off: set[str] = set()
        self._notes: dict[str, Any] = {}
        for source in tools:
            made = as_tool(source)
            if self._tools.setdefault(made.name, made) is not made:
                raise ConfigError(
                    f'Two tools are named {made.name}. Rename one: tool(function, name="...").'
                )
            self.register_tool(made)

    def __iter__(self) -> Iterator[Tool]:
        """The tools that are switched on."""
        tools = self._tools.copy()  # an MCP server's changes come from another thread
        return iter([tool for name, tool in tools.items() if name not in self._off])

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __len__(self) -> int:
        return len(self._tools)

    def __bool__(self) -> bool:
        return True  # `registry or ToolRegistry()` must keep an empty one that is filled later

    def register_tool(self, tool: Tool | Callable[..., Any]) -> Tool:
        """Add a tool or a plain function, and return it as a `Tool`."""
        made = as_tool(tool)
        self._tools[made.name] = made
        if added_to := getattr(made, "added_to", None):  # an MCP server's tool list may change
            added_to(self)
        return made

    def register_function(
        self,
        func_or_name: Callable[..., Any] | str | None = None,
        description: str | None = None,
        func: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
    ) -> Tool:
        """Add a function, given as `(function)` or `(name, description, function)`."""
        return self.register_tool(FunctionTool(func_or_name, description, func, name=name))

    def unregister(self, name: str) -> None:
        """Remove a tool. An unknown name is ignored."""
        self._tools.pop(name, None)

    def disable(self, name: str) -> None:
        """Switch a tool off, even in mid-run. It keeps its place in the order."""
        if name not in self._tools:
            raise ConfigError(f"There is no tool named {name!r} to switch off.")
        self._off.add(name)

    def enable(self, name: str) -> None:
        """Switch a disabled tool on again."""
        self._off.discard(name)

    def get_tool(self, name: str) -> Tool | None:
        """Return the tool with this name, even if it is disabled, or None."""
        return self._tools.get(name)

    def list_tools(self) -> list[str]:
        """Return the sorted names of all tools, including disabled ones."""
        return sorted(self._tools)

    def to_openai_tools(self) -> list[dict[str, Any]]:
        """Return the enabled tools in the format of OpenAI's `tools` list."""
        return [tool.to_openai_schema() for tool in self]

    def execute_tool(
        self, name: str, parameters: dict[str, Any] | str | None = None
    ) -> ToolResponse:
        """Check the arguments, run the tool and wait. Outside a run, no policy or log applies."""
        if (tool := self._tools.get(name)) is None:
            known = ", ".join(self.list_tools()) or "none"
            message = f"There is no tool named {name!r}. The tools are: {known}."
            return ToolResponse.error(ToolErrorCode.NOT_FOUND, message)
        if name in self._off:
            return ToolResponse.error(ToolErrorCode.PERMISSION_DENIED, f"{name} is switched off.")
        if isinstance(parameters, str):
            parameters = _from_text(tool, parameters)
        return run_directly(tool, {} if parameters is None else parameters, self._notes)


def _from_text(tool: Tool, text: str) -> dict[str, Any]:
    """A JSON object is the arguments. Other text is the value of the first parameter."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {next(iter(tool.get_schema().get("properties", ())), "input"): text}
