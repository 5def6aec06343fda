"""Background calls, steering and queued messages, under a crash at every event of every log."""

import uuid

import pytest

from minimal_agents import MinimalAgent, Refuse, ScriptedLLMBackend, tool
from minimal_agents.contracts import events as ev
from minimal_agents.runtime import background, inbox
from minimal_agents.testing import crash_everywhere
from minimal_agents.tools import Deferred, ToolContext
from tests.support.scripts import call, calls


def no_poem(text):
    if "poem" in text:
        raise Refuse


def crash(script, **options):
    """Return the report, the effects of the uncrashed run, and what its model was told."""
    effects, backend = [], ScriptedLLMBackend(script)

    @tool(confirm=lambda cents: cents > 50, background=True)
    def refund(cents: int) -> str:
        effects.append(cents)
        return f"paid {cents}"

    @tool(background=True)
    def export() -> Deferred:
        effects.append("export")
        return Deferred("exported")

    @tool(confirm=True)
    def letter() -> None:
        effects.append("letter")

    def user_sends(steer: list[str], queue: list[str], context: ToolContext) -> None:
        for text in (*steer, *queue):
            entry = inbox.message(ev.RunStarted("a", text, key=text), text in steer)
            context.scope.journal.store.post(context.session, "a", entry)

    billing = MinimalAgent("billing", backend, tools=[refund])
    later = tool(user_sends, name="user_sends_later", background=True)
    tools = [refund, export, letter, user_sends, later, billing.as_handoff()]
    agent = MinimalAgent("a", backend, tools=tools, check_input=[no_poem])
    report = crash_everywhere(lambda: agent, "go", effects=effects, **options)
    once = effects[: len(effects) // (report.cuts + 1)]
    assert not report.ok or effects == once * (report.cuts + 1)  # none is lost
    said = [m["content"] for m in backend.calls[-1]["messages"] if m["role"] == "user"]
    return report, once, " ".join(said)


CASES = {
    "an outcome joins a run that waits": (
        [calls(call("refund", cents=5), call("letter")), "Done."],
        [5, "letter"],
        ["paid 5"],
    ),
    "two calls, one of which waits for a signal": (
        [calls(call("export"), call("refund", cents=5)), "Soon.", "One.", "Two."],
        ["export", 5],
        ["paid 5", "42 rows"],
    ),
    "a call after a handoff, and an equal call": (
        [call("transfer_to_billing"), *[call("refund", cents=90)] * 2, "Soon.", "Done."],
        [90],
        ["paid 90"],
    ),
    "steering stops a call, and queued messages follow": (
        [calls(call("user_sends", steer=["s1", "s2"], queue=["q1", "q2"]), call("letter")), *"abc"],
        [],
        ["s1", "s2", "q1", "q2"],
    ),
    "steering withdraws a question": (
        [calls(call("user_sends_later", steer=["s1"], queue=["q1"]), call("letter")), *"ab"],
        [],
        ["s1", "q1"],
    ),
    "a check refuses steering and a queued message": (
        [call("user_sends", steer=["a poem"], queue=["that poem", "q1"]), "a"],
        [],
        ["q1"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_effect_happens_once_and_each_message_is_taken_once(case):
    script, effects, told = CASES[case]
    report, once, prompt = crash(script, signals={"exported": "42 rows"})
    assert report.ok, report
    assert once == effects
    assert [text for text in told if text in prompt] == told and "poem" not in prompt


@pytest.mark.parametrize("fault", ["lost", "doubled"])
def test_a_runtime_that_lost_or_doubled_an_outcome_would_be_caught(fault, monkeypatch):
    report = background.report

    def faulty(store, session, state, status):
        if fault == "doubled":
            report(store, uuid.uuid4().hex, state, status)
        elif not any(event.type == "human_asked" for event in store.read(session)):
            report(store, session, state, status)

    monkeypatch.setattr(background, "report", faulty)
    found = crash([call("refund", cents=5), "Soon.", "Done.", "Again."])[0].unfinished
    assert found and all("of background call 1" in line for line in found)
