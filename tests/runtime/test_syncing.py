import asyncio
import os
import threading
import time

from minimal_agents import MinimalAgent, ScriptedLLMBackend
from minimal_agents.stores.opening import open_store
from tests.support.scripts import call, scripted

SYNC = "fdatasync" if hasattr(os, "fdatasync") else "fsync"


async def test_every_start_is_on_disk_before_its_effect_though_runs_share_syncs(
    tmp_path, monkeypatch
):
    store, synced, early = open_store(tmp_path / "s.db"), set(), []

    def note_what_is_covered(_):
        logs = (store.read(f"s{number}") for number in range(10))
        synced.update(
            e.arguments["n"]
            for log in logs
            if log and log[-1].type == "tool_started"
            for e in log
            if e.type == "tool_proposed"
        )

    def pay(n: int) -> None:
        early.append(n not in synced)

    def session(number):
        backend = ScriptedLLMBackend([call("pay", n=number), call("pay", n=-number - 1), "Paid."])
        return MinimalAgent("a", backend, tools=[pay], store=store).session(f"s{number}")

    monkeypatch.setattr(os, SYNC, note_what_is_covered)
    await asyncio.gather(*(session(number).send("Pay") for number in range(10)))
    assert early == [False] * 20


async def test_a_slow_disk_is_never_waited_for_on_the_event_loop(tmp_path, monkeypatch):
    threads = []

    def slowly(_):
        threads.append(threading.current_thread())
        time.sleep(0.02)

    def pay(n: int) -> None: ...

    monkeypatch.setattr(os, SYNC, slowly)
    agent, _ = scripted(
        [*(call("pay", n=n) for n in range(3)), "Paid."], [pay], store=tmp_path / "s.db"
    )
    await agent.session().send("Pay")
    assert len(threads) == 3 and threading.current_thread() not in threads
