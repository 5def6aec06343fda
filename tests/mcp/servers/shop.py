"""A server on the official SDK. With `legacy` it speaks the protocol of 2025-11-25."""

import asyncio
import json
import sys
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import ToolAnnotations
from pydantic import BaseModel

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


def happened(effect):
    with open("effects", "a") as effects:
        print(effect, file=effects)


class Amount(BaseModel):
    cents: int


class Sure(BaseModel):
    sure: bool


def ask_amount(order: str):
    return Elicit(f"How much for {order}?", Amount)


def ask_sure(amount: Annotated[Amount, Resolve(ask_amount)]):
    return Elicit(f"Really {amount.cents}?", Sure)


@server.tool()
async def refund(order: str, amount: Annotated[Amount, Resolve(ask_amount)]) -> str:
    happened(f"refund {order} {amount.cents}")
    await asyncio.sleep(30 if order == "slow" else 0)
    return "refunded"


@server.tool()
def careful(order: str, sure: Annotated[Sure, Resolve(ask_sure)]) -> str:
    return f"sure is {sure.sure}"


@server.tool()
async def book(ctx: Context) -> str:
    """Has an effect before it asks, which only the older protocol allows."""
    happened("reserve")
    answer = await ctx.elicit("Pay?", Sure)
    happened(answer.action)
    return answer.action


@server.tool()
async def impatient(ctx: Context) -> str:
    with anyio.move_on_after(0.1):
        await ctx.elicit("Quick?", Sure)
    happened("gave up")
    return "gave up"


server.run()
