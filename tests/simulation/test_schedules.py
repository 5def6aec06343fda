"""Seeded histories of a schedule: time passes, workers race and crash, and a person answers.

At the end, each slot that has come must have run once or be logged as missed, but not both. No
run may have started outside its window, or before the one before it had ended.
"""

import asyncio
import contextlib
import itertools
import os
import random

import pytest

from minimal_agents import SessionBusy, StoreError
from minimal_agents.core.session import runner_of
from minimal_agents.runtime import scheduler, schedules
from minimal_agents.runtime.scheduler import Scheduler
from minimal_agents.runtime.schedules import INBOX, MISSED_UNTIL, Schedule
from minimal_agents.stores.postgres.store import PostgresStore
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.simulation.world import Bank, Process

HISTORIES = int(os.environ.get("HISTORIES", "200")) // 20
PERIOD, WINDOW = 300, 420  # seconds. Two slots can be within the window at once
WRITES = ("acquire", "append", "release", "replace_entry")


class Worker(Process):
    """A process that runs schedules, and can crash before or after any write."""

    def __init__(self, history, store):
        super().__init__(history.bank, store)
        self.writes_left, self.history = None, history
        for name in WRITES:
            setattr(self.store, name, self._counted(getattr(self.store, name)))
        self.scheduler = Scheduler(self.store, "a", {}, self.open, self.wake)

    def open(self, id):
        return runner_of(self.agent.session(id))

    async def wake(self, runner):
        await asyncio.sleep(0)  # another worker may come in here

    def _counted(self, write):
        def count():
            if self.writes_left is not None and self.alive:
                self.writes_left -= 1
                if self.writes_left < 0:
                    self.crash()

        def call(session, *rest):
            count()
            if not self.alive and write.__name__ != "release":
                raise StoreError("The process has crashed.")
            if write.__name__ == "append" and rest[0][0].seq == 1:
                self.history.began.setdefault(session, self.history.now)
            result = write(session, *rest)
            count()
            return result

        return call


class History:
    def __init__(self, seed, stores, monkeypatch):
        self.random, self.stores, self.bank = random.Random(seed), stores, Bank()
        self.now, self.began, self.trace = 1_900_000_000.0, {}, [f"seed {seed}"]
        for module in (scheduler, schedules):
            monkeypatch.setattr(module, "time", self)
        task = self.random.choice(["do pay:1", "do wire:1"])  # `wire` waits for a person
        made = Schedule(f"job{seed}", "*/5 * * * *", "Asia/Kathmandu", task, 7, agent_name="a")
        info = schedules.add_schedule(stores[0], made)
        self.schedule, self.first = info.schedule, info.next
        self.workers = [Worker(self, store) for store in stores]
        self.approved = 0

    def time(self):
        return self.now

    async def play(self):
        try:
            for _ in range(12):
                self.now += self.random.choice([0, 1, 150, PERIOD, PERIOD, 2 * PERIOD, 2000])
                await self.step()
            self.workers = [Worker(self, store) for store in self.stores]
            await self.workers[0].scheduler.start_due()
            self.check()
        except BaseException as error:
            error.add_note("\n".join(self.trace))
            raise
        finally:
            schedules.remove_schedule(self.stores[0], self.schedule.name)

    async def step(self):
        for number, store in enumerate(self.stores):
            if not self.workers[number].alive:
                self.workers[number] = Worker(self, store)
            self.workers[number].writes_left = self.random.choice([None, self.random.randrange(12)])
        awake = self.random.sample(self.workers, self.random.randint(1, 2))
        self.trace.append(f"{self.now - self.first}: {[w.writes_left for w in awake]}")
        await asyncio.gather(*(worker.scheduler.start_due() for worker in awake))
        listed = self.stores[0].sessions(len(self.began))
        unended, waiting = (
            [info.id for info in listed if info.id in self.began and info.status == status]
            for status in ("interrupted", "waiting")
        )
        assert len(unended + waiting) <= 1, "two runs overlap"
        with contextlib.suppress(StoreError, SessionBusy):
            for id in unended:
                await awake[0].open(id).advance_as_worker()
            for id in waiting if self.random.random() < 0.5 else ():
                session = awake[0].agent.session(id)
                self.approved += (approves := session.result.pending[0].kind == "approval")
                await (session.approve if approves else session.deny)()

    def check(self):
        covered, ran = 0, 0
        for slot in itertools.count(self.first, PERIOD):
            if slot > self.now:
                break
            log = self.stores[0].read(id := self.schedule.session_of(slot))
            assert bool(log) != (slot <= covered), f"{id} was skipped, or logged twice"
            assert [event.type for event in log].count("run_started") <= 1, f"{id} ran twice"
            if notes := [e.value for e in log if getattr(e, "key", "") == MISSED_UNTIL]:
                covered = notes[0]
                assert len(log) == 3, f"{id} was missed, and ran"
            elif log:
                ran += 1
                assert 0 <= self.began[id] - slot < WINDOW, f"{id} ran outside its window"
        assert (
            self.bank.landed["pay", "1"] <= ran and self.bank.landed["wire", "1"] <= self.approved
        )
        assert self.stores[0].inbox(INBOX)[0].due == slot


async def play(seeds, stores, monkeypatch):
    for seed in seeds:
        await History(seed, stores, monkeypatch).play()


@pytest.fixture
def on_sqlite(tmp_path):
    return [SQLiteStore(tmp_path / "s.db") for _ in range(2)]


@pytest.mark.timeout(120 + HISTORIES)
async def test_histories_on_sqlite(on_sqlite, monkeypatch):
    await play(range(HISTORIES), on_sqlite, monkeypatch)


@pytest.mark.timeout(120 + HISTORIES)
async def test_histories_on_postgres(postgres, monkeypatch):
    url = postgres.new_database()
    await play(range(HISTORIES // 5), [PostgresStore(url) for _ in range(2)], monkeypatch)


def overlap_is_allowed(monkeypatch):
    async def nothing(*_):
        return ""

    monkeypatch.setattr(Scheduler, "_overlap", nothing)


def nothing_is_too_late(monkeypatch):
    monkeypatch.setattr(scheduler, "_gap", lambda *_: None)


def a_gap_is_not_logged(monkeypatch):
    log = Scheduler._log_unstarted
    monkeypatch.setattr(Scheduler, "_log_unstarted", lambda *a: log(*a[:-1], a[-1][1:]))


@pytest.mark.parametrize("fault", [overlap_is_allowed, nothing_is_too_late, a_gap_is_not_logged])
async def test_it_finds_a_missing_safeguard_by_itself(fault, on_sqlite, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=r"overlap|outside its window"):
        await play(range(100), on_sqlite, monkeypatch)
