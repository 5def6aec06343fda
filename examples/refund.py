import asyncio
import os
from pathlib import Path

from minimal_agents import MinimalAgent, ScriptedLLMBackend, tool

bank = Path("bank.txt")


@tool(reconcile=lambda order: bank.exists() and f"Paid {order}\n" in bank.read_text())
def refund(order: str) -> None:
    with bank.open("a") as payments:
        payments.write(f"Paid {order}\n")
    os.kill(os.getpid(), 9)  # kill -9: the money has gone, and the call has not returned


# A scripted model stands in for a real one. It calls the tool, and then it answers.
call = {"tool_calls": [{"name": "refund", "arguments": {"order": "17"}}]}
replies = [lambda messages, _: call if messages[-1]["role"] == "user" else "Refunded."] * 2
agent = MinimalAgent("shop", ScriptedLLMBackend(replies), tools=[refund], store="shop.db")
print(asyncio.run(agent.session("ann").send("Refund order 17", idempotency_key="m1")).text)
