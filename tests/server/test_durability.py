"""The server after a crash or a rewind, and while its store cannot be used."""

import asyncio
import contextlib
import json
import sqlite3
import sys
import time
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import pytest

from minimal_agents.server.service import Service
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.support.command import command
from tests.support.scripts import scripted
from tests.support.services import Postgres, until
from tests.support.serving import Served

ONE = "/api/sessions/s"


class Shop(Served):
    def __init__(self, store, folder):
        super().__init__(cwd=folder)
        self.store, self.hold, self._ledger = store, folder / "hold", folder / "ledger"
        self._ledger.touch()

    def line(self):
        return [sys.executable, Path(__file__).with_name("shop.py"), self.store, self.port]

    def ledger(self):
        return self._ledger.read_text().split()

    def say(self, text, path=ONE, **headers):
        return self.ask(f"{path}/input", {"text": text, "wait": True}, **headers)[1]

    def status(self):
        return self.ask(ONE)[1].get("status")

    def start_shipping(self):
        self.hold.touch()
        self.ask(f"{ONE}/input", {"text": "ship"})
        until(self.ledger)


@pytest.fixture
def shop(tmp_path):
    with Shop(tmp_path / "s.db", tmp_path) as served:
        yield served


def test_an_approval_that_is_sent_again_after_a_crash_answers_nothing_else(shop):
    (asked,) = shop.say("refund")["pending"]
    shop.hold.touch()
    by_step = f"{ONE}/approve", {"step": asked["step"]}
    assert shop.ask(*by_step, Idempotency_Key="click")[0] == 202
    until(shop.ledger)
    shop.restart()
    shop.hold.unlink()
    until(lambda: shop.status() == "waiting")

    code, again = shop.ask(*by_step, Idempotency_Key="click")
    (unknown,) = again["pending"]
    assert (code, unknown["kind"], unknown["step"]) == (202, "unknown_outcome", asked["step"])
    assert shop.ask(f"{ONE}/approve", {"seq": asked["seq"]})[0] == 409
    resolved = shop.ask(f"{ONE}/resolve", {"seq": unknown["seq"], "result": "R7", "wait": True})
    assert ("R7" in resolved[1]["text"], shop.ledger()) == (True, ["refund"])


def test_a_repeated_cancel_or_fork_changes_nothing(shop):
    shop.say("refund")
    assert shop.ask(f"{ONE}/cancel", b"", Idempotency_Key="k")[1]["status"] == "cancelled"
    shop.say("refund")
    assert shop.ask(f"{ONE}/cancel", b"", Idempotency_Key="k")[1]["status"] == "waiting"
    forks = {shop.ask(f"{ONE}/fork", {}, Idempotency_Key="k")[1]["id"] for _ in range(2)}
    assert {info["id"] for info in shop.ask("/api/sessions")[1]} - {"s"} == forks != set()
    assert len(forks) == 1


def test_a_session_that_is_rewound_to_its_start_takes_input_and_remembers_keys(shop):
    first = shop.say("ship", Idempotency_Key="k")
    command("rewind", "s", "--yes", "--store", shop.store)
    assert shop.status() == "rewound"
    assert (shop.say("ship", Idempotency_Key="k"), shop.ledger()) == (first, ["ship"])
    assert shop.say("hello")["text"] == "Got: hello"


def answers_while_the_write_waits(shop):
    """Each request comes after the tool has ended, and must not wait for the store's deadline."""
    shop.hold.unlink()
    for _ in range(30):
        with shop.open("/v1/models", timeout=5) as reply:
            assert reply.status == 200
        time.sleep(0.02)


def test_a_locked_file_holds_up_only_those_who_write(shop):
    shop.start_shipping()
    with contextlib.closing(sqlite3.connect(shop.store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        answers_while_the_write_waits(shop)
        assert [info["status"] for info in shop.ask("/api/sessions")[1]] == ["running"]
    until(lambda: shop.status() == "done")
    assert shop.ledger() == ["ship"]


def test_a_locked_row_holds_up_no_other_session(postgres, tmp_path):
    with Shop(postgres.new_database(), tmp_path) as shop, psycopg.connect(shop.store) as other:
        shop.start_shipping()
        other.execute("SELECT 1 FROM minimal_agents.sessions WHERE id = 's' FOR UPDATE")
        answers_while_the_write_waits(shop)
        assert shop.say("hello", "/api/sessions/other", timeout=5)["status"] == "done"
        other.rollback()
        until(lambda: shop.status() == "done")


def test_a_run_goes_on_by_itself_after_an_outage_longer_than_the_deadline(tmp_path):
    with Postgres() as server, Shop(server.new_database(), tmp_path) as shop:
        shop.start_shipping()
        server.kill()
        answers_while_the_write_waits(shop)
        said = shop.process.stderr.readline() + shop.process.stderr.readline()
        assert "Session s waits" in said and "No session can be woken" in said  # each only once
        server.start()
        until(lambda: shop.status() == "done")
        assert shop.say("hello")["status"] == "done"


def test_accepted_input_is_advanced_although_another_server_held_the_lease_for_a_moment(tmp_path):
    async def scene():
        agent = scripted(["Hello."], store=tmp_path / "s.db")[0]
        service, session, other = Service(agent), agent.session("s"), SQLiteStore(tmp_path / "s.db")
        started = await service.submit(session, "hi", {})
        other.acquire("s")
        asyncio.get_running_loop().call_later(0.1, other.release, "s")
        return await asyncio.wait_for(service.outcome(session, started), 20)

    assert asyncio.run(scene()).text == "Hello."


def test_metadata_a_queue_a_signal_and_a_timer_outlast_kills(shop):
    order = {"text": "order", "metadata": {"user": "ann"}, "wait": True}
    assert shop.ask(f"{ONE}/input", order)[1]["waits"][0]["signal"] == "paid"
    assert shop.ask(f"{ONE}/input", order | {"metadata": {"user": "bob"}})[0] == 400
    assert shop.ask(f"{ONE}/input", {"text": "thanks", "when_busy": "queue"})[0] == 202
    shop.restart()
    for user, ids in (("ann", ["s"]), ("bob", [])):
        query = urlencode({"status": "waiting", "metadata": json.dumps({"user": user})})
        assert [info["id"] for info in shop.ask(f"/api/sessions?{query}")[1]] == ids
    assert shop.ask(f"{ONE}/signal", {"name": "paid", "value": 7})[0] == 202
    shop.restart()
    until(lambda: shop.ask(ONE)[1]["text"] == "Got: thanks")
    answers = [run["ended"]["text"] for run in shop.ask(f"{ONE}/runs")[1]["runs"]]
    assert answers == ["ann paid 7", "Got: thanks"]
