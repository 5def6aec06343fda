"""Which slots of a schedule run and which are missed, with `agent.work()` as the worker."""

import asyncio
import contextlib
from datetime import datetime

import pytest

from minimal_agents import AgentBase, ConfigError, MinimalAgent, ScriptedLLMBackend
from minimal_agents.core.agent_base import store_of
from minimal_agents.runtime import schedules
from minimal_agents.runtime.schedules import (
    Schedule,
    add_schedule,
    list_schedules,
    remove_schedule,
)


class Clerk(AgentBase):
    def __init__(self, store=None, name="clerk"):
        super().__init__(name, ScriptedLLMBackend([]), store=store)
        self.store, self.done = store_of(self), []

    async def solve(self, run, task):
        if task == "ask":
            await run.human("May I?")
        self.done.append(task)
        return "Done."


def add(
    store, cron="0 * * * *", task="work", name="job", zone="UTC", max_delay=15, agent_name="clerk"
):
    return add_schedule(store, Schedule(name, cron, zone, task, max_delay, agent_name=agent_name))


async def until(holds):
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def working(*agents):
    tasks = [asyncio.create_task(agent.work()) for agent in agents]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def at(moment, clock, store):
    """Set the clock, and return the first schedule once nothing of it is due or running."""

    def rests():
        info = list_schedules(store)[0]
        due, last = info.missed_since or info.next <= clock.time(), info.last
        busy = last and (last.status in ("running", "interrupted") or store.is_held(last.session))
        return not (due or busy)

    clock.set(moment)
    await until(rests)
    return list_schedules(store)[0]


def outcomes(store):
    return {info.id.removeprefix("job-20300107T"): info.status for info in store.sessions()}


async def test_a_slot_runs_once_on_time_and_not_again_when_the_clock_goes_back(any_store, clock):
    clerks = [Clerk(any_store) for _ in range(3)]
    assert not add(any_store).has_worker
    async with working(*clerks):
        await until(lambda: list_schedules(any_store)[0].has_worker)
        for moment in ("08:59:59", "09:00", "08:30", "09:00", "10:14:59"):
            info = await at(moment, clock, any_store)
    assert outcomes(any_store) == {"0900Z": "done", "1000Z": "done"}
    assert [task for clerk in clerks for task in clerk.done] == ["work", "work"]
    assert (info.last.text, info.schedule.local(info.next)) == ("Done.", "2030-01-07 11:00 UTC")
    assert not list_schedules(any_store)[0].has_worker


async def test_slots_past_the_max_delay_are_logged_once_as_missed_and_can_be_run_by_hand(
    any_store, clock
):
    clerk, first = Clerk(any_store), add(any_store).next
    clock.set("12:15")
    (unattended,) = list_schedules(any_store)
    assert (unattended.missed_since, unattended.next) == (first, first + 4 * 3600)
    async with working(clerk):
        last = (await at("12:15", clock, any_store)).last
    assert (outcomes(any_store), last.status, clerk.done) == ({"0900Z": "cancelled"}, "missed", [])
    assert last.text == (
        "Missed. It was due at 2030-01-07 09:00 UTC, and no worker came until "
        "2030-01-07 12:15 UTC. That also missed 3 later slots."
    )
    await clerk.session(last.session).resume()
    assert (list_schedules(any_store)[0].last.status, clerk.done) == ("done", ["work"])


async def test_of_several_slots_within_the_max_delay_only_the_latest_runs(clock):
    clerk = Clerk()
    add(clerk.store, "* * * * *")
    async with working(clerk):
        await at("08:03:30", clock, clerk.store)
        assert outcomes(clerk.store) == {"0801Z": "cancelled", "0803Z": "done"}
        await at("2031-01-07 08:00Z", clock, clerk.store)
    assert "1,000 or more later slots" in clerk.session("job-20300107T0804Z").result.text
    assert clerk.done == ["work", "work"]


async def test_no_slot_starts_while_the_last_run_waits_for_a_person(any_store, clock):
    clerk = Clerk(any_store)
    add(any_store, task="ask")
    async with working(clerk):
        waiting = (await at("09:00", clock, any_store)).last
        for moment in ("10:00", "11:00"):
            last = (await at(moment, clock, any_store)).last
            assert last.status == "missed"
            assert f"{waiting.session}, still waits for a person" in last.text
        await clerk.session(waiting.session).approve()
        assert (await at("12:00", clock, any_store)).last.status == "waiting"
        clerk.session("job-20300107T1200Z").delete()
        assert list_schedules(any_store)[0].last.status == "deleted"
        assert (await at("13:00", clock, any_store)).last.status == "waiting"


async def test_no_slot_starts_while_the_last_run_is_under_way(clock):
    class Slow(Clerk):
        async def solve(self, run, task):
            await go.wait()
            return "Done."

    clerk, go = Slow(), asyncio.Event()
    add(clerk.store)
    async with working(clerk):
        clock.set("09:00")
        await until(lambda: outcomes(clerk.store) == {"0900Z": "running"})
        assert "has not ended" in (await at("10:00", clock, clerk.store)).last.text
        go.set()
        await until(lambda: outcomes(clerk.store)["0900Z"] == "done")
        assert (await at("11:00", clock, clerk.store)).last.status == "done"


async def test_only_its_own_agent_runs_a_schedule_and_only_until_it_is_removed(any_store, clock):
    clerk, other = Clerk(any_store), Clerk(any_store, "other")
    add(any_store, name="a", agent_name="other")
    add(any_store, name="b")
    add(any_store, name="c", agent_name="other")
    remove_schedule(any_store, "c")
    async with working(other):
        await at("09:00", clock, any_store)
        assert [info.has_worker for info in list_schedules(any_store)] == [True, False]
    assert (list(outcomes(any_store)), clerk.done) == (["a-20300107T0900Z"], [])


async def test_a_run_that_cannot_start_is_logged_as_failed(clock):
    agent = MinimalAgent("clerk", ScriptedLLMBackend([]), system_prompt=lambda data: data["user"])
    add(store_of(agent))
    async with working(agent):
        last = (await at("09:00", clock, store_of(agent))).last
    assert (last.status, last.text) == ("failed", "The run could not start: KeyError('user')")


# In Berlin, 02:00 becomes 03:00 on 31 March 2030, and 03:00 becomes 02:00 on 27 October.
@pytest.mark.parametrize(
    ("cron", "added", "expected"),
    [
        ("0 9 * * *", "03-30 00:00", ["03-30 09:00+01", "03-31 09:00+02", "04-01 09:00+02"]),
        ("30 2 * * *", "03-30 12:00", ["03-31 03:00+02", "04-01 02:30+02"]),
        ("0,30 2,3 * * *", "03-30 12:00", ["03-31 03:00+02", "03-31 03:30+02", "04-01 02:00+02"]),
        ("0 * * * *", "03-30 23:30", ["03-31 01:00+01", "03-31 03:00+02", "03-31 04:00+02"]),
        ("30 2 * * *", "10-26 12:00", ["10-27 02:30+02", "10-28 02:30+01"]),
        ("30 2 * * *", "10-27 01:10", ["10-28 02:30+01"]),  # it is added in the repeated hour
        ("0 * * * *", "10-26 23:30", ["10-27 02:00+02", "10-27 02:00+01", "10-27 03:00+01"]),
    ],
)
async def test_changes_of_daylight_saving(clock, cron, added, expected):
    clerk = Clerk()
    clock.set(f"2030-{added}Z")
    info = add(clerk.store, cron, zone="Europe/Berlin")
    async with working(clerk):
        for moment in expected:
            assert info.next == datetime.fromisoformat(f"2030-{moment}").timestamp(), moment
            info = await at(f"2030-{moment}", clock, clerk.store)
    assert list(outcomes(clerk.store).values()) == ["done"] * len(expected)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"name": "job"}, "already a schedule 'job'"),
        ({"name": "two words"}, "name is up to 64 letters"),
        ({"name": "x" * 65}, "name is up to 64 letters"),
        ({"task": " "}, "task is empty"),
        ({"task": "x" * 100_001}, "100,000 characters"),
        ({"max_delay": 1441}, "1 to 1,440 minutes"),
        ({"zone": "new york"}, "Did you mean America/New_York"),
        ({"zone": "Europe/Berln"}, "Did you mean Europe/Berlin"),
        ({"zone": "../etc/passwd"}, "no time zone"),
        ({"zone": "localtime"}, "no time zone"),
        ({"cron": "@daily"}, "It has 1 field"),
        ({"cron": "* * * * * *"}, "It has 6 fields"),
        ({"cron": "0 24 * * *"}, "Bad hour"),
        ({"cron": "0 0 31 2 *"}, "Bad day-of-month"),
        ({"cron": "0 0 * * 1#1/2"}, "no cron expression"),
        ({"cron": "0 0 */31 2 MON#5"}, "no time that will come"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(given, error):
    store = Clerk().store
    kept = add(store).schedule
    with pytest.raises(ConfigError, match=error):
        add(store, **{"name": "new", "task": "other"} | given)
    assert [info.schedule for info in list_schedules(store)] == [kept]


def test_a_store_holds_a_stated_number_of_schedules(monkeypatch):
    monkeypatch.setattr(schedules, "MAX_SCHEDULES", 1)
    add(store := Clerk().store)
    with pytest.raises(ConfigError, match="1 schedules at most"):
        add(store, name="second")
