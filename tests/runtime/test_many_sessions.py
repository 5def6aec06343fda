"""What workers and waiting runs ask of a store does not grow with the number of sessions."""

import asyncio
import contextlib
import time

import pytest

from minimal_agents import AgentBase
from minimal_agents.contracts.errors import StoreError
from minimal_agents.core.session import runner_of
from minimal_agents.runtime import cancels, worker
from minimal_agents.runtime.commands import Start
from tests.runtime.test_inbox import until, working
from tests.support.scripts import call, of_type, scripted


def waiting_agent(store, entered, leave, *kind):
    """Each run calls a tool that waits for `leave`, and then answers."""

    async def wait() -> str:
        entered.append(True)
        await leave.wait()
        return "done"

    def reply(messages, tools):
        return "Done." if messages[-1]["role"] == "tool" else call("wait")

    return scripted([reply] * 100, [wait], *kind, store=store)[0]


async def queue(agent, ids):
    for id in ids:
        await runner_of(agent.session(id)).post(Start("Go"), steer=False)


def count_calls(monkeypatch, store, name):
    made, method = [], getattr(store, name)

    def counted(*args):
        result = method(*args)
        made.append(args[0])
        return result

    monkeypatch.setattr(store, name, counted)
    return made


async def test_waiting_runs_share_one_query_for_cancels(any_store, monkeypatch):
    monkeypatch.setattr(cancels, "_POLL_SECONDS", 0.01)
    entered, leave = [], asyncio.Event()
    agent, other = (waiting_agent(any_store, entered, leave) for _ in range(2))
    runs = [asyncio.ensure_future(agent.session(f"s{n}").send("Go")) for n in range(5)]
    await until(lambda: len(entered) == 5)
    reads, polls = (count_calls(monkeypatch, agent._session_store, n) for n in ("inbox", "due"))
    await until(lambda: len(polls) >= 3)
    assert reads == []
    await runner_of(other.session("s3")).submit_cancel()
    await until(runs[3].done)
    leave.set()
    statuses = [result.status for result in await asyncio.gather(*runs)]
    assert statuses == ["done", "done", "done", "cancelled", "done"]
    assert not cancels._watches


async def test_a_cancel_is_seen_behind_more_queued_sessions_than_are_listed(any_store, monkeypatch):
    monkeypatch.setattr(cancels, "_IDS_A_RUN", 2)
    entered = []
    agent, other = (waiting_agent(any_store, entered, asyncio.Event()) for _ in range(2))
    await queue(other, [f"queued{n}" for n in range(20)])
    run = asyncio.ensure_future(agent.session("running").send("Go"))
    await until(lambda: entered)
    await runner_of(other.session("running")).submit_cancel()
    await until(run.done)
    assert run.result().status == "cancelled"


async def test_two_workers_advance_twice_as_many_sessions_at_once(any_store, monkeypatch):
    monkeypatch.setattr(worker, "_AT_ONCE", 3)
    entered, leave = [], asyncio.Event()
    first, second = (waiting_agent(any_store, entered, leave) for _ in range(2))
    ids = [f"s{n}" for n in range(8)]
    await queue(first, ids)
    async with working(first), working(second):
        try:
            await until(lambda: len(entered) == 6)
        finally:
            leave.set()
        await until(lambda: len(first.sessions(status="done")) == 8)
    assert len(entered) == 8


@pytest.mark.parametrize("polled", [True, False])
async def test_a_worker_leaves_a_polled_session_to_the_process_that_took_it(
    any_store, monkeypatch, polled
):
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.01)
    entered, leave, mine = [], asyncio.Event(), worker.Worker()
    winner, loser = (waiting_agent(any_store, entered, leave) for _ in range(2))
    run = asyncio.ensure_future(winner.session("s").send("Go"))
    await until(lambda: entered)
    tries = count_calls(monkeypatch, loser._session_store, "inbox")
    mine.wake(runner_of(loser.session("s")))
    mine.polled.update(["s"] * polled)
    await until(lambda: not mine.tasks or len(tries) > 10)
    assert bool(mine.tasks) != polled  # nothing else would find a session that was not polled
    leave.set()
    await run
    await until(lambda: not mine.tasks)


async def test_one_sweep_resumes_every_interrupted_run(any_store, monkeypatch):
    monkeypatch.setattr(worker, "_IN_A_ROW", 1)
    monkeypatch.setattr(worker, "POLL_SECONDS", 3600)
    leave = asyncio.Event()
    leave.set()
    agent = waiting_agent(any_store, [], leave)
    for number in range(4):  # a run that is only logged counts as interrupted
        await runner_of(agent.session(f"s{number}")).submit(Start("Go"))
    async with working(agent):
        await until(lambda: len(agent.sessions(status="done")) == 4)


@pytest.mark.parametrize("removed", [False, True])
async def test_a_queued_message_runs_once_if_its_worker_stops_while_taking_it(
    any_store, monkeypatch, removed
):
    entered, leave = [], asyncio.Event()
    leave.set()
    first, second = (waiting_agent(any_store, entered, leave) for _ in range(2))
    await queue(first, ["s", "s"])
    update_inbox = first._session_store.update_inbox

    def stops(*args):
        if removed:
            update_inbox(*args)
        raise StoreError("The store is down.")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(first._session_store, "update_inbox", stops)
        await runner_of(first.session("s")).advance()
    async with working(second):
        await until(lambda: len(of_type(second.session("s"), "run_ended")) == 2)
        await until(lambda: not second._session_store.inbox("s"))
    assert len(entered) == len(of_type(second.session("s"), "run_started")) == 2


class Napper(AgentBase):
    async def solve(self, run, task):
        await run.sleep(0.05)
        return await run.loop(task)


@pytest.mark.parametrize("entry", ["timer", "message"])
async def test_sessions_that_another_worker_is_advancing_hide_no_others(
    any_store, monkeypatch, entry
):
    monkeypatch.setattr(worker, "_AT_ONCE", 3)
    entered, leave = [], asyncio.Event()
    kind = [Napper] * (entry == "timer")
    first, second = (waiting_agent(any_store, entered, leave, *kind) for _ in range(2))
    await queue(first, ["a", "b", "c"] * (2 if entry == "message" else 1))
    async with working(first), contextlib.AsyncExitStack() as stack:
        try:
            await until(lambda: len(entered) == 3)
            assert len(any_store.due("test", time.time(), 10)) == 3
            if entry == "timer":
                await second.session("d").send("Go")
            else:
                await queue(second, ["d"])
            await stack.enter_async_context(working(second))
            await until(lambda: len(entered) == 4)
        finally:
            leave.set()


async def test_due_sessions_that_a_worker_may_not_wake_do_not_make_it_poll_faster(
    any_store, monkeypatch
):
    monkeypatch.setattr(worker, "_AT_ONCE", 3)
    monkeypatch.setattr(worker, "POLL_SECONDS", 7000)
    agent, pauses, sleep = waiting_agent(any_store, [], asyncio.Event(), Napper), [], asyncio.sleep
    for id in "abcd":
        runner_of(session := agent.session(id)).settings = {"workspace": "another"}
        await session.send("Go")
    await until(lambda: len(any_store.due("test", time.time(), 10)) == 4)

    async def shortened(seconds):
        if seconds >= 700:
            pauses.append(seconds)
        await sleep(min(seconds, 0.01))

    monkeypatch.setattr(asyncio, "sleep", shortened)
    async with working(agent):
        await until(lambda: len(pauses) >= 3)
    assert pauses[:3] == [700, 7000, 7000]
