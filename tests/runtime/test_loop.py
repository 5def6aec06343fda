import asyncio
import threading

import pytest

from minimal_agents import HelloAgentsLLM, MinimalAgent, RunFailed, tool
from minimal_agents.contracts.messages import LLMResponse, ToolCall
from minimal_agents.runtime.loop import CallTools, Fail, Finish, Repair, decide
from minimal_agents.tools.builtin import CalculatorTool
from tests.support.model_server import ModelServer, Raw, cut, events
from tests.support.scripts import call, calls, of_type, results, scripted


def test_a_result_reaches_the_model_and_its_answer_the_caller():
    agent, backend = scripted([call("calculator", expression="2+3"), "Five."], [CalculatorTool()])
    assert agent.run("Add 2 and 3") == "Five."
    assert backend.calls[1]["messages"][-1] == {
        "role": "tool",
        "name": "calculator",
        "tool_call_id": "c1",
        "content": '{"status": "success", "text": "2+3 = 5.0", '
        '"data": {"expression": "2+3", "result": 5.0}}',
    }


async def test_every_phase_of_a_step_is_logged_in_order():
    agent, _ = scripted([call("calculator", expression="1"), "ok"], [CalculatorTool()])
    session = agent.session()
    await session.send("go")
    assert [event.type for event in session.events()] == [
        *("run_started", "menu_defined", "model_asked", "model_answered", "decided"),
        *("tool_proposed", "tool_judged", "tool_started", "tool_finished"),
        *("model_asked", "model_answered", "decided", "run_ended"),
    ]


@pytest.mark.parametrize(
    ("reply", "repairs", "capped", "expected"),
    [
        (LLMResponse("hi"), 1, False, Finish),
        (LLMResponse("", [ToolCall("1", "t")], stop="stop"), 0, False, CallTools),
        (LLMResponse(" ", reasoning="next I will edit"), 1, False, Repair),
        (LLMResponse(""), 0, False, Fail),
        (LLMResponse("half", stop="length"), 1, False, Repair),
        (LLMResponse("half", stop="length"), 1, True, Finish),
        (LLMResponse("<tool_call>", fault="unfinished"), 1, False, Repair),
    ],
)
def test_decide(reply, repairs, capped, expected):
    assert type(decide(reply, repairs, None, capped)) is expected


def test_a_model_that_stays_silent_fails_the_run():
    agent, backend = scripted([{"reasoning": "hmm"}] * 3)
    with pytest.raises(RunFailed, match="no usable answer"):
        agent.run("go")
    assert all(message["content"] for message in backend.calls[-1]["messages"])


def test_reads_run_together_and_their_results_keep_call_order():
    both, second_done = threading.Barrier(2, timeout=10), threading.Event()

    @tool(risk="read")
    def look(n: int) -> int:
        both.wait()
        if n == 1:
            second_done.wait(10)
        second_done.set()
        return n

    agent, backend = scripted([calls(call("look", n=1), call("look", n=2)), "ok"], [look])
    agent.run("go")
    assert [result["text"] for result in results(backend)] == ["1", "2"]


def test_other_calls_run_one_at_a_time_in_order():
    trace = []

    async def work(n: int):
        trace.append(n)
        await asyncio.sleep(0.02 if n == 1 else 0)
        trace.append(-n)

    agent, _ = scripted([calls(call("work", n=1), call("work", n=2)), "ok"], [work])
    agent.run("go")
    assert trace == [1, -1, 2, -2]


@pytest.mark.parametrize("broken", ["inside an argument", "before the final event"])
async def test_a_cut_stream_runs_nothing_and_is_retried(broken):
    written = []

    def write(text: str):
        written.append(text)

    half = call("write", text="the first try")
    first = cut(half) if broken == "inside an argument" else Raw(events(half)[:-3])
    with ModelServer(
        [first, call("write", text="again"), cut("Half an answer"), "Whole."]
    ) as server:
        llm = HelloAgentsLLM(model="m", base_url=server.url)
        session = MinimalAgent("a", llm, tools=[write]).session()
        result = await session.send("go")
    assert (result.text, written) == ("Whole.", ["again"])
    assert len(of_type(session, "model_answered")) == 2


def test_each_request_extends_the_last():
    script = [call("calculator", expression="1"), "one", call("calculator", expression="2"), "two"]
    with ModelServer(script) as server:
        llm = HelloAgentsLLM(model="m", base_url=server.url)
        agent = MinimalAgent("a", llm, tools=[CalculatorTool()])
        assert [agent.run("first"), agent.run("second")] == ["one", "two"]
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        assert after["messages"][: len(before["messages"])] == before["messages"]
        assert after["tools"] == before["tools"]
