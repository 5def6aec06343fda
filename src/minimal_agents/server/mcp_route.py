"""The agent as an MCP server. It offers no way to approve, since its caller is a model."""

from typing import TypedDict

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from ..contracts.errors import AgentError
from .service import Service, reply_text


class Reply(TypedDict):
    text: str
    status: str
    session: str


def mcp_server(service: Service) -> MCPServer:
    agent = service.agent
    server: MCPServer = MCPServer(agent.name, log_level=None)
    about = f"Give a task to the agent {agent.name}. To follow up, pass the reply's session."

    @server.tool(description=about)
    async def ask(task: str, session: str = "") -> Reply:
        try:
            opened = agent.session(session or None)
            result = await service.outcome(opened, await service.submit(opened, task, {}))
        except AgentError as error:
            raise ToolError(str(error)) from None
        if result.status in ("failed", "cancelled"):
            raise ToolError(f"{result.text} (Session {result.session})")
        return {"text": reply_text(result), "status": result.status, "session": result.session}

    return server
