"""Tools from MCP servers."""

from .adapter import InMemoryMCPClient, MCPToolAdapter, MCPToolSpec
from .clients import HTTPMCPClient, StdioMCPClient
from .config import Connections, connect_servers
from .server_tools import register_mcp_tools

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
