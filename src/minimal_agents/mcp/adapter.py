"""Turns the tools of an MCP client into `Tool`s, and has a client that needs no server."""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ..threads import call_for
from ..tools.base import Tool, ToolParameter, parameters_of, wants_whole_dict
from ..tools.direct import run_directly

_LONGEST_NAME = 64  # the strictest vendor's limit


@dataclass(frozen=True)
class MCPToolSpec:
    """A tool as an MCP server lists it."""

    name: str  # the tool's name on its server
    description: str = ""  # what the tool does
    parameters: Any = field(default_factory=dict)  # a JSON Schema, or a list of `ToolParameter`
    # The server's hints about the tool, such as readOnlyHint.
    annotations: dict[str, Any] = field(default_factory=dict)


class MCPClient(Protocol):
    def list_tools(self) -> list[MCPToolSpec]: ...

    def call_tool(self, name: str, arguments: dict[str, Any], /) -> Any: ...


class MCPToolAdapter(Tool):
    """One tool of an MCP client as a `Tool`, named `prefix` plus the tool's own name."""

    zone = "mcp"
    server = ""  # the name of its server. It is empty for an in-memory client

    def __init__(self, client: MCPClient, spec: MCPToolSpec, prefix: str = "mcp_") -> None:
        super().__init__(prefix + spec.name, spec.description)
        self.client, self.spec = client, spec

    def get_schema(self) -> dict[str, Any]:
        given = self.spec.parameters
        if not isinstance(given, dict):
            return super().get_schema()
        if "properties" not in given and all(isinstance(v, dict) for v in given.values()):
            given = {"properties": given}  # only the properties were given
        return {"type": "object", "properties": {}, **given}

    def get_parameters(self) -> list[ToolParameter]:
        given = self.spec.parameters
        if not isinstance(given, dict):
            return [p if isinstance(p, ToolParameter) else ToolParameter(**p) for p in given]
        return parameters_of(self.get_schema(), defaults=False)  # the server applies its own

    def run(self, parameters: dict[str, Any]) -> ToolResponse:
        return run_directly(self, parameters)

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        return await call_for(self, self.client.call_tool, self.spec.name, values)


def assign_names(
    tools: Sequence[MCPToolAdapter], taken: Iterable[str] = (), prefix: str = "mcp_"
) -> None:
    """Give each tool the shortest name that every vendor accepts and no other tool resembles."""
    used = {_normalized(name) for name in taken}
    for tool in tools:  # a rule must hold whether or not the server that clashes is up
        tool.also_called = (prefix + tool.spec.name, f"{prefix}{tool.server}_{tool.spec.name}")
    for form in ("{name}", "{server}_{name}"):
        wanted = [_legal(prefix + form.format(server=t.server, name=t.spec.name)) for t in tools]
        counts, left = Counter(map(_normalized, wanted)), []
        for tool, name in zip(tools, wanted, strict=True):
            tool.name = name
            if counts[_normalized(name)] > 1 or _normalized(name) in used:
                left.append(tool)
            else:
                used.add(_normalized(name))
        tools = left
    for tool in tools:
        while _normalized(tool.name) in used or counts[_normalized(tool.name)] > 1:
            tool.name = _with_hash(tool.name, repr((tool.server, tool.spec.name, tool.name)))
        used.add(_normalized(tool.name))


def _legal(name: str) -> str:
    clean = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return clean if name.isascii() and len(clean) <= _LONGEST_NAME else _with_hash(clean, name)


def _with_hash(name: str, identity: str) -> str:
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:6]
    return f"{name[: _LONGEST_NAME - 7].rstrip('_')}_{digest}"


def _normalized(name: str) -> str:
    return name.lower().replace("-", "_")


class InMemoryMCPClient:
    """An MCP client whose tools are local functions, for lessons and tests."""

    def __init__(self) -> None:
        self._tools: dict[str, tuple[MCPToolSpec, Callable[..., Any]]] = {}

    def register_tool(
        self,
        name: str,
        description: str,
        handler: Callable[..., Any],
        parameters: Any = None,
    ) -> None:
        """Add a tool. `handler` takes the arguments by name, or else as one dict."""
        self._tools[name] = MCPToolSpec(name, description, parameters or {}), handler

    def list_tools(self) -> list[MCPToolSpec]:
        """Return the registered tools."""
        return [spec for spec, _ in self._tools.values()]

    def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        """Run a tool's handler and return its value. An unknown name raises `ToolError`."""
        if name not in self._tools:
            raise ToolError(ToolErrorCode.NOT_FOUND, f"There is no MCP tool named {name!r}.")
        (spec, handler), values = self._tools[name], arguments or {}
        fields = MCPToolAdapter(self, spec).get_schema()["properties"]
        return handler(**values) if _takes_names(handler, fields, values) else handler(values)


def _takes_names(
    handler: Callable[..., Any], fields: dict[str, Any], values: dict[str, Any]
) -> bool:
    """Whether a handler wants named arguments, and not one dict. `fields` are the schema's."""
    try:
        signature = inspect.signature(handler)
        signature.bind(values)
    except TypeError:  # it cannot be called with one dict
        return True
    except ValueError:  # a built-in without a signature
        return False
    first = next(iter(signature.parameters.values()))
    if first.kind is not first.POSITIONAL_OR_KEYWORD:
        return False
    if first.name in fields:
        declared_a_dict = first.annotation is not first.empty and wants_whole_dict(first)
        return not declared_a_dict or fields[first.name].get("type", "object") == "object"
    return not fields and first.name in values and not wants_whole_dict(first)
