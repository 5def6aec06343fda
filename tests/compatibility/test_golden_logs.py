"""Today's code writes the logs that the first release wrote, and goes on from them."""

import re

import msgspec
import pytest

from minimal_agents import Session
from minimal_agents.stores.codec import decode_log
from minimal_agents.stores.opening import open_store
from minimal_agents.testing import assert_replays
from tests.compatibility.scenarios import SCENARIOS, SIDE_BY_SIDE, approve_all, path_of, play
from tests.support.ways import bank

pytestmark = pytest.mark.parametrize("name", SCENARIOS)


def golden(name):
    return decode_log(name, path_of(name).read_text("utf-8").splitlines(), 0, 1)


def comparable(name, events):
    varying = ("seq", "time", "idempotency_key")
    varying += ("model",)  # the first release logged any backend as gpt-4o-mini
    text = re.sub(r"call_[0-9a-f]{16}", "call", msgspec.json.encode(events).decode())
    if name in SIDE_BY_SIDE:  # of two equal calls, the one that finishes last gets the warning
        text = re.sub(r',"warning":"[^"]*"', "", text)
    plain = [{k: v for k, v in e.items() if k not in varying} for e in msgspec.json.decode(text)]
    return sorted(plain, key=lambda event: event["step"]) if name in SIDE_BY_SIDE else plain


async def test_a_run_gives_the_same_events(name):
    assert comparable(name, (await play(name)).events()) == comparable(name, golden(name))


async def test_a_waiting_run_goes_on_to_the_same_events(name):
    log, ledger, store = golden(name), [], open_store(None)
    waiting = next(e.seq for e in log if e.type == "run_ended" and e.status == "waiting")
    store.acquire("old")
    store.append("old", log[:waiting])
    store.release("old")
    agent = SCENARIOS[name](bank(ledger))
    await agent.session().send("go")  # this uses up the replies that the log already has
    done_before = list(ledger)

    session = Session(agent, "old", store)
    await approve_all(session, session.result)
    assert comparable(name, session.events()) == comparable(name, log)
    assert not set(ledger[len(done_before) :]) & set(done_before)


def test_the_log_replays(name):
    ledger = []
    assert_replays(SCENARIOS[name](bank(ledger)), path_of(name))
    assert ledger == []
