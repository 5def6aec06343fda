"""A script beside call-by-call on the same work: python benchmarks/scripts.py"""

import asyncio
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

import model_server
import steps

from minimal_agents import AgentConfig, MinimalAgent, ScriptedLLMBackend, tool
from minimal_agents.context.tokens import estimate
from minimal_agents.tools.builtin import code_tool

ORDERS = [{"id": f"order-{n}", "cents": 1000 + n} for n in range(50)]
SCRIPT = 'for order in late_orders():\n    refund(order["id"], order["cents"])'


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


async def refunds(replies, extra):
    """Model calls, questions, and the estimated tokens sent to and from a perfect model."""
    paid = []

    @tool(risk="read")
    def late_orders() -> list[dict]:
        """List the orders that are late, each with its id and cents."""
        return ORDERS

    @tool(risk="write")
    def refund(order: str, cents: int) -> str:
        """Refund an order."""
        paid.append(order)
        return "Refunded."

    model = ScriptedLLMBackend([*({"tool_calls": some} for some in replies), "All are refunded."])
    config = AgentConfig(max_tool_iterations=100)
    agent = MinimalAgent("shop", model, tools=[late_orders, refund, *extra], config=config)
    session, questions = agent.session(), 0
    result = await session.send("Refund every late order.")
    while result.pending:
        result, questions = await session.approve(), questions + 1
    assert (result.status, len(paid)) == ("done", len(ORDERS))
    sent = sum(estimate(json.dumps([one["messages"], one["tools"]])) for one in model.calls)
    return len(model.calls), questions, sent, estimate(json.dumps(replies))


def cpu_seconds():
    interpreter = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + interpreter.ru_utime + interpreter.ru_stime


async def in_a_script(count, risk):
    """CPU milliseconds a call, with the interpreter's process and its start."""
    code = f"len([tool_0(n) for n in range({count})])"
    model = ScriptedLLMBackend([{"tool_calls": [call("run_code", code=code)]}, "Done."])
    with tempfile.TemporaryDirectory() as folder:
        tools = [*steps.make_tools(risk), code_tool()]
        agent = MinimalAgent("benchmark", model, tools=tools, store=Path(folder, "log.db"))
        before = cpu_seconds()
        await agent.session().send("Go.")
        spent = cpu_seconds() - before
    assert json.loads(model.calls[-1]["messages"][-1]["content"])["text"] == str(count)
    return spent * 1000 / count


async def main(url):
    each = [call("refund", order=order["id"], cents=order["cents"]) for order in ORDERS]
    print(
        "| 50 gated refunds | Model calls | Questions | Tokens in | Tokens out |\n"
        + "|---" * 5
        + "|"
    )
    for label, replies, extra in (
        ("one call in each reply", [[call("late_orders")], *([one] for one in each)], []),
        ("all calls in one reply", [[call("late_orders")], each], []),
        ("a script", [[call("run_code", code=SCRIPT)]], [code_tool()]),
    ):
        print(f"| {label} |", *(f"{figure:,} |" for figure in await refunds(replies, extra)))
    await steps.measure(url, 20, None)
    print("\n| CPU ms, of 1,000 | A call in a script | An ordinary step |\n|---|---|---|")
    for risk, label in (("read", "read-only"), (None, "unsafe to repeat")):
        script = statistics.median([await in_a_script(1000, risk) for _ in range(5)])
        step = statistics.median([await steps.measure(url, 1000, risk) for _ in range(5)])
        print(f"| {label} | {script:.2f} | {step:.2f} |", flush=True)


if __name__ == "__main__":
    with model_server.running() as url:
        asyncio.run(main(url))
