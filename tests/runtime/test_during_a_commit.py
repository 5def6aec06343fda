"""Other tasks run while a commit waits: for PostgreSQL, or for other sessions to join it."""

import asyncio

import pytest

from minimal_agents import AgentBase, MinimalAgent, tool
from minimal_agents.core.session import runner_of
from minimal_agents.stores.opening import open_store
from tests.runtime.test_inbox import until
from tests.support.scripts import call


@pytest.fixture
def store(any_store):
    any_store.acquire("another session")  # so that SQLite's commits wait too
    return any_store


async def passes(count):
    """Let the event loop go round this many times."""
    for _ in range(count):
        await asyncio.sleep(0)


async def cancel_after(count, work):
    """Start the work, cancel it after this many passes, and wait for its end."""
    task = asyncio.create_task(work)
    await passes(count)
    task.cancel()
    await asyncio.wait([task])


class Shop:
    """A model that pays once. It notes each request and each payment."""

    def __init__(self):
        self.calls = []

    async def complete(self, messages):
        self.calls.append("model")
        await passes(3)
        return call("pay") if len(messages) <= 2 else "Paid."

    async def pay(self) -> None:
        self.calls.append("pay")


async def test_a_question_beside_a_loop_loses_none_of_its_steps(store):
    class Asking(AgentBase):
        async def solve(self, run, task):
            async def ask():
                try:
                    await run.human("Is it fine?")
                finally:
                    await passes(int(task))

            return (await asyncio.gather(ask(), run.loop(task)))[1]

    for delay in range(15):
        shop = Shop()
        session = Asking("shop", shop, tools=[shop.pay], store=store).session()
        assert (await session.send(str(delay))).status == "waiting"
        assert (await session.approve()).text == "Paid."
        assert shop.calls == ["model", "pay", "model"]


async def test_a_task_that_the_agent_leaves_running_takes_no_step_after_the_end(store):
    class Failing(AgentBase):
        async def solve(self, run, task):
            async def fail():
                raise ValueError

            async def pay_later():
                await passes(int(task))
                await run.call("pay")

            await asyncio.gather(fail(), pay_later())

    for delay in range(12):
        shop = Shop()
        session = Failing("shop", shop, tools=[shop.pay], store=store).session()
        assert (await session.send(str(delay))).status == "failed"
        await passes(20)
        logged = [event.type for event in session.events()]
        assert logged[-1] == "run_ended"
        assert logged.count("tool_started") == logged.count("tool_finished") == len(shop.calls)


async def test_a_cancelled_send_never_leaves_its_run_for_a_worker(store):
    shop = Shop()
    agent = MinimalAgent("shop", shop, tools=[shop.pay], store=store)
    for delay in range(25):
        await cancel_after(delay, agent.session().send("Pay"))
    assert agent.sessions(status="interrupted") == []


async def test_a_send_that_is_cancelled_while_postgresql_stores_its_start_is_cancelled(postgres):
    store, loop, shop = open_store(postgres.new_database()), asyncio.get_running_loop(), Shop()
    append = store.append

    def cancelling(name, events):
        has_mail = append(name, events)  # on the event loop this raises, and is tried on a thread
        if events[0].type == "run_started":
            loop.call_soon_threadsafe(sending.cancel)
        return has_mail

    store.append = cancelling
    session = MinimalAgent("shop", shop, store=store).session()
    sending = asyncio.create_task(session.send("Pay"))
    await asyncio.wait([sending])
    assert (session.result.status, shop.calls) == ("cancelled", [])


@pytest.mark.parametrize("risk", ["read", None])
async def test_no_call_begins_after_a_cancel_has_returned(store, risk):
    for delay in range(30):
        shop = Shop()
        agent = MinimalAgent("shop", shop, tools=[tool(shop.pay, risk=risk)], store=store)
        session = agent.session()
        sending = asyncio.create_task(session.send("Pay"))
        while not session.events():
            await passes(1)
        await passes(delay)
        session.cancel()
        before = list(shop.calls)
        await sending
        assert shop.calls == before, delay


async def test_a_stream_that_is_dropped_cancels_no_later_message(store):
    async def read(session):
        return [event async for event in session.stream("Pay")]

    shop = Shop()
    agent = MinimalAgent("shop", shop, tools=[shop.pay], store=store)
    for delay in range(40):
        await cancel_after(delay, read(session := agent.session()))
        assert (await session.send("Again", when_busy="queue")).status == "done", delay


async def test_a_cancelled_start_goes_on_with_a_message_that_it_has_stored(store):
    shop = Shop()
    agent = MinimalAgent("shop", shop, tools=[shop.pay], store=store)
    for delay in range(6):
        await cancel_after(delay, agent.session().start("Pay"))
    await until(lambda: {info.status for info in agent.sessions()} <= {"done"})


async def test_a_session_that_a_run_leaves_running_ends_by_itself(store):
    class Starting(AgentBase):
        async def solve(self, run, task):
            others.append(asyncio.create_task(other.session().send("Pay")))
            await passes(int(task))
            return "Started."

    shop, others = Shop(), []
    other = MinimalAgent("shop", shop, tools=[shop.pay], store=store)
    for delay in range(20):
        await Starting("starter", shop, store=store).session().send(str(delay))
        assert (await others[-1]).text == "Paid.", delay


async def test_the_state_can_be_read_while_parallel_jobs_keep_committing(store):
    class Busy(AgentBase):
        async def solve(self, run, task):
            async def job(delay):
                await passes(delay)
                for _ in range(500):
                    if not has_read:
                        await run.call(look)

            await run.parallel(*map(job, range(8)))
            return "Done."

    look = tool(Shop().pay, risk="read")
    session, has_read = Busy("busy", Shop(), store=store).session(), False
    sending = asyncio.create_task(session.send("Go"))
    await until(lambda: len(session.events()) > 50)
    for _ in range(20):
        assert (await runner_of(session).refresh()).is_open
        await passes(1)
    has_read = True
    assert (await sending).text == "Done."
