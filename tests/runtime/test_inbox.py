"""Messages and cancels reach a run at any time, from any process."""

import asyncio
import contextlib
from dataclasses import dataclass

import pytest

from minimal_agents import ConfigError, PlanAndExecuteAgent, SessionBusy, tool
from minimal_agents.core.session import runner_of
from minimal_agents.runtime import inbox
from minimal_agents.runtime.commands import Start
from tests.support.scripts import call, calls, of_type, results, scripted
from tests.support.ways import PAY, WIRE, bank


class Gate:
    """A tool that stays open until the test closes it."""

    def __init__(self):
        self.entered, self.leave = asyncio.Event(), asyncio.Event()

    async def slow(self) -> str:
        self.entered.set()
        await self.leave.wait()
        return "done"


def two_processes(script, tools, store, **settings):
    """Two agents that share a store, and a script for as long as they take turns."""
    first, backend = scripted(script, tools, store=store, **settings)
    second = scripted([], tools, store=store, **settings)[0]
    second.llm = first.llm
    return first, second, backend


def said(backend, request=-1):
    return [m["content"] for m in backend.calls[request]["messages"] if m["role"] == "user"]


async def until(holds):
    async with asyncio.timeout(30):
        while not holds():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def working(agent):
    task = asyncio.ensure_future(agent.work())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def test_a_steer_reaches_the_next_call_and_unstarted_calls_are_reconsidered(any_store):
    gate, ledger = Gate(), []
    script = [calls(call("slow"), PAY), "Not paid."]
    first, second, backend = two_processes(script, [gate.slow, *bank(ledger)], any_store)
    running = asyncio.ensure_future(first.session("s").send("Pay it."))
    await gate.entered.wait()
    steering = asyncio.ensure_future(second.session("s").send("No, wait!", when_busy="steer"))
    await until(lambda: any_store.inbox("s"))
    gate.leave.set()
    assert (await running).text == (await steering).text == "Not paid."
    assert (ledger, said(backend)) == ([], ["Pay it.", "No, wait!"])
    assert "new message" in results(backend)[1]["text"]
    session = second.session("s")
    assert [m.content for m in session.messages()] == ["Pay it.", "No, wait!", "Not paid."]
    assert (len(session.runs()), any_store.inbox("s")) == (1, [])
    await session.replay()


async def test_a_steer_withdraws_the_question_about_a_call(any_store):
    ledger = []
    session = scripted([WIRE, "Dropped."], bank(ledger), store=any_store)[0].session()
    (asked,) = (await session.send("Wire it.")).pending
    assert (await session.send("Do not.", when_busy="steer")).text == "Dropped."
    with pytest.raises(ConfigError):
        await session.approve(seq=asked.seq)
    assert ledger == []


async def test_a_steer_reaches_the_step_that_a_plan_is_working_on():
    gate = Gate()
    script = ["1. look", call("slow"), "Looked.", "Done."]
    agent, backend = scripted(script, [gate.slow], PlanAndExecuteAgent)
    running = asyncio.ensure_future((session := agent.session()).send("Look."))
    await gate.entered.wait()
    await session.start("In French.", when_busy="steer")
    gate.leave.set()
    await running
    assert said(backend, 2)[-1] == "In French."


async def test_queued_messages_are_taken_once_and_in_order_after_an_approval(any_store):
    script = [WIRE, "Wired.", "a", "b"]
    first, second, backend = two_processes(script, bank([]), any_store)
    await first.session("s").send("Wire it.")
    for text in ("one", "two", "one"):
        sent = await second.session("s").send(text, when_busy="queue", idempotency_key=text)
        assert sent.status == "waiting"
    with pytest.raises(ConfigError, match="another input"):
        await second.session("s").send("three", when_busy="queue", idempotency_key="one")
    assert any_store.due("test", 9e9, 10) == []  # no worker spins while it waits

    assert (await first.session("s").approve()).text == "Wired."
    again = await second.session("s").send("two", when_busy="queue", idempotency_key="two")
    assert (again.text, said(backend)) == ("b", ["Wire it.", "one", "two"])
    assert (await second.session("s").send("one", idempotency_key="one")).text == "a"
    assert len(backend.calls) == 4


async def test_a_plain_message_does_not_overtake_the_queue_and_a_worker_takes_it(any_store):
    first, second, backend = two_processes([WIRE, "a"], bank([]), any_store)
    await first.session("s").send("Wire it.")
    await first.session("s").send("one", when_busy="queue")
    first.session("s").cancel()
    with pytest.raises(SessionBusy, match="queued messages"):
        await first.session("s").send("two")
    async with working(second):
        await until(lambda: len(backend.calls) == 2)
        assert [e async for e in first.session("s").follow()][-1].text == "a"


async def test_start_returns_at_once_and_another_process_follows_and_cancels(any_store):
    gate = Gate()
    first, second, _ = two_processes([call("slow")], [gate.slow], any_store)
    await first.session("s").start("go")
    seen = []
    async for event in second.session("s").follow():
        seen.append(event)
        if event.type == "tool_started":
            second.session("s").cancel()
    assert (seen, seen[-1].status) == (second.session("s").events(), "cancelled")


async def test_no_effect_starts_once_a_cancel_from_another_process_has_returned(any_store):
    ledger = []

    def cancelled_meanwhile(messages, tools):
        second.session("s").cancel()
        return PAY

    script = [cancelled_meanwhile, "ok"]
    first, second, _ = two_processes(script, bank(ledger), any_store)
    assert ((await first.session("s").send("go")).status, ledger) == ("cancelled", [])
    assert (await first.session("s").resume()).text == "ok"  # that cancel is used up


async def test_a_worker_goes_on_with_its_own_interrupted_runs_only(tmp_path):
    first, second, _ = two_processes(["Hello."], [], tmp_path / "s.db")
    other = scripted(["Wrong."], store=tmp_path / "s.db")[0]
    other.name = "other"
    for agent, id in ((first, "ours"), (other, "theirs")):
        await agent.session(id).start("hi")
        await agent._worker.close()  # its process ends
    async with working(second):
        await until(lambda: second.session("ours").result)
    assert [(s.id, s.status) for s in second.sessions()] == [
        ("ours", "done"),
        ("theirs", "interrupted"),
    ]


async def test_bad_choices_and_a_full_inbox_are_refused(monkeypatch):
    monkeypatch.setattr(inbox, "MAX_ENTRIES", 2)
    session = scripted([call("ask")], [tool(lambda: 1, name="ask", confirm=True)])[0].session()
    with pytest.raises(ConfigError, match="refuse, steer, queue"):
        await session.send("go", when_busy="later")
    await session.send("go")
    for _ in range(2):
        await session.signal("x")
    with pytest.raises(SessionBusy, match="2 messages and signals"):
        await session.signal("x")
    assert len(of_type(session, "run_started")) == 1


@pytest.mark.parametrize("when_busy", ["refuse", "queue", "steer"])
async def test_a_stored_message_keeps_its_output_type_in_this_process(when_busy):
    @dataclass
    class Count:
        n: int

    session = scripted(['{"n": 1}', '{"n": 2}'])[0].session()
    assert (await session.send("a", when_busy=when_busy, output_type=Count)).output == Count(1)
    await session.start("b", when_busy=when_busy, output_type=Count)
    async for _ in session.follow():
        pass
    assert session.result.output == Count(2)


async def test_a_runs_picture_stays_when_a_steering_message_joins_its_first_turn():
    agent, backend = scripted(["A dot."])
    session = agent.session()
    picture = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"
    await runner_of(session).post(Start("What is this?", {"images": [picture]}), steer=False)
    await session.send("Be brief", when_busy="steer")
    first, second = backend.calls[0]["messages"][1:]
    assert (first["content"][1]["type"], second["content"]) == ("image_url", "Be brief")
