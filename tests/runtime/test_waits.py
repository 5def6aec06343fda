"""A run waits for a time or a signal, and holds nothing meanwhile."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from minimal_agents import AgentBase, ConfigError, LogMismatch, ScriptedLLMBackend
from minimal_agents.tools import Deferred
from tests.runtime.test_inbox import until, working
from tests.support.scripts import call, results, scripted


def agent_that(solve, store=None):
    kind = type("Agent", (AgentBase,), {"solve": lambda self, run, task: solve(run)})
    return kind("a", ScriptedLLMBackend([]), store=store)


@pytest.mark.parametrize("kind", [float, timedelta, datetime])
async def test_a_worker_in_another_process_wakes_a_sleeping_run(any_store, kind):
    async def solve(run):
        soon = {float: 0.3, timedelta: timedelta(seconds=0.3)}
        await run.sleep(soon.get(kind) or datetime.now(UTC) + soon[timedelta])
        return "awake"

    session = agent_that(solve, any_store).session("s")
    result = await session.send("go")
    assert (result.status, result.pending, len(result.waits)) == ("waiting", [], 1)
    assert not any_store.is_held("s")
    async with working(agent_that(solve, any_store)):
        await until(lambda: session.result and session.result.text == "awake")
        await until(lambda: not any_store.inbox("s"))
    assert session.events()[-1].time >= result.waits[0].until - 0.001
    await session.replay()


async def test_a_resume_does_not_cut_a_sleep_short_and_a_cancel_ends_it():
    async def solve(run):
        await run.sleep(timedelta(days=3))

    session = agent_that(solve).session()
    first = await session.send("go")
    assert (await session.resume()).waits == first.waits
    with pytest.raises(ConfigError, match="waiting for a signal or a time"):
        await session.send("more")
    session.cancel()
    assert (session.result.status, session.result.waits) == ("cancelled", [])


async def test_signals_are_kept_if_early_taken_in_order_and_counted_once(any_store):
    async def solve(run):
        return [await run.wait("paid") for _ in range(3)]

    session = agent_that(solve, any_store).session("s")
    assert await session.signal("paid", {"n": 1}, idempotency_key="a") is None
    await session.signal("shipped", "other")
    assert (await session.send("go")).waits[0].signal == "paid"
    other = agent_that(solve, any_store).session("s")
    for value, key in (({"n": 1}, "a"), (2, "b"), (2, "b")):
        assert (await other.signal("paid", value, idempotency_key=key)).status == "waiting"
    assert (await other.signal("paid")).text == '[{"n": 1}, 2, null]'


@pytest.mark.parametrize("step", ["wait", "human"])
async def test_a_wait_times_out_once_and_for_all(step):
    async def solve(run):
        try:
            await getattr(run, step)("paid", timeout=0.05)
        except TimeoutError:
            return f"late {await run.wait('next')}"
        return "in time"

    session = agent_that(solve).session()
    await session.send("go")
    await asyncio.sleep(0.06)
    with pytest.raises(ConfigError, match=r"is over|not waiting"):
        await session.approve()
    await session.signal("paid")
    assert (await session.signal("next", 1)).text == "late 1"
    await session.replay()


async def test_a_deferred_call_runs_once_and_gets_the_signal_as_its_result(any_store):
    began = []

    def check(name: str) -> Deferred:
        began.append(name)
        return Deferred(f"identity-{name}", timeout=0.01 if name == "late" else None)

    script = [call("check", name="ann"), call("check", name="late"), "ok"]
    agent, backend = scripted(script, [check], store=any_store)
    session = agent.session()
    assert (await session.send("go")).waits[0].signal == "identity-ann"
    assert (await session.resume()).pending == []
    await session.signal("identity-ann", {"verified": True})
    async with working(agent):
        await until(lambda: session.result and session.result.status == "done")
    verified, late = results(backend)
    assert (began, verified["data"]) == (["ann", "late"], {"verified": True})
    assert late["error"]["code"] == "timeout"


@pytest.mark.parametrize("bad", ["3 days", float("nan"), float("inf")])
async def test_a_bad_duration_is_named(bad):
    async def solve(run):
        await run.sleep(bad)

    assert (
        "seconds, a timedelta or a datetime" in (await agent_that(solve).session().send("x")).text
    )


async def test_patched_lets_old_and_new_runs_go_on_after_a_deploy(tmp_path):
    async def old(run):
        return await run.wait("go")

    async def unguarded(run):
        await run.record("audit", lambda: 1)
        return await run.wait("go")

    async def new(run):
        audited = run.patched("audit") and await run.record("audit", lambda: 1)
        return [audited, await run.wait("go")]

    store = tmp_path / "s.db"
    await agent_that(old, store).session("old").send("x")
    await agent_that(new, store).session("new").send("x")
    with pytest.raises(LogMismatch):
        await agent_that(unguarded, store).session("old").resume()
    for id, expected in (("old", "[false, 7]"), ("new", "[1, 7]")):
        session = agent_that(new, store).session(id)
        assert (await session.signal("go", 7)).text == expected
        await session.replay()
