"""A tool's thread cannot be killed, so its call may go on after a cancel or a time-out."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from minimal_agents import tool
from minimal_agents.runtime import abandoned, tool_call
from tests.support.scripts import call, results, scripted
from tests.support.services import until

REFUND = call("refund", order="17")


class Shop:
    """Its refund waits until the test lets it go on."""

    def __init__(self):
        self.began, self.go_on, self.refunds = threading.Event(), threading.Event(), []

    def refund(self, order: str) -> str:
        self.began.set()
        self.go_on.wait(30)
        self.refunds.append(order)
        return f"receipt {len(self.refunds)}"

    async def refund_from_async(self, order: str) -> str:
        return await asyncio.to_thread(self.refund, order)

    async def refund_wrapped(self, order: str) -> str:
        return await asyncio.wait_for(asyncio.gather(self.refund_from_async(order)), 20)

    async def refund_in_executor(self, order: str) -> str:
        return await asyncio.get_running_loop().run_in_executor(None, self.refund, order)

    def tool(self, function, **settings):
        return tool(
            function, name="refund", reconcile=lambda: "found" if self.refunds else None, **settings
        )

    def finish(self):
        self.go_on.set()
        until(lambda: not abandoned.running)


@pytest.fixture
def shop():
    yield (made := Shop())
    made.go_on.set()


async def cancel_in_the_call(session, shop):
    sending = asyncio.ensure_future(session.send("go"))
    await asyncio.to_thread(shop.began.wait)
    session.cancel()
    assert (await sending).status == "cancelled"


@pytest.mark.parametrize(
    "kind", ["refund", "refund_from_async", "refund_wrapped", "refund_in_executor"]
)
async def test_a_resume_waits_for_the_call_and_uses_its_result(shop, kind, any_store):
    agent, backend = scripted([REFUND, "ok"], [shop.tool(getattr(shop, kind))], store=any_store)
    await cancel_in_the_call(session := agent.session(), shop)
    asyncio.get_running_loop().call_later(0.1, shop.go_on.set)
    assert (await session.resume()).text == "ok"
    told = "receipt 1" if kind == "refund" else "found"  # an async tool's own code was cancelled
    assert (shop.refunds, results(backend)[0]["text"]) == (["17"], told)


async def test_a_job_that_still_waits_for_a_thread_never_starts_after_a_cancel(shop):
    async def refund(order: str) -> None:
        job = asyncio.get_running_loop().run_in_executor(pool, shop.refunds.append, order)
        shop.began.set()
        await job

    with ThreadPoolExecutor(1) as pool:
        pool.submit(shop.go_on.wait, 30)
        await cancel_in_the_call(scripted([REFUND], [shop.tool(refund)])[0].session(), shop)
        await asyncio.to_thread(until, lambda: not abandoned.running)
        shop.go_on.set()
    assert shop.refunds == []


async def test_an_async_tool_does_nothing_more_once_its_thread_ends(shop):
    async def refund_then_notify(order: str) -> None:
        await shop.refund_from_async(order)
        shop.refunds.append("notified")

    await cancel_in_the_call(scripted([REFUND], [shop.tool(refund_then_notify)])[0].session(), shop)
    await asyncio.to_thread(shop.finish)
    assert shop.refunds == ["17"]


@pytest.mark.parametrize("then", ["resume", "approve"])
async def test_a_call_that_runs_on_is_asked_about_and_its_result_still_wins(
    shop, then, monkeypatch
):
    monkeypatch.setattr(tool_call, "_LATE_SECONDS", 0.05)
    agent, backend = scripted([REFUND, "ok"], [shop.tool(shop.refund)])
    await cancel_in_the_call(session := agent.session(), shop)
    (asked,) = (await session.resume()).pending
    assert "still running" in asked.question
    await asyncio.to_thread(shop.finish)
    assert (await getattr(session, then)()).text == "ok"
    assert (shop.refunds, results(backend)[0]["text"]) == (["17"], "receipt 1")


def test_a_result_outlives_the_event_loop_that_asked_for_it(shop):
    agent, backend = scripted([REFUND, "ok"], [shop.tool(shop.refund)])
    asyncio.run(cancel_in_the_call(session := agent.session(), shop))
    shop.finish()
    asyncio.run(session.resume())
    assert (shop.refunds, results(backend)[0]["text"]) == (["17"], "receipt 1")


async def test_an_equal_call_after_a_time_out_gets_the_late_result(shop):
    def once_it_has_ended(messages, tools):
        shop.finish()
        return REFUND

    script = [REFUND, once_it_has_ended, "ok"]
    agent, backend = scripted(script, [shop.tool(shop.refund, timeout=0.05)])
    assert (await agent.session().send("go")).text == "ok"
    late = results(backend)[1]
    assert (shop.refunds, late["text"]) == (["17"], "receipt 1")
    assert "not run again" in late["warning"]


OTHER_PROCESS = """
import asyncio, sys
from minimal_agents import MinimalAgent, ScriptedLLMBackend, tool
from minimal_agents.runtime import tool_call
tool_call._LATE_SECONDS = 0.05
def refund(order: str) -> str:
    print("refunded again")
llm = ScriptedLLMBackend([lambda messages, tools: messages[-1]["content"]])
agent = MinimalAgent("test", llm, tools=[tool(refund, reconcile=lambda: None)], store=sys.argv[1])
print(asyncio.run(agent.session("s").resume()).text)
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_another_process_knows_of_the_call_and_gets_its_result(shop, kind, tmp_path, request):
    place = tmp_path / "s.db" if kind == "sqlite" else None
    place = place or request.getfixturevalue("postgres").new_database()
    session = scripted([REFUND], [shop.tool(shop.refund)], store=place)[0].session("s")
    await cancel_in_the_call(session, shop)
    line = [sys.executable, "-c", OTHER_PROCESS, str(place)]
    early = subprocess.check_output(line, text=True)
    await asyncio.to_thread(shop.finish)
    late = subprocess.check_output(line, text=True)
    assert ("still running" in early, "receipt 1" in late) == (True, True)
    assert "refunded again" not in early + late


async def test_a_tool_that_hangs_again_and_again_is_refused_until_its_threads_end(monkeypatch):
    monkeypatch.setattr(abandoned, "MOST_FOR_A_TOOL", 3)
    forever, threads = threading.Event(), []

    @tool(risk="read", timeout=0.05)
    def hang(n: int) -> None:
        threads.append(n)
        forever.wait(30)

    def after_they_end(messages, tools):
        forever.set()
        until(lambda: "hang" not in abandoned.running.values())
        return call("hang", n=9)

    script = [*(call("hang", n=n) for n in range(5)), after_they_end, "ok"]
    agent, backend = scripted(script, [hang])
    await agent.session().send("go")
    assert threads == [0, 1, 2, 9]
    assert "3 earlier calls of it are still running" in results(backend)[3]["text"]
