import threading

from minimal_agents import AgentConfig, MinimalAgent, ScriptedLLMBackend
from tests.support.scripts import call, calls, results, scripted, tool_names
from tests.support.ways import LOOK, PAY, WIRE, bank

BOTH = calls(call("one", task="a"), call("two", task="b"))


def helper(name, script, tools=(), **config):
    return MinimalAgent(name, ScriptedLLMBackend(script), tools=tools, config=AgentConfig(**config))


def test_sub_agents_run_together_each_in_its_own_context():
    both = threading.Barrier(2, timeout=10)

    def echo(messages, tools):
        both.wait()
        return "|".join(m["content"] for m in messages[1:])

    boss, backend = scripted([BOTH, "ok"], [helper("one", [echo]), helper("two", [echo])])
    boss.run("a secret")
    assert [result["text"] for result in results(backend)] == ["a", "b"]


async def test_their_questions_surface_on_the_parent_and_are_answered_one_by_one():
    ledger = []
    one = helper("one", [call("wire", cents=1), "1"], bank(ledger))
    two = helper("two", [WIRE, "2"], bank(ledger))
    session = scripted([BOTH, "ok"], [one, two])[0].session()
    pending = {q.arguments["cents"]: q.step for q in (await session.send("go")).pending}
    assert (len((await session.approve(pending[2])).pending), ledger) == (1, [2])
    assert ((await session.deny()).text, ledger) == ("ok", [2])


def test_a_sub_agent_can_narrow_permissions_and_never_widen_them():
    for parent, child in (("read-only", "auto"), ("auto", "read-only")):
        ledger = []
        one = helper("one", [PAY, "1"], bank(ledger), mode=child)
        scripted([call("one", task="a"), "ok"], [one], mode=parent)[0].run("go")
        assert (ledger, tool_names(one.llm.backend)) == ([], ["look"])


async def test_the_parents_budget_is_shared_and_only_the_parent_concludes():
    one = helper("one", [LOOK, PAY, LOOK], bank([]))
    boss, backend = scripted([call("one", task="a"), "Partial."], [one], max_total_tokens=500)
    one.llm.backend._replies[0] = LOOK | {"usage": {"prompt_tokens": 500}}
    result = await boss.session().send("go")
    assert (result.status, result.text) == ("limit", "Partial.")
    assert result.usage.input_tokens > 500
    assert (len(one.llm.backend.calls), tool_names(backend)) == (1, [])


async def test_a_sub_agents_own_limit_or_failure_is_a_result_for_the_parent():
    one = helper("one", [LOOK, "Half."], bank([]), max_tool_iterations=1)
    boss, backend = scripted([BOTH, "ok"], [one, helper("two", [])])
    assert (await boss.session().send("go")).status == "done"
    partial, failed = results(backend)
    assert partial["text"].endswith("partial.] Half.")
    assert failed["status"] == "error"


async def test_an_outage_in_a_sub_agent_fails_the_run_which_resumes_inside_it():
    ledger = []
    one = helper("one", [PAY, lambda *_: 1 / 0, "1"], bank(ledger))
    session = scripted([call("one", task="a"), "ok"], [one])[0].session()
    assert (await session.send("go")).status == "failed"
    assert ((await session.resume()).text, ledger) == ("ok", [1])


async def test_agents_that_call_each_other_are_stopped():
    agent = helper("one", [call("one", task="again")] * 50)
    agent.tool_registry.register_tool(agent.as_tool())
    assert "nest more than 8 deep" in (await agent.session().send("go")).text
