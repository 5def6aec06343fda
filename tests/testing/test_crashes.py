import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import (
    AgentBase,
    AgentConfig,
    ConfigError,
    MinimalAgent,
    ScriptedLLMBackend,
    tool,
)
from minimal_agents.runtime.call_step import ToolCallStep
from minimal_agents.testing import crash_everywhere
from minimal_agents.tools import Deferred, ToolContext
from tests.support.scripts import call, calls, scripted
from tests.support.ways import WAYS, OwnBlocking, bank


@pytest.mark.parametrize("way", WAYS)
def test_no_cut_repeats_an_effect_or_a_finished_model_call(way):
    ledger = []
    report = crash_everywhere(lambda: WAYS[way](bank(ledger)), "go", effects=ledger)
    assert report.ok, report
    assert report.cuts > 30
    assert report.unknown_outcomes >= 4  # either side of each of the two effects
    assert ledger.count(1) == ledger.count(2) == report.cuts + 1  # and none is lost


def test_every_crash_happens_while_a_timed_out_call_holds_a_lease(monkeypatch):
    monkeypatch.setattr("minimal_agents.runtime.tool_call._LATE_SECONDS", 0)
    made, finish = [], threading.Event()

    def make_agent():
        made.append(1)
        slow = tool(lambda: finish.wait(), name="slow", timeout=0.01)
        return scripted([call("slow"), "It is slow."], [slow])[0]

    try:
        report = crash_everywhere(make_agent, "go")
    finally:
        finish.set()
    assert len(made) == 1 + 2 * report.cuts  # one for each run, and one more after each crash


@pytest.mark.parametrize("honest", [True, False])
def test_a_reconcile_function_that_claims_an_effect_too_soon_is_reported(honest):
    paid = []

    def was_paid(context: ToolContext) -> bool:
        return context.idempotency_key in paid or not honest

    @tool(reconcile=was_paid)
    def pay(cents: int, context: ToolContext) -> None:
        paid.append(context.idempotency_key)

    report = crash_everywhere(lambda: scripted([call("pay", cents=5), "Paid."], [pay])[0], "go")
    lost = [] if honest else ["pay({'cents': 5}), cut after event 8 (tool_started)"]
    assert (report.lost_effects, len(paid)) == (lost, report.cuts + 1 - len(lost))


@pytest.mark.parametrize("careless", [False, True])
def test_cuts_reach_past_sleeps_signals_time_outs_and_deferred_calls(careless):
    sent = []

    def verify() -> Deferred:
        sent.append("verify")
        return Deferred("verified")

    def mail(text: str) -> None:
        sent.append(text)

    class FollowUp(AgentBase):
        async def solve(self, run, task):
            verdict = await run.call(verify)
            await run.sleep(3 * 86400)
            paid = [await run.wait("paid", timeout=60) for _ in range(2)]
            with pytest.raises(TimeoutError):
                await run.wait("review", timeout=60)
            if careless:
                sent.append("outside a tool")
            if run.patched("mail"):
                await run.call(mail, {"text": f"{verdict.text} {paid}"})

    def make():
        return FollowUp("a", ScriptedLLMBackend([]))

    report = crash_everywhere(make, "go", effects=sent, signals={"verified": "real", "paid": 5})
    assert report.ok != careless, report
    assert sent.count("real [5, 5]") == sent.count("verify") == report.cuts + 1
    with pytest.raises(ConfigError, match="'verified': its value"):
        crash_everywhere(make, "go")


CALL = st.builds(call, st.sampled_from(["pay", "wire", "look", "nope"]), cents=st.integers(1, 3))
REPLY = st.lists(CALL, min_size=1, max_size=3).map(lambda made: calls(*made)) | st.just("")


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    st.lists(REPLY, max_size=3).filter(lambda script: script.count("") < 3),
    st.sampled_from([MinimalAgent, OwnBlocking]),
    st.sampled_from([{}, {"max_tool_calls": 2}, {"max_tool_iterations": 1}]),
)
def test_random_scripts_survive_every_cut(script, kind, limits):
    ledger = []

    def make():
        llm, config = ScriptedLLMBackend([*script, "ok", "ok"]), AgentConfig(**limits)
        return kind("a", llm, tools=bank(ledger), config=config)

    report = crash_everywhere(make, "go", effects=ledger)
    assert report.ok, report


@pytest.mark.parametrize("way", ["until", "retry", "read the result", "after a step of its own"])
def test_an_agent_that_depends_on_a_result_gets_no_false_alarm(way):
    sent = []

    async def submit(cents: int, context: ToolContext) -> dict:
        sent.append(cents)
        if way == "after a step of its own":
            await context.ask("Word the receipt.")
        return {"receipt": 7}

    class Desk(AgentBase):
        async def solve(self, run, task):
            if way == "until":
                return await run.loop(task, tools=[submit], until="submit")
            response = await run.call(submit, {"cents": 5})
            if way == "retry" and not response.ok:
                response = await run.call(submit, {"cents": 5})
            return response.data["receipt"]

    script = [call("submit", cents=5)]
    report = crash_everywhere(lambda: Desk("d", ScriptedLLMBackend(script)), "go", effects=sent)
    assert report.ok and report.unknown_outcomes, report
    assert len(sent) == report.cuts + 1


def test_an_effect_outside_a_tool_is_caught():
    sent = []

    class Careless(AgentBase):
        async def solve(self, run, task):
            sent.append("email")
            return await run.ask(task)

    report = crash_everywhere(lambda: Careless("a", ScriptedLLMBackend(["ok"])), "go", effects=sent)
    assert not report.ok
    assert report.repeated_effects[0].startswith("'email', cut before event 2")


def test_a_runtime_that_forgot_interrupted_calls_would_be_caught(monkeypatch):
    monkeypatch.setattr(ToolCallStep, "interrupted", False)
    assert crash_everywhere(lambda: WAYS["minimal"](bank([])), "go").repeated_effects
