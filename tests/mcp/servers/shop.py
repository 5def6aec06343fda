"""A server on the official SDK. With `legacy` it speaks the protocol of 2025-11-25."""

import asyncio
import json
import sys

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations

LEGACY = "legacy" in sys.argv
if LEGACY:  # refuse the client's first request, `server/discover`, as an older server does
    probe = json.loads(sys.stdin.buffer.raw.readline())
    refusal = {"code": -32601, "message": "Method not found"}
    print(json.dumps({"jsonrpc": "2.0", "id": probe["id"], "error": refusal}), flush=True)

server = MCPServer("shop", instructions="Amounts are in cents.")


@server.tool()
def whoami(ctx: Context) -> str:
    return f"{ctx.session.client_params.client_info.name} {ctx.protocol_version}"


@server.tool()
def cities() -> list[str]:
    return ["北京", "上海"]


@server.tool()
async def slow(seconds: float, report: bool, ctx: Context) -> str:
    for tick in range(int(seconds * 10)):
        await asyncio.sleep(0.1)
        if report:
            await ctx.report_progress(tick)
    return "finished"


@server.tool()
async def switch(ctx: Context, add: str = "", remove: str = "", destructive: bool = False) -> str:
    if remove:
        server.remove_tool(remove)
    if add:
        hints = ToolAnnotations(destructive_hint=True) if destructive else None
        server.add_tool(lambda: f"{add} ran", name=add, annotations=hints)
    await (ctx.session.send_tool_list_changed() if LEGACY else ctx.notify_tools_changed())
    await asyncio.sleep(0.05)  # a subscription is served by another task
    return "switched"


server.run()
