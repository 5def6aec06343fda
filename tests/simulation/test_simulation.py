"""Runs seeded histories. For the long mode, set HISTORIES: `HISTORIES=10000 scripts/test ...`."""

import os
from dataclasses import replace

import pytest

from minimal_agents.log import checkpoint, state
from minimal_agents.log.rewinds import outlasting
from minimal_agents.runtime import abandoned, commands, tool_call
from minimal_agents.runtime.script_steps import ScriptSteps
from minimal_agents.stores.postgres.store import PostgresStore
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.simulation.history import History
from tests.simulation.scripts import ScriptHistory

HISTORIES = int(os.environ.get("HISTORIES", "200"))
ON_POSTGRES = HISTORIES // 5
WITH_SCRIPTS = HISTORIES // 25  # each run of a script starts an interpreter


@pytest.fixture(autouse=True)
def in_miniature(monkeypatch):
    monkeypatch.setattr(tool_call, "_LATE_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "INTERVAL", 10)


@pytest.fixture
def on_sqlite(tmp_path):
    return [SQLiteStore(tmp_path / "s.db") for _ in range(2)]


async def play(seeds, stores, kind=History):
    for seed in seeds:
        await kind(seed, stores).play()


@pytest.mark.timeout(120 + HISTORIES)
async def test_histories_on_sqlite(on_sqlite):
    await play(range(ON_POSTGRES, HISTORIES), on_sqlite)


@pytest.mark.timeout(120 + HISTORIES)
async def test_histories_on_postgres(postgres):
    url = postgres.new_database()
    await play(range(ON_POSTGRES), [PostgresStore(url) for _ in range(2)])


@pytest.mark.timeout(120 + HISTORIES)
async def test_histories_with_scripts(on_sqlite):
    await play(range(WITH_SCRIPTS), on_sqlite, ScriptHistory)


def answers_ignore_their_seq(monkeypatch):
    find = commands.event_for
    monkeypatch.setattr(commands, "event_for", lambda a, *rest: find(replace(a, seq=None), *rest))


def abandoned_calls_are_not_looked_for(monkeypatch):
    async def nothing(*_):
        return abandoned.Late()

    monkeypatch.setattr(abandoned, "look_up", nothing)


def a_rewind_forgets(monkeypatch):
    def only_the_money(events):
        return replace(outlasting(events), unknown_effects={}, keyed=[])

    monkeypatch.setattr(state, "outlasting", only_the_money)


@pytest.mark.parametrize(
    "fault", [answers_ignore_their_seq, abandoned_calls_are_not_looked_for, a_rewind_forgets]
)
async def test_it_finds_a_missing_safeguard_by_itself(fault, on_sqlite, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=r"landed \d+ times|logged again|not taken once"):
        await play(range(500), on_sqlite)


async def test_it_finds_a_yes_that_covers_a_call_that_was_not_listed(on_sqlite, monkeypatch):
    monkeypatch.setattr(ScriptSteps, "_is_next", lambda *_: True)
    with pytest.raises(AssertionError, match=r"landed \d+ times"):
        await play(range(50), on_sqlite, ScriptHistory)
