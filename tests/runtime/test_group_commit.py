"""Runs that reach SQLite at the same moment share a transaction, and keep every promise."""

import asyncio
import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from minimal_agents import MinimalAgent, SessionBusy, tool
from minimal_agents.stores import group_commit
from minimal_agents.stores.nonblocking import Deadline
from minimal_agents.stores.opening import open_store
from tests.support.scripts import call, of_type, scripted

NAMES = ["a", "b", "c", "d"]


class Bank:
    """Four sessions that each pay once. Their models give the first reply in the same moment."""

    def __init__(self, path):
        self.path, self.store, self.paid = path, open_store(path), []
        self.all_asking, self.reply = asyncio.Barrier(len(NAMES) + 1), asyncio.Event()
        self.agent = MinimalAgent("bank", self, tools=[self.pay], store=self.store)
        self.sessions = {name: self.agent.session(name) for name in NAMES}

    async def complete(self, messages):
        if len(messages) > 2:
            return "Done."
        await self.all_asking.wait()
        await self.reply.wait()
        return call("pay", to=messages[1]["content"])

    async def pay(self, to: str) -> None:
        self.paid.append((to, self.stored(to)[-1]))

    def stored(self, name):
        """What another process would read."""
        return [event.type for event in type(self.store)(self.path).read(name)]

    async def start(self):
        runs = {name: asyncio.create_task(each.send(name)) for name, each in self.sessions.items()}
        await self.all_asking.wait()
        return runs

    async def finish(self, runs):
        self.reply.set()
        ends = await asyncio.gather(*runs.values(), return_exceptions=True)
        return [getattr(end, "status", type(end)) for end in ends]


@pytest.fixture
async def bank(tmp_path):
    return Bank(tmp_path / "s.db")


async def test_replies_share_a_transaction_and_each_start_is_stored_before_its_effect(bank):
    runs, append_all, written = await bank.start(), bank.store.append_all, []

    def noting(appends):
        written.append({name: events[0].type for name, events in appends.items()})
        return append_all(appends)

    bank.store.append_all = noting
    assert await bank.finish(runs) == ["done"] * 4
    assert written[0] == dict.fromkeys(NAMES, "model_answered")
    assert sorted(bank.paid) == [(name, "tool_started") for name in NAMES]


@pytest.mark.parametrize("lost", NAMES)
async def test_a_session_that_has_lost_its_lease_stops_alone(bank, lost):
    runs = await bank.start()
    with contextlib.closing(sqlite3.connect(bank.path)) as db, db:
        db.execute("UPDATE sessions SET writer = 'another' WHERE id = ?", (lost,))
    assert await bank.finish(runs) == [SessionBusy if name == lost else "done" for name in NAMES]
    assert sorted(name for name, _ in bank.paid) == [name for name in NAMES if name != lost]
    assert bank.stored(lost)[-1] == "model_asked"


@pytest.mark.parametrize("cancelled", ["a", "c"])  # the one that writes for all, and another
async def test_a_cancel_takes_effect_only_after_the_reply_is_stored(bank, cancelled):
    runs = await bank.start()
    bank.reply.set()
    await asyncio.sleep(0)
    assert bank.stored(cancelled)[-1] == "model_asked"  # each run now waits in the group
    runs[cancelled].cancel()
    ends = await bank.finish(runs)
    assert ends == [asyncio.CancelledError if name == cancelled else "done" for name in NAMES]
    assert bank.stored(cancelled)[-3:] == ["model_asked", "model_answered", "run_ended"]


async def test_a_new_message_stops_only_the_call_of_its_own_session(bank):
    runs = await bank.start()
    await bank.sessions["c"].start("Stop.", when_busy="steer")
    assert await bank.finish(runs) == ["done"] * 4
    assert sorted(name for name, _ in bank.paid) == ["a", "b", "d"]
    assert [event.text for event in of_type(bank.sessions["c"], "steered")] == ["Stop."]


async def test_a_cancel_of_the_only_run_in_a_group_loses_no_reply(bank):
    runs = await bank.start()
    for name in "abc":
        runs[name].cancel()
        await asyncio.wait([runs[name]])
    bank.store.acquire("another session")
    bank.reply.set()
    await asyncio.sleep(0)
    runs["d"].cancel()
    assert await bank.finish(runs) == [asyncio.CancelledError] * 4
    assert bank.stored("d")[-2:] == ["model_answered", "run_ended"]
    assert not group_commit._open


async def test_a_long_result_is_stored_whole_beside_other_sessions(tmp_path):
    store = open_store(tmp_path / "s.db")
    store.acquire("another session")
    report = tool(lambda: "x" * 50_000, name="report")
    session = scripted([call("report"), "Done."], [report], store=store)[0].session("s")
    await session.send("Report")
    (finished,) = of_type(session, "tool_finished")
    assert "x" * 50_000 in store.get_artifact("s", finished.artifact)


def test_event_loops_on_several_threads_share_a_store(tmp_path):
    store, paid = open_store(tmp_path / "s.db"), []

    async def pay(number: int) -> None:
        paid.append(number)

    async def serve(first):
        scripts = [[call("pay", number=number), "Paid."] for number in range(first, first + 20)]
        agents = [scripted(replies, [pay], store=store)[0] for replies in scripts]
        return await asyncio.gather(*(agent.session().send("Pay") for agent in agents))

    with ThreadPoolExecutor(3) as threads:
        results = [*chain(*threads.map(asyncio.run, map(serve, (0, 20, 40))))]
    assert [result.status for result in results] == ["done"] * 60
    assert sorted(paid) == list(range(60))


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_locked_store_is_waited_for_off_the_event_loop(bank, monkeypatch, cancel):
    runs, pause, waiters = await bank.start(), Deadline.pause, set()

    def noting(deadline):
        waiters.add(threading.current_thread())
        return pause(deadline)

    monkeypatch.setattr(Deadline, "pause", noting)
    with contextlib.closing(sqlite3.connect(bank.path)) as db:
        db.execute("BEGIN IMMEDIATE")
        bank.reply.set()
        await asyncio.sleep(0)
        if cancel:
            runs["a"].cancel()
        while not waiters:
            await asyncio.sleep(0.005)
        assert bank.paid == []
    assert await bank.finish(runs) == [asyncio.CancelledError if cancel else "done", *["done"] * 3]
    assert "model_answered" in bank.stored("a")
    assert threading.current_thread() not in waiters
