"""The stores that sample_store.py wrote, from format 2 on, open whole and their runs go on."""

import asyncio
import contextlib
import json
import sqlite3

import msgspec
import psycopg
import pytest

from minimal_agents.memory import Memory
from minimal_agents.stores.codec import FORMAT_VERSION
from minimal_agents.stores.opening import open_store
from tests.compatibility.sample_store import LEDGER, shop
from tests.support.command import as_json
from tests.support.scripts import of_type


@pytest.fixture(params=range(2, FORMAT_VERSION + 1))  # so a new format needs its samples
def version(request):
    return request.param


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(old_store, paid):
    return shop(old_store, paid.append)


def stored_events(store):
    query = "SELECT session, event FROM {}events ORDER BY seq"
    if "://" in store:
        with psycopg.connect(store) as db:
            return db.execute(query.format("minimal_agents.")).fetchall()
    with contextlib.closing(sqlite3.connect(store)) as db:
        return db.execute(query.format("")).fetchall()


def test_every_field_of_every_event_is_read(old_store):
    logs = {}
    for session, text in stored_events(old_store):
        logs.setdefault(session, []).append(json.loads(text))
    store = open_store(old_store)
    read = {
        info.id: json.loads(msgspec.json.encode(store.read(info.id))) for info in store.sessions()
    }
    assert len(logs) == 5 and read == logs


def test_the_sessions_memory_artifact_and_schedule_are_there(agent, old_store):
    statuses = {info.id: info.status for info in agent.sessions()}
    waiting = dict.fromkeys(("approval", "timer", "signal"), "waiting")
    assert statuses == {"done": "done", "crashed": "interrupted", **waiting}
    assert [info.id for info in agent.sessions(metadata={"user": "小王"})] == ["done"]
    assert [r.content for r in Memory(old_store, project="shop").search("价格")] == ["价格用欧元"]
    (cut,) = of_type(agent.session("done"), "tool_finished")
    assert open_store(old_store).get_artifact("done", cut.artifact) == LEDGER
    assert "0 9 * * *" in json.dumps(as_json("schedule", "list", "--store", old_store))


async def test_a_finished_conversation_with_a_checkpoint_goes_on(agent, old_store):
    assert open_store(old_store).get_checkpoint("done")
    session = agent.session("done")
    assert (await session.send("Bye")).text == "Got: Bye"
    said = [message.content for message in session.messages() if message.role == "user"]
    assert said == ["ledger 17", *(f"Message {n}" for n in range(25)), "Bye"]
    assert session.usage.total_tokens == 28 * 12


async def test_an_approval_is_answered_and_the_queued_message_follows(agent, paid):
    session = agent.session("approval")
    (asked,) = session.result.pending
    assert (await session.approve(seq=asked.seq)).status == "done"
    await until_answered(session, "Got: Thanks")
    assert paid == ["large"]


async def test_a_worker_wakes_the_timer(agent, paid):
    working = asyncio.create_task(agent.work())
    await until_answered(agent.session("timer"), "Got: The timer brought None.")
    working.cancel()
    await asyncio.wait([working])
    assert paid == ["timer-after"]


async def test_a_signal_ends_the_wait(agent, paid):
    result = await agent.session("signal").signal("shipped", "包裹")
    assert (result.text, paid) == ("Got: The signal brought 包裹.", ["signal-after"])


async def test_a_call_that_a_crash_cut_short_is_not_repeated(agent, paid):
    (asked,) = (await agent.session("crashed").resume()).pending
    assert (asked.kind, paid) == ("unknown_outcome", [])


async def until_answered(session, text):
    async with asyncio.timeout(60):
        while not (session.result and session.result.text == text):
            await asyncio.sleep(0.05)
