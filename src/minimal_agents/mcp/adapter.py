"""An MCP client's tools as our tools."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from ..contracts.observation import ToolResponse
from ..contracts.tools import ToolContext
from ..threads import call_either
from ..tools.base import Tool, ToolParameter
from ..tools.direct import run_directly
from ..tools.registry import ToolRegistry


@dataclass(frozen=True)
class MCPToolSpec:
    name: str
    description: str = ""
    parameters: Any = field(default_factory=dict)  # a JSON Schema, or a list of `ToolParameter`


class MCPClient(Protocol):
    def list_tools(self) -> list[MCPToolSpec]: ...

    def call_tool(self, name: str, arguments: dict[str, Any], /) -> Any: ...


class MCPToolAdapter(Tool):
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
        schema = self.get_schema()
        return [
            ToolParameter(
                name,
                about.get("type", "any"),
                about.get("description", ""),
                name in schema.get("required", ()),
            )
            for name, about in schema["properties"].items()
            if isinstance(about, dict)
        ]

    def run(self, parameters: dict[str, Any]) -> ToolResponse:
        return run_directly(self, parameters)

    async def _invoke(self, values: dict[str, Any], context: ToolContext) -> Any:
        return await call_either(self.client.call_tool, self.spec.name, values)


def register_mcp_tools(
    client: MCPClient, registry: ToolRegistry, prefix: str = "mcp_"
) -> list[str]:
    """Add each of the client's tools as `mcp_<name>`, and return those names."""
    adapters = [MCPToolAdapter(client, spec, prefix) for spec in client.list_tools()]
    return [registry.register_tool(adapter).name for adapter in adapters]
