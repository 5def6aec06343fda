import asyncio

import pytest

from minimal_agents import ConfigError, SessionBusy, tool
from minimal_agents.contracts.events import HumanAnswered
from minimal_agents.core.handover import accept_answer, accept_input, carry_on
from tests.support.scripts import call, of_type, scripted


async def test_a_run_is_accepted_by_one_agent_and_carried_on_by_another(tmp_path):
    paid = []

    @tool(confirm=True)
    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    front = scripted([], [pay], store=tmp_path / "s.db")[0].session("s")
    back = scripted([call("pay", cents=5), "Paid."], [pay], store=tmp_path / "s.db")[0].session("s")
    assert await carry_on(back) is None
    await accept_input(front, "Pay")
    assert (await carry_on(back)).status == "waiting"
    assert (await carry_on(back)).status == "waiting"
    await accept_answer(front, HumanAnswered(True))
    assert paid == []
    assert (await carry_on(back)).text == (await carry_on(back)).text == "Paid."
    assert paid == [5]


async def test_a_key_opens_one_run_however_often_it_is_sent():
    session = scripted(["a", "b"])[0].session()
    first = await accept_input(session, "one", key="k")
    assert await accept_input(session, "one", key="k") == first
    with pytest.raises(SessionBusy, match="under way"):
        await accept_input(session, "two")
    await carry_on(session)
    await accept_input(session, "two")
    await carry_on(session)
    assert await accept_input(session, "one", key="k") == first
    with pytest.raises(ConfigError, match="another input"):
        await accept_input(session, "three", key="k")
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
    await accept_input(session, "Pay")
    task = asyncio.ensure_future(carry_on(session, grace))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert session.result is None
    assert (await carry_on(session)).status == status
    assert paid == [1]


async def test_a_cancelled_run_is_carried_on_only_when_asked():
    session = scripted(["a"])[0].session()
    await accept_input(session, "one")
    session.cancel()
    assert (await carry_on(session)).status == "cancelled"
    await accept_answer(session, None)
    assert (await carry_on(session)).text == "a"
