"""Runs a script of gated refunds, and is killed before and after each new write to the store.

python killed_script.py STORE REFUNDS. It prints what happened as JSON.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import psycopg  # noqa: F401 - each fork would import these again
import pydantic_monty  # noqa: F401

from minimal_agents import MinimalAgent, tool
from minimal_agents.stores.opening import open_store
from minimal_agents.tools.builtin import code_tool

PLACE, COUNT, LEDGER = sys.argv[1], int(sys.argv[2]), Path("ledger")
CODE = f"for n in range({COUNT}):\n    refund(n)"


class Model:
    def complete(self, messages, tools=None):
        if messages[-1]["role"] == "tool":
            return {"content": "Done."}
        return {"tool_calls": [{"name": "run_code", "arguments": {"code": CODE}}]}


def refund(order: int) -> None:
    with LEDGER.open("a") as file:
        print(order, file=file)


def was_refunded(order):
    return "refunded" if str(order) in LEDGER.read_text().split() else None


def open_session(store):
    tools = [code_tool(), tool(refund, risk="write", reconcile=was_refunded)]
    return MinimalAgent("shop", Model(), tools=tools, store=store).session("s")


async def go_on(dies_after_writing):
    """Go on up to the first write that has something new in it, and die there."""
    store = open_store(PLACE)
    write, known = store.append, {(event.type, event.step) for event in store.read("s")}

    def append(session, events):
        is_new = bool({(event.type, event.step) for event in events} - known)
        has_mail = write(session, events) if dies_after_writing or not is_new else False
        if is_new:
            os.kill(os.getpid(), signal.SIGKILL)
        return has_mail

    store.append = append
    session = open_session(store)
    if not (events := session.events()):
        await session.send("Refund them all")
    elif events[-1].type == "run_ended" and session.result.status == "done":
        os._exit(0)
    else:
        await (session.approve() if session.result else session.resume())
    os._exit(3)


LEDGER.touch()
kills = 0
for after in itertools.islice(itertools.cycle([False, True]), 10 * COUNT + 50):
    if not (child := os.fork()):
        try:
            asyncio.run(go_on(after))
        finally:
            os._exit(1)
    if not (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
        break
    assert code in (3, -signal.SIGKILL), code
    kills += code < 0
kinds = [event.type for event in open_session(PLACE).events()]
counts = {"questions": kinds.count("human_asked"), "replies": kinds.count("model_answered")}
print(json.dumps({"kills": kills, "refunds": LEDGER.read_text().split(), **counts}))
