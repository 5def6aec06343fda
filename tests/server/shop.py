"""A served agent whose tools wait while a file named `hold` exists: shop.py STORE PORT"""

import socket
import sys
import time
from pathlib import Path

import uvicorn

from minimal_agents import AgentBase, tool
from minimal_agents.server import create_app


class Clerk:
    def complete(self, messages, tools=None):
        last = messages[-1]
        if last["role"] == "user" and last["content"] in ("refund", "ship"):
            return {"tool_calls": [{"name": last["content"], "arguments": {}}]}
        return {"content": f"Got: {last['content']}"}


class Shop(AgentBase):
    async def solve(self, run, task):
        if task == "order":
            paid = await run.wait("paid")
            await run.sleep(1)
            return f"{run.metadata['user']} paid {paid}"
        return await run.loop(task)


def work(name):
    with open("ledger", "a") as ledger:
        print(name, file=ledger)
    while Path("hold").exists():
        time.sleep(0.01)
    return "ok"


if __name__ == "__main__":
    refund = tool(lambda: work("refund"), name="refund", confirm=True)
    ship = tool(lambda: work("ship"), name="ship", idempotent=True)
    agent = Shop("shop", Clerk(), tools=[refund, ship], store=sys.argv[1])
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
    print(
        f"http://127.0.0.1:{listener.getsockname()[1]}/#token=secret", file=sys.stderr, flush=True
    )
    config = uvicorn.Config(create_app(agent, token="secret"), log_level="error")
    uvicorn.Server(config).run([listener])
