"""Tools from MCP servers."""

from .adapter import InMemoryMCPClient, MCPToolAdapter, MCPToolSpec, register_mcp_tools
from .clients import Connections, HTTPMCPClient, StdioMCPClient, connect_servers

__all__ = [
    "Connections",
    "HTTPMCPClient",
    "InMemoryMCPClient",
    "MCPToolAdapter",
    "MCPToolSpec",
    "StdioMCPClient",
    "connect_servers",
    "register_mcp_tools",
]
