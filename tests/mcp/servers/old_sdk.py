"""A server as people wrote them for the 1.x SDK."""

import sqlite3

from mcp.server.fastmcp import Context, FastMCP, Image
from mcp.server.fastmcp.prompts import base
from pydantic import BaseModel

mcp = FastMCP("old", "Some instructions", host="127.0.0.1", port=8000, log_level="ERROR")
database = sqlite3.connect(":memory:")  # usable only from this thread


@mcp.tool()
def count_chars(text: str) -> int:
    """统计字数"""
    return database.execute("select length(?)", [text]).fetchone()[0]


@mcp.tool(name="greet")
async def hello(ctx: Context, who: str = "world") -> str:
    await ctx.info("greeting")
    await ctx.report_progress(1, 1)
    return f"Hello, {who}"


@mcp.tool()
def fail() -> str:
    raise ValueError("no such invoice")


@mcp.tool()
def picture() -> Image:
    return Image(data=b"12345", format="png")


class Period(BaseModel):
    quarter: str


@mcp.tool()
async def report(ctx: Context) -> str:
    return (await ctx.elicit("Which quarter?", Period)).data.quarter


@mcp.resource("notes://{topic}")
def note(topic: str) -> str:
    return f"About {topic}"


@mcp.prompt()
def review(code: str) -> list[base.Message]:
    return [base.UserMessage(f"Review {code}")]


if __name__ == "__main__":
    mcp.run(transport="stdio")
