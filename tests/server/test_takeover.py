"""A server wakes the terminal's runs that it has taken over, and loosens none of their rules."""

import contextlib

import pytest

from minimal_agents import MinimalAgent, ScriptedLLMBackend, SessionBusy
from minimal_agents.core.session import runner_of
from minimal_agents.runtime import worker
from minimal_agents.runtime.answers import Answer
from minimal_agents.runtime.commands import Resume, Start
from minimal_agents.server.service import Service
from tests.runtime.test_inbox import until

PLACE = {"workspace": "shop"}


class Napper(MinimalAgent):
    async def solve(self, run, task):
        await run.human("May I?")
        await run.sleep(0.05)
        return "Awake."


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Return a session as a new process with these settings has it, and that process's agent."""
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.01)

    def opened(id="s", **settings):
        agent = Napper("test", ScriptedLLMBackend([]), store=tmp_path / "s.db")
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
