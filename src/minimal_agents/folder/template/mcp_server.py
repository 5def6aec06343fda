"""A small MCP server. Add a function, and it becomes the tool mcp_<name>."""

import uuid
from datetime import datetime

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("local")
harmless = ToolAnnotations(read_only_hint=True, open_world_hint=False)


@server.tool(annotations=harmless)
def get_current_time() -> str:
    """The local date and time."""
    return datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


@server.tool(annotations=harmless)
def count_chars(text: str) -> int:
    """Count the characters in a text."""
    return len(text)


@server.tool(annotations=harmless)
def generate_uuid() -> str:
    """Make a random UUID."""
    return str(uuid.uuid4())


if __name__ == "__main__":
    server.run()
