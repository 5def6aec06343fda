"""100 sessions on 3 workers, while workers, PostgreSQL and Temporal all fail."""

import signal
import time
from collections import Counter

import pytest

from minimal_agents.contracts import events as ev
from minimal_agents.stores.opening import open_store
from tests.support.command import served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call
from tests.support.services import Postgres, until
from tests.support.serving import Served

SESSIONS, PAYMENTS = 100, 3
TOOL = """
import os, time
from pathlib import Path

def pay(order: str) -> str:
    with open("ledger", "a") as ledger:
        ledger.write(f"{order} {os.getpid()}\\n")
    time.sleep(0.3)
    while Path(f"hold-{os.getpid()}").exists():  # so that a fault surely lands inside an effect
        Path(f"held-{os.getpid()}").write_text(order)
        time.sleep(0.05)
    return "paid"

TOOLS = [pay]
"""


def payer(body):
    paid = sum(message["role"] == "tool" for message in body["messages"])
    task = body["messages"][1]["content"]
    return call("pay", order=f"{task}/{paid}") if paid < PAYMENTS else "All paid."


@pytest.mark.timeout(300)
def test_no_effect_repeats_and_no_session_is_lost(temporal, start_worker, tmp_path):
    (tmp_path / "agent/tools").mkdir(parents=True)
    (tmp_path / "agent/config.yaml").write_text("name: payer")
    (tmp_path / "agent/tools/pay.py").write_text(TOOL)
    (ledger := tmp_path / "ledger").touch()

    def effects():
        return [line.split() for line in ledger.read_text().splitlines()]

    def caught_in_an_effect(worker):
        (tmp_path / f"hold-{worker.pid}").touch()
        held = tmp_path / f"held-{worker.pid}"
        return until(lambda: held.exists() and held.read_text()).partition("/")[0]

    def more_effects():
        count = len(effects())
        until(lambda: len(effects()) >= count + 10)

    with Postgres() as postgres, ModelServer(payer) as model:
        store = open_store(url := f"{postgres.new_database()}?lease=4")
        flags = "--agent", "agent", "--store", url, *served_by(model)

        def statuses():
            return {info.id: info.status for info in store.sessions()}

        with Served(*flags, "--temporal", temporal.address, cwd=tmp_path) as served:
            for number in range(SESSIONS):
                assert (
                    served.ask(f"/api/sessions/s{number}/input", {"text": f"s{number}"})[0] == 202
                )
        workers = [start_worker(*flags, "--jobs", 2) for _ in range(3)]
        until(lambda: len({pid for _, pid in effects()}) == 3)

        cut = [caught_in_an_effect(frozen := workers[0])]
        frozen.send_signal(signal.SIGSTOP)
        for killed in workers[1:]:
            cut.append(caught_in_an_effect(killed))
            killed.kill()
            start_worker(*flags, "--jobs", 2)
        # Before the crash of PostgreSQL, which would free the session even if no lease ran out.
        until(lambda: statuses()[cut[0]] != "running", 20)
        for service in (postgres, temporal):
            more_effects()
            service.kill()
            time.sleep(1)
            service.start()
        assert len(effects()) < (SESSIONS - 6) * PAYMENTS, "the faults came too late to matter"

        until(lambda: statuses()[cut[0]] == "waiting", 150)
        taken_over = store.read(cut[0])
        (tmp_path / f"hold-{frozen.pid}").unlink()
        frozen.send_signal(signal.SIGCONT)
        until(lambda: set(statuses().values()) <= {"done", "waiting"}, 150)
        frozen.terminate()
        assert frozen.wait(60) == 0

        assert store.read(cut[0]) == taken_over, "the stale worker wrote"
        orders = Counter(order for order, _ in effects())
        assert set(orders.values()) == {1}
        ended = statuses()
        assert len(ended) == SESSIONS
        assert {ended[session] for session in cut} == {"waiting"}
        # Each of five faults can cut only the calls in flight: 2 a worker, or 4 for a server.
        assert list(ended.values()).count("waiting") <= 3 * 2 + 2 * 4
        for session, status in ended.items():
            asked = [e.kind for e in store.read(session) if isinstance(e, ev.HumanAsked)]
            if status == "done":
                assert all(f"{session}/{number}" in orders for number in range(PAYMENTS))
            assert asked == ["unknown_outcome"] * (status == "waiting")

        with Served(*flags, "--temporal", temporal.address, cwd=tmp_path) as served:
            (question,) = [e for e in taken_over if isinstance(e, ev.HumanAsked)]
            answer = {"step": question.step, "wait": True}
            assert served.ask(f"/api/sessions/{cut[0]}/deny", answer)[1]["text"] == "All paid."
        assert len(effects()) == len({order for order, _ in effects()})
