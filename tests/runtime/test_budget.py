import asyncio
import itertools

import pytest

from minimal_agents import AgentConfig, ConfigError, MinimalAgent, tool
from tests.support.scripts import call, calls, of_type, results, scripted


def step(n: int = 0) -> str:
    return "same"


def endless(make):
    counter = itertools.count()
    usage = {"usage": {"prompt_tokens": 90, "completion_tokens": 10}}
    return [lambda messages, tools: make(next(counter)) | usage if tools else "Partial."] * 50


@pytest.mark.parametrize(
    ("limit", "asked", "reason"),
    [
        ({"max_tool_iterations": 3}, 3, "3 turns"),
        ({"max_total_tokens": 150}, 2, "150 tokens"),
        ({"max_tool_calls": 2}, 3, "2 tool calls"),
    ],
)
async def test_at_a_limit_the_model_is_asked_once_without_tools(limit, asked, reason):
    agent, backend = scripted(endless(lambda n: call("step", n=n)), [step], **limit)
    result = await agent.session().send("go")
    assert (result.status, result.text) == ("limit", "Partial.")
    assert [bool(request["tools"]) for request in backend.calls] == [True] * asked + [False]
    assert reason in backend.calls[-1]["messages"][-1]["content"]
    assert len(results(backend)) == asked


async def test_the_clock_cuts_a_tool_short():
    @tool(risk="read")
    async def slow():
        await asyncio.sleep(1000)

    agent, _ = scripted(endless(lambda n: call("slow")), [slow], max_seconds=0.3)
    result = await agent.session().send("go")
    assert (result.status, result.text) == ("limit", "Partial.")


async def test_the_clock_cuts_a_model_call_short():
    class Slow:
        async def complete(self, messages, tools=None):
            await asyncio.sleep(1000 if tools else 0)
            return "Partial."

    agent = MinimalAgent("a", Slow(), tools=[step], config=AgentConfig(max_seconds=0.1))
    assert (await agent.session().send("go")).status == "limit"


async def test_waiting_for_a_person_spends_no_time():
    agent, _ = scripted([call("step"), "ok"], [tool(step, confirm=True)], max_seconds=1)
    session = agent.session()
    await session.send("go")
    await asyncio.sleep(1.1)
    assert (await session.approve()).status == "done"


def test_run_returns_the_partial_answer_with_a_warning_and_can_go_on():
    agent, _ = scripted([call("step"), "Partial.", "Whole."], [step], max_tool_iterations=1)
    with pytest.warns(UserWarning, match="partial"):
        assert agent.run("go") == "Partial."
    assert agent.run("continue") == "Whole."


async def test_a_model_that_will_not_conclude_still_leaves_an_answer():
    agent, _ = scripted([call("step")] * 9, [step])
    result = await agent.session().send("go")
    assert result.status == "limit"
    assert result.text.endswith("The last result was: same")


async def test_a_repeat_is_warned_and_then_ends_the_run():
    agent, backend = scripted(endless(lambda n: call("step")), [step])
    result = await agent.session().send("go")
    assert (result.status, result.text) == ("limit", "Partial.")
    assert ["warning" in seen for seen in results(backend)] == [False, True, True]


async def test_two_writes_that_take_turns_are_a_repeat():
    agent, backend = scripted(endless(lambda n: call("step", n=n % 2)), [step])
    assert (await agent.session().send("go")).status == "limit"
    assert len(backend.calls) < 9


async def test_a_long_result_that_repeats_is_noticed():
    dump = tool(lambda: "x" * 50_000, name="dump", risk="read")
    agent, backend = scripted(endless(lambda n: call("dump")), [dump])
    assert (await agent.session().send("go")).status == "limit"
    assert len(backend.calls) == 4


async def test_test_edit_test_is_no_repeat():
    test = tool(lambda: "1 failed", name="test", risk="execute")
    rounds = [calls(call("test"), call("step", n=n)) for n in range(5)]
    agent, backend = scripted([*rounds, "ok"], [test, step], mode="auto")
    session = agent.session()
    assert (await session.send("go")).status == "done"
    assert not any("warning" in seen for seen in results(backend))
    assert not of_type(session, "limit_reached")


async def test_polling_is_no_repeat():
    agent, _ = scripted([call("step")] * 5 + ["ok"], [tool(step, polling=True)])
    assert (await agent.session().send("go")).status == "done"


@pytest.mark.parametrize("wrong", [{"mode": "yolo"}, {"max_seconds": -1}, {"max_tool_calls": "3"}])
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        AgentConfig(**wrong)


async def test_a_burst_of_equal_calls_runs_twice_and_the_model_may_recover():
    ran = []
    pay = tool(lambda: ran.append(1), name="pay")
    session = scripted([calls(*[call("pay")] * 50), "Sorry."], [pay])[0].session()
    assert ((await session.send("go")).status, len(ran)) == ("done", 2)
    await session.replay()


async def test_a_token_budget_holds_when_the_server_reports_no_usage():
    script = [call("step", n=n) for n in range(20)]
    agent, backend = scripted(script, [step], max_total_tokens=100)
    assert (await agent.session().send("go")).status == "limit"
    assert len(backend.calls) < 6


async def test_a_stalled_closing_question_does_not_outlast_the_clock(monkeypatch):
    class Stalled:
        async def complete(self, messages):
            await asyncio.sleep(1000)

    monkeypatch.setattr("minimal_agents.runtime.budget._SHORTEST_CLOSING_SECONDS", 0.05)
    agent = MinimalAgent("a", Stalled(), config=AgentConfig(max_seconds=0.05))
    assert "gave no conclusion" in (await agent.session().send("go")).text
