import asyncio

import pytest

from minimal_agents import ConfigError, SessionBusy, tool
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.runner import Answer, Resume, Start
from tests.support.scripts import call, of_type, scripted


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
