"""A server wakes the terminal's runs that it has taken over, and loosens none of their rules."""

import contextlib
import time

import pytest

from minimal_agents import MinimalAgent, ScriptedLLMBackend, SessionBusy
from minimal_agents.cli.background_calls import finish_calls
from minimal_agents.core.session import runner_of
from minimal_agents.runtime import worker
from minimal_agents.runtime.answers import Answer
from minimal_agents.runtime.commands import Resume, Start
from minimal_agents.server.service import Service
from tests.runtime.test_inbox import until
from tests.support import services
from tests.support.command import as_json, command, served_by

PLACE = {"workspace": "shop"}


class Napper(MinimalAgent):
    async def solve(self, run, task):
        await run.human("May I?")
        await run.sleep(0.05)
        return "Awake."


@pytest.fixture
def process(any_store, monkeypatch):
    """Return a session as a new process with these settings has it, and that process's agent."""
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.01)

    def opened(id="s", **settings):
        agent = Napper("test", ScriptedLLMBackend([]), store=any_store)
        runner_of(session := agent.session(id)).settings = PLACE | settings
        return session, agent

    return opened


@contextlib.asynccontextmanager
async def serving(agent, **settings):
    await (service := Service(agent, PLACE | settings)).open()
    try:
        yield service
    finally:
        await service.close()


async def let_it_poll(service):
    """Return once the server has woken a later timer than any that is set now."""
    started = await service.submit(other := service.agent.session(), "go", {})
    await service.outcome(other, started)
    await service.resume(other, Resume(Answer(True)))
    await until(lambda: other.result and other.result.status == "done")


@pytest.mark.parametrize("interrupted", [False, True])
async def test_the_timer_of_a_run_that_was_answered_through_the_server_is_woken(
    process, interrupted
):
    terminal = runner_of(process(deny=["pay"])[0])
    await (terminal.submit if interrupted else terminal.advance)(Start("go"))
    session, agent = process()
    async with serving(agent, deny=["pay"]) as service:
        await let_it_poll(service)
        assert session.events()[-1].type == ("run_started" if interrupted else "run_ended")
        if interrupted:
            await service.outcome(session, await service.resume(session, Resume()))
        await service.resume(session, Resume(Answer(True)))
        await until(lambda: session.result and session.result.text == "Awake.")


@pytest.mark.parametrize(
    ("began", "answered", "woken"),
    [
        ({}, {"served": True}, True),
        ({"served": True}, {}, True),
        ({}, {}, False),
        ({"deny": ["pay"]}, {"deny": ["pay"], "served": True}, False),
        ({"served": True}, {"deny": ["pay"]}, False),
    ],
)
async def test_a_later_server_wakes_no_run_whose_terminal_had_stricter_rules(
    process, began, answered, woken
):
    await process(**began)[0].send("go")
    assert (await process(**answered)[0].approve()).status == "waiting"
    session, agent = process()
    async with serving(agent) as service:
        await let_it_poll(service)
        if woken:
            await until(lambda: session.result and session.result.text == "Awake.")
        else:
            assert session.result.status == "waiting"
        if "deny" in answered:
            with pytest.raises(SessionBusy, match="stricter"):
                await service.resume(session, Resume())


def inputs(session):
    return [event.input for event in session.events() if event.type == "run_started"]


@pytest.mark.parametrize("began", [{}, {"schedule": "daily", "allow": ["pay"]}])
async def test_a_message_queued_behind_a_terminals_run_starts_once_that_is_cancelled(
    process, began
):
    await (terminal := process(**began)[0]).send("go")
    session, agent = process()
    async with serving(agent) as service:
        await service.post(session, Start("next"), steer=False)
    terminal.cancel()
    session, agent = process()
    async with serving(agent):
        await until(lambda: inputs(session) == ["go", "next"])


@pytest.mark.parametrize("run", ["interrupted", "waiting"])
@pytest.mark.parametrize("sent", ["queue", "steer", "signal"])
async def test_input_that_would_resume_a_run_of_another_strategy_is_refused(process, run, sent):
    terminal, _ = process(began_as="react")
    await (terminal.send("go") if run == "waiting" else runner_of(terminal).submit(Start("go")))
    session, agent = process()
    async with serving(agent) as service:
        with pytest.raises(SessionBusy, match="react strategy"):
            if sent == "signal":
                await service.signal(session, "paid", 1, "")
            else:
                await service.post(session, Start("next"), steer=sent == "steer")
    assert service.store.inbox("s") == []


async def test_a_server_starts_no_message_of_a_stricter_terminal(process):
    await (terminal := process()[0]).send("go")
    await runner_of(process(deny=["pay"])[0]).post(Start("pay"), steer=False)
    await runner_of(process(served=True)[0]).post(Start("next"), steer=False)
    terminal.cancel()
    session, agent = process()
    async with serving(agent) as service:
        with pytest.raises(SessionBusy, match="stricter"):
            await service.post(session, Start("another"), steer=False)
        await let_it_poll(service)
    assert inputs(session) == ["go"]


async def test_a_terminal_with_stricter_rules_starts_the_message_that_the_server_may_not(process):
    await process()[0].send("go")
    await runner_of(process(served=True)[0]).post(Start("next"), steer=False)
    terminal, _ = process(deny=["pay"])
    (wait,) = (await terminal.approve()).waits
    await until(lambda: time.time() > wait.until)
    await terminal.resume()
    await until(lambda: inputs(terminal) == ["go", "next"] and terminal.result)


async def test_a_terminal_that_finishes_its_run_leaves_the_servers_message_to_the_server(process):
    terminal, its_agent = process()
    await terminal.send("go")
    (wait,) = (await terminal.approve()).waits
    await runner_of(process(served=True)[0]).post(Start("next"), steer=False)
    await until(lambda: time.time() > wait.until)
    assert (await terminal.resume()).text == "Awake."
    await until(lambda: not its_agent._worker.tasks)
    await finish_calls(its_agent, terminal)
    assert inputs(terminal) == ["go"]
    session, agent = process()
    async with serving(agent):
        await until(lambda: inputs(session) == ["go", "next"])


@pytest.mark.parametrize(
    ("began", "sender", "resumed"),
    [
        ({}, {"served": True}, True),
        ({}, {}, False),
        ({"deny": ["pay"]}, {"served": True, "deny": ["pay"]}, False),
        ({"began_as": "react"}, {"served": True}, False),
        ({"schedule": "daily", "allow": ["pay"]}, {"served": True}, False),
    ],
)
async def test_a_server_resumes_the_interrupted_run_before_its_message_if_it_may(
    process, began, sender, resumed
):
    await runner_of(process(**began)[0]).submit(Start("go"))
    await runner_of(process(**sender)[0]).post(Start("next"), steer=False)
    session, agent = process()
    async with serving(agent) as service:
        await let_it_poll(service)
        assert bool(session.result) == resumed


def test_a_message_queued_behind_a_question_is_answered_after_the_command_approves(
    model, served, tmp_path
):
    asked = as_json("run", *served_by(model), "--no-sandbox", "write a", cwd=tmp_path)
    path, message = f"/api/sessions/{asked['session']}", {"text": "say b", "when_busy": "queue"}
    key = {"Idempotency_Key": "once"}
    assert served.ask(f"{path}/input", message, **key)[0] == 202
    assert command("approve", asked["session"], cwd=tmp_path).returncode == 0
    services.until(lambda: len(model.requests) == 3)
    reply = served.ask(f"{path}/input", message | {"wait": True}, **key)[1]
    assert (reply["status"], reply["text"]) == ("done", "b")
