import asyncio
import signal
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowHistory
from temporalio.exceptions import ApplicationError
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from minimal_agents import (
    AgentBase,
    AgentError,
    ConfigError,
    MinimalAgent,
    ScriptedLLMBackend,
    SessionBusy,
    tool,
)
from minimal_agents.core.agent_base import store_of
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.commands import Resume, Start
from minimal_agents.runtime.scheduler import Scheduler
from minimal_agents.runtime.schedules import Schedule, add_schedule, list_schedules
from minimal_agents.temporal import Workers, workflow
from minimal_agents.temporal.workers import Activities, connect
from tests.support.command import command, served_by
from tests.support.model_server import ModelServer
from tests.support.obedient import Obedient
from tests.support.scripts import call, scripted
from tests.support.services import until
from tests.support.serving import Served


async def test_a_program_hands_runs_over_and_only_ids_cross(temporal, tmp_path, monkeypatch):
    paid = []

    @tool(confirm=True)
    def pay(to: str) -> str:
        paid.append(to)
        return "secret"

    monkeypatch.setattr(workflow, "_ADVANCES", 2)
    replies = [call("pay", to="secret"), call("pay", to="another"), "secret"]
    agent, _ = scripted(replies, [pay], store=tmp_path / "s.db")
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    workers, client = Workers(agent), await Client.connect(temporal.address)
    working = asyncio.ensure_future(workers.work())
    for _ in range(2):
        await workers.submit("s", "secret", key="k")
    await workers.approve("s", (await workers.result("s")).pending[0].step)
    await workers.deny("s", (await workers.result("s")).pending[0].step)
    assert ((await workers.result("s")).status, paid) == ("done", ["secret"])
    await client.get_workflow_handle("test/s").result()

    stranger = MinimalAgent("stranger", agent.llm, store=tmp_path / "s.db")
    await Workers(stranger, client, queue="test").submit("t", "secret")
    with pytest.raises(AgentError, match="No worker"):
        await workers.result("t")
    working.cancel()
    await asyncio.wait([working])

    runs = [
        client.get_workflow_handle(w.id, run_id=w.run_id) async for w in client.list_workflows()
    ]
    events = [event for run in runs for event in (await run.fetch_history()).events]
    assert any(e.HasField("workflow_execution_continued_as_new_event_attributes") for e in events)
    assert not any(b"secret" in event.SerializeToString() for event in events)


async def test_a_run_that_no_workflow_knows_goes_on_after_its_worker_died(temporal, tmp_path):
    agent, _ = scripted(["Done."], store=tmp_path / "s.db")
    await runner_of(agent.session("s")).submit(Start("go"))  # as a background call is begun
    working = asyncio.ensure_future(Workers(agent, temporal.address, queue="lost").work())
    await asyncio.to_thread(until, lambda: agent.sessions(status="done"))
    working.cancel()
    await asyncio.wait([working])


async def test_a_worker_leaves_a_terminals_run_whose_rules_may_be_stricter(temporal, tmp_path):
    agent, _ = scripted(["Done."] * 3, store=tmp_path / "s.db")
    workers, places = Workers(agent, temporal.address, queue="own"), {"workspace": str(tmp_path)}
    await connect(workers, places)

    async def begin(id, **settings):
        (runner := runner_of(agent.session(id))).settings = places | settings
        await runner.submit(Start("go"))

    await begin("terminal", deny=["pay"])
    working = asyncio.ensure_future(workers.work())
    for id in ("first", "second"):  # so that the worker has looked at the terminal's run twice
        await begin(id, served=True)
        await asyncio.to_thread(until, lambda id=id: agent.session(id).result)
    working.cancel()
    await asyncio.wait([working])
    assert [event.type for event in agent.session("terminal").events()] == ["run_started"]


def test_serve_hands_runs_to_a_worker_which_can_be_cancelled_and_stopped(
    temporal, start_worker, tmp_path
):
    obedient, one = Obedient(), "/api/sessions/s"
    with (
        ModelServer(obedient) as model,
        Served("--model", "unused", "--temporal", temporal.address, cwd=tmp_path) as served,
    ):
        worker = start_worker(*served_by(model))
        (asked,) = served.ask(f"{one}/input", {"text": "write oak", "wait": True})[1]["pending"]
        assert (
            served.ask(f"{one}/approve", {"step": asked["step"], "wait": True})[1]["status"]
            == "done"
        )
        served.ask(f"{one}/input", {"text": "slow"})
        next(e for e in served.events("s") if (e["type"], e.get("step")) == ("model_asked", "2.1"))
        assert served.ask(f"{one}/cancel", {})[1]["status"] == "cancelled"
        obedient.go.set()
        assert served.ask(f"{one}/resume", {"wait": True})[1]["text"] == "First half, second half."
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0
    assert (tmp_path / "out.txt").read_text() == "oak"


async def test_a_late_cancel_spares_a_resumed_run_and_the_next_one():
    agent, _ = scripted(["Done."])
    session, cancel = agent.session("s"), Activities(agent, {}).cancel
    await runner_of(session).submit(Start("Go"))
    await cancel("s", 1)
    assert session.result.status == "cancelled"
    await runner_of(session).submit(Resume())
    await cancel("s", 1)
    resumed = session.events()[-1].seq
    assert (await runner_of(session).advance_as_worker()).status == "done"
    await runner_of(session).submit(Start("More"))
    await cancel("s", resumed)
    assert session.result is None


async def test_waiting_revives_a_lost_workflow_and_ends_with_a_terminated_one(
    temporal, tmp_path, monkeypatch
):
    monkeypatch.setattr("minimal_agents.temporal.workers._POLLS_A_CHECK", 1)
    agent, _ = scripted(["Done."], store=tmp_path / "s.db")
    workers = Workers(agent, client := await Client.connect(temporal.address))
    await workers.submit("stopped", "Go")
    await client.get_workflow_handle("test/stopped").terminate()
    with pytest.raises(AgentError, match="No worker"):
        await workers.result("stopped")
    await runner_of(agent.session("lost")).submit(Start("Go"))
    working = asyncio.ensure_future(workers.work())
    assert (await workers.result("lost")).text == "Done."
    working.cancel()
    await asyncio.wait([working])


SLOW_TOOL = """
import time

def pay() -> str:
    with open("ledger", "a") as ledger:
        ledger.write("paid")
    time.sleep(2)
    return "paid"

TOOLS = [pay]
"""


def test_a_programs_run_moves_on_from_a_worker_that_is_stopped_inside_a_call(
    temporal, start_worker, tmp_path
):
    (tmp_path / "agent/tools").mkdir(parents=True)
    (tmp_path / "agent/config.yaml").write_text("name: test")
    (tmp_path / "agent/tools/pay.py").write_text(SLOW_TOOL)
    agent, _ = scripted([], store=tmp_path / "s.db")
    asyncio.run(Workers(agent, temporal.address).submit("s", "Pay"))
    with ModelServer([call("pay"), "Paid."]) as model:
        flags = "--agent", "agent", "--store", "s.db", *served_by(model)
        first = start_worker(*flags)
        until((tmp_path / "ledger").exists, 30)
        first.terminate()
        assert (first.wait(30), agent.session("s").result) == (0, None)
        start_worker(*flags)
        assert until(lambda: agent.session("s").result).text == "Paid."
    assert (tmp_path / "ledger").read_text() == "paid"


def test_a_missing_store_or_server_is_named(temporal):
    with pytest.raises(ConfigError, match="store="):
        Workers(scripted([])[0])
    temporal.kill()
    done = command("worker", "--model", "m", "--temporal", temporal.address)
    assert (done.returncode, "does not answer" in done.stderr) == (2, True)


async def test_a_history_of_the_first_release_still_replays():
    """It has an approval, a cancel during an activity, and the end of the workflow."""
    history = WorkflowHistory.from_json("s", Path(__file__).with_name("history.json").read_text())
    runner = UnsandboxedWorkflowRunner()
    replayer = Replayer(workflows=[workflow.SessionWorkflow], workflow_runner=runner)
    assert (await replayer.replay_workflow(history)).replay_failure is None


async def test_workers_take_signals_timers_and_what_another_process_queues(temporal, tmp_path):
    class Shop(AgentBase):
        async def solve(self, run, task):
            if task == "order":
                paid = await run.wait("paid")
                await run.sleep(1)
                return f"{run.metadata['user']} paid {paid}"
            return task

    def shop():
        return Shop("shop", ScriptedLLMBackend([]), store=tmp_path / "s.db")

    workers = Workers(shop(), client := await Client.connect(temporal.address))
    working = asyncio.ensure_future(workers.work())
    await workers.submit("s", "order", metadata={"user": "ann"})
    assert (await workers.result("s")).waits[0].signal == "paid"
    await workers.signal("s", "paid", 7)
    await asyncio.to_thread(
        until, lambda: shop().session("s").messages()[-1].content == "ann paid 7"
    )
    history = await client.get_workflow_handle("shop/s").fetch_history()
    timers = [e.timer_started_event_attributes for e in history.events]
    assert any(0 < timer.start_to_fire_timeout.ToMilliseconds() <= 1000 for timer in timers)

    await runner_of(shop().session("s")).post(Start("hello"), steer=False)  # Temporal is not told
    assert (await workers.result("s")).text == "hello"
    working.cancel()
    await asyncio.wait([working])


async def test_a_worker_runs_schedules_and_leaves_their_runs_to_its_own_kind(
    temporal, tmp_path, clock
):
    agent, _ = scripted(["Done."], store=tmp_path / "s.db")
    store, workers = store_of(agent), Workers(agent, temporal.address)
    add_schedule(store, Schedule("job", "0 * * * *", "UTC", "Go", 15, agent_name="test"))
    clock.set("09:00")

    async def die(runner):  # it has logged the start, and has not told Temporal
        raise SessionBusy

    await Scheduler(store, "test", {}, lambda id: runner_of(agent.session(id)), die).start_due()
    with pytest.raises(ApplicationError) as refusal:
        await Activities(agent, {"mode": "auto"}).advance("job-20300107T0900Z")
    assert (refusal.value.non_retryable, len(store.read("job-20300107T0900Z"))) == (False, 1)

    working = asyncio.ensure_future(workers.work())
    await asyncio.to_thread(
        until, lambda: store.sessions(1, "done") and list_schedules(store)[0].last
    )
    (info,) = list_schedules(store)
    assert (info.last.text, info.has_worker, len(store.sessions())) == ("Done.", True, 1)
    working.cancel()
    await asyncio.wait([working])
