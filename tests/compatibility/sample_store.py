"""Run as a module, this writes the missing store-N.db and store-N.sql of the current format.

A sample store is never written again, because it stands for the stores that users already have.
"""

import asyncio
import contextlib
import multiprocessing
import os
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

from minimal_agents import AgentBase, HelloAgentsLLM, tool
from minimal_agents.cli import main
from minimal_agents.memory import Memory
from minimal_agents.stores.codec import FORMAT_VERSION
from tests.support.scripts import call
from tests.support.services import Postgres

HERE = Path(__file__).parent
MADE_AT = 1_735_689_600  # long ago, so that the timer is due on any machine
LEDGER = "\n".join(f"row {n}: 账目" for n in range(200))


class Clerk:
    """A scripted model. It calls the tool that a message names, and repeats any other message."""

    def complete(self, messages, tools=None):
        last = messages[-1]
        if last["role"] == "user" and (
            found := re.fullmatch(r"(pay|ledger) (\w+)", last["content"])
        ):
            reply = call(found[1], order=found[2])
        else:
            reply = {"content": f"Got: {last['content'][:60]}"}
        return reply | {"usage": {"prompt_tokens": 10, "completion_tokens": 2}}


class Shop(AgentBase):
    async def solve(self, run, task):
        if task in ("timer", "signal"):
            await run.call("pay", {"order": f"{task}-before"})
            news = await (run.sleep(3600) if task == "timer" else run.wait("shipped"))
            await run.call("pay", {"order": f"{task}-after"})
            return await run.ask(f"The {task} brought {news}.")
        return await run.loop(task)


def shop(store, effect):
    @tool(confirm=lambda order: order == "large")
    def pay(order: str) -> str:
        effect(order)
        return "paid"

    @tool(risk="read", max_output=500)
    def ledger(order: str) -> str:
        return LEDGER

    return Shop("shop", HelloAgentsLLM(Clerk(), "scripted"), tools=[pay, ledger], store=store)


async def play(store):
    Memory(store, project="shop").add("价格用欧元")
    main(
        [
            "schedule",
            "add",
            "report",
            "0 9 * * *",
            "Report",
            "--agent-name",
            "nightly",
            "--tz",
            "UTC",
            "--store",
            store,
        ]
    )
    agent = shop(store, lambda order: order == "crash" and os._exit(0))
    done = agent.session("done", metadata={"user": "小王"})
    await done.send("ledger 17")
    for number in range(25):  # enough events for a checkpoint
        await done.send(f"Message {number}")
    await agent.session("approval").send("pay large")
    await agent.session("approval").send("Thanks", when_busy="queue")
    await agent.session("timer").send("timer")
    await agent.session("signal").send("signal")
    await agent.session("crashed").send("pay crash")


def fill(store):
    now, shift = time.time, time.time() - MADE_AT
    time.time = lambda: now() - shift
    asyncio.run(play(store))


def filled(store):
    process = multiprocessing.get_context("spawn").Process(target=fill, args=[store])
    process.start()
    process.join()
    assert process.exitcode == 0
    return store


if __name__ == "__main__":
    file, dump = (HERE / f"store-{FORMAT_VERSION}.{kind}" for kind in ("db", "sql"))
    if not file.exists():
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.closing(sqlite3.connect(made := filled(f"{folder}/store.db"))) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            shutil.copyfile(made, file)
    if not dump.exists():
        with Postgres() as server:
            pg_dump = Path(shutil.which("initdb")).resolve().with_name("pg_dump")
            line = [pg_dump, "--inserts", "--no-owner", filled(server.new_database())]
            text = subprocess.run(line, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
        # Comments go, and so do the commands that only psql knows.
        dump.write_text(re.sub(r"(?m)^(--.*|\\(un)?restrict .*|)\n", "", text), "utf-8")
