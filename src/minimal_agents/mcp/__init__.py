"""Tools from MCP servers."""

from .adapter import MCPToolAdapter, MCPToolSpec, register_mcp_tools
from .in_memory import InMemoryMCPClient

__all__ = ["InMemoryMCPClient", "MCPToolAdapter", "MCPToolSpec", "register_mcp_tools"]
