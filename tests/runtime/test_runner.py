import asyncio
import time

import pytest

from minimal_agents import ConfigError, SessionBusy, StoreError, tool
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.answers import Answer
from minimal_agents.runtime.commands import Resume, Start
from tests.support.scripts import call, of_type, scripted
from tests.support.ways import PAY, WIRE, bank


async def test_a_run_is_accepted_by_one_agent_and_advanced_by_another(tmp_path):
    paid = []

    @tool(confirm=True)
    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    front = scripted([], [pay], store=tmp_path / "s.db")[0].session("s")
    back = scripted([call("pay", cents=5), "Paid."], [pay], store=tmp_path / "s.db")[0].session("s")
    assert await runner_of(back).advance_as_worker() is None
    await runner_of(front).submit(Start("Pay"))
    assert (await runner_of(back).advance_as_worker()).status == "waiting"
    assert (await runner_of(back).advance_as_worker()).status == "waiting"
    await runner_of(front).submit(Resume(Answer(True)))
    assert paid == []
    for _ in range(2):
        assert (await runner_of(back).advance_as_worker()).text == "Paid."
    assert paid == [5]


async def test_a_key_opens_one_run_however_often_it_is_sent():
    session = scripted(["a", "b"])[0].session()
    first = await runner_of(session).submit(Start("one", key="k"))
    assert await runner_of(session).submit(Start("one", key="k")) == first
    with pytest.raises(SessionBusy, match="under way"):
        await runner_of(session).submit(Start("two"))
    await runner_of(session).advance_as_worker()
    await runner_of(session).submit(Start("two"))
    await runner_of(session).advance_as_worker()
    assert await runner_of(session).submit(Start("one", key="k")) == first
    with pytest.raises(ConfigError, match="another input"):
        await runner_of(session).submit(Start("three", key="k"))
    assert len(of_type(session, "run_started")) == 2


@pytest.mark.parametrize(("grace", "status"), [(10, "done"), (0, "waiting")])
async def test_leaving_keeps_the_run_open_and_lets_the_step_in_flight_finish(grace, status):
    began, paid = asyncio.Event(), []

    async def pay() -> str:
        paid.append(1)
        began.set()
        await asyncio.sleep(0.2)
        return "paid"

    session = scripted([call("pay"), "Paid."], [pay])[0].session()
    await runner_of(session).submit(Start("Pay"))
    task = asyncio.ensure_future(runner_of(session).advance_as_worker(grace))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert session.result is None
    assert (await runner_of(session).advance_as_worker()).status == status
    assert paid == [1]


async def test_a_cancelled_run_is_advanced_only_when_asked():
    session = scripted(["a"])[0].session()
    await runner_of(session).submit(Start("one"))
    session.cancel()
    assert (await runner_of(session).advance_as_worker()).status == "cancelled"
    await runner_of(session).submit(Resume(None))
    assert (await runner_of(session).advance_as_worker()).text == "a"


async def test_a_cancel_is_not_lost_while_the_lease_is_being_given_back(postgres):
    session = scripted([WIRE], bank([]), store=postgres.new_database())[0].session()
    store, cancels = runner_of(session).store, [session.cancel]
    release = store.release
    store.release = lambda name: (cancels and cancels.pop()(), release(name))
    assert (await session.send("go")).status == session.result.status == "cancelled"


async def test_a_cancel_that_the_store_failed_to_take_still_stops_the_run():
    ledger = []
    session = scripted([PAY, PAY, "ok"], bank(ledger))[0].session()
    runner = runner_of(session)
    append = runner.store.append

    def failing_once(name, events):
        runner.store.append = append
        session.cancel()
        raise StoreError("It is locked.")

    await runner.submit(Start("go"))
    runner.store.append = failing_once
    with pytest.raises(StoreError):
        await runner.advance_as_worker()
    assert ((await runner.advance_as_worker()).status, ledger) == ("cancelled", [])


async def test_a_worker_that_stops_while_a_start_is_stored_makes_the_call(postgres):
    ledger = []
    session = scripted([PAY, "ok"], bank(ledger), store=postgres.new_database())[0].session()
    await runner_of(session).submit(Start("go"))
    worker = asyncio.ensure_future(runner_of(session).advance_as_worker())
    store, loop = runner_of(session).store, asyncio.get_running_loop()
    append = store.append

    def stopping_meanwhile(name, events):
        append(name, events)
        if events[-1].type == "tool_started":
            loop.call_soon_threadsafe(worker.cancel)
            time.sleep(0.05)

    store.append = stopping_meanwhile
    await asyncio.wait([worker])
    assert (worker.cancelled(), ledger) == (True, [1])
