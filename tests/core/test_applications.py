"""What a backend needs: who a run is for, approvals by staff, and queries."""

import asyncio
import dataclasses
import logging

import pytest

from minimal_agents import AgentBase, AgentConfig, ConfigError, MinimalAgent, tool
from minimal_agents import ScriptedLLMBackend as Script
from minimal_agents.memory import Memory
from minimal_agents.tools import Deferred, ToolContext
from tests.support.scripts import call, calls, of_type, results, scripted
from tests.support.ways import LOOK, PAY, WIRE, bank


@dataclasses.dataclass
class Deps:
    password: str


async def test_a_call_approved_in_another_process_runs_as_the_customer(any_store):
    ran = []

    @tool(confirm=True)
    def refund(context: ToolContext) -> str:
        ran.append((context.metadata["user"], context.deps.password))
        return "ok"

    def shop(*script):
        return MinimalAgent(
            "shop",
            Script(script),
            tools=[refund],
            store=any_store,
            system_prompt=lambda metadata: f"You work for {metadata['tenant']}.",
            deps=lambda metadata: Deps(f"hunter2-{metadata['tenant']}"),
        )

    today, tomorrow = shop(call("refund")), shop("Done.")
    await today.session("s", metadata={"user": "u17", "tenant": "acme"}).send("Refund me.")
    assert (await tomorrow.session("s").approve()).text == "Done."
    assert ran == [("u17", "hunter2-acme")]
    requests = str(today.llm.backend.calls + tomorrow.llm.backend.calls)
    assert ("work for acme" in requests, "u17" in requests) == (True, False)
    assert "hunter2" not in requests + str(any_store.read("s"))


async def test_metadata_cannot_change_and_outlasts_a_rewind_and_a_fork(any_store):
    ann, bob = (scripted(["a", "b"], store=any_store)[0] for _ in range(2))
    too_late = bob.session("s", metadata={"user": "bob"})
    await (session := ann.session("s", metadata={"user": "ann"})).send("hi")
    with pytest.raises(ConfigError, match="other metadata"):
        await too_late.send("hi")
    session.rewind()
    for id in ("s", session.fork().id):
        with pytest.raises(ConfigError, match="other metadata"):
            bob.session(id, metadata={"user": "bob"})
    assert len(ann.sessions(metadata={"user": "ann"})) == 2
    for bad in ({"deps": Deps("x")}, ["ann"], {"text": "x" * 20_000}):
        with pytest.raises(ConfigError, match="metadata"):
            ann.session(metadata=bad)


@pytest.mark.parametrize("by_function", [True, False])
async def test_one_agent_keeps_each_tenants_memory_apart(tmp_path, by_function):
    store = tmp_path / "s.db"
    memory = (lambda m: Memory(store, project=m["tenant"])) if by_function else True
    llm = Script([call("remember", content="The gate code is 4711"), "ok", "ok", "ok"])
    agent = MinimalAgent("shop", llm, memory=memory, store=store)
    for tenant in ("acme", "globex", "acme"):
        await agent.session(metadata={"tenant": tenant}).send("What is the gate code?")
    assert ["4711" in str(request) for request in llm.calls[2:]] == [False, True]


async def test_sessions_are_listed_by_status_and_metadata_a_page_at_a_time(any_store):
    costly = WIRE | {"usage": {"prompt_tokens": 10}}
    agent = scripted([costly] * 5 + ["ok"], bank([]), store=any_store)[0]
    for number in range(5):
        await agent.session(f"s{number}", metadata={"tenant": number % 2, "x": "\0é"}).send("go")
    await agent.session("s4").approve()
    waiting = agent.sessions(status="waiting", metadata={"tenant": 0})
    assert [(s.id, s.metadata["tenant"]) for s in waiting] == [("s2", 0), ("s0", 0)]
    first = agent.sessions(limit=2)
    for before in (first[-1], first[-1].id, first[-1].updated):
        assert [s.id for s in agent.sessions(before=before)] == ["s2", "s1", "s0"]
    (session := agent.session("s4")).rewind()
    assert (session.usage.input_tokens >= 10, session.fork().usage.input_tokens) == (True, 0)


def refunds(ledger, script, **config):
    @tool(confirm=lambda cents: cents > 5000)
    def refund(order: str, cents: int) -> str:
        ledger.append((order, cents))
        return "refunded"

    agent, backend = scripted(script, [refund], **config)
    return agent.session(), backend


async def test_a_manager_lowers_a_refund_and_the_model_is_told():
    ledger, small = [], call("refund", order="a", cents=10)
    session, backend = refunds(ledger, [small, call("refund", order="b", cents=9000), "ok"])
    (asked,) = (await session.send("go")).pending
    await session.approve(seq=asked.seq, arguments={"cents": 2000}, by="maria", answer="Used once.")
    assert ledger == [("a", 10), ("b", 2000)]
    assert all(part in results(backend)[1]["warning"] for part in ('"cents": 2000', "Used once."))
    assert of_type(session, "human_answered")[0].by == "maria"
    await session.replay()


@pytest.mark.parametrize("changed", [{"cents": "many"}, {"cnets": 1}, {"order": "vip"}])
async def test_changed_arguments_that_are_invalid_or_denied_run_nothing(changed):
    ledger, script = [], [call("refund", order="b", cents=9000), "ok"]
    session, _ = refunds(ledger, script, deny=["refund(order=vip)"])
    (asked,) = (await session.send("go")).pending
    (again,) = (await session.approve(arguments=changed)).pending
    assert ("were refused" in again.question, again.arguments, ledger) == (
        True,
        asked.arguments,
        [],
    )
    assert ((await session.approve(seq=again.seq)).text, ledger) == ("ok", [("b", 9000)])


async def test_a_confirm_function_that_fails_asks():
    with pytest.warns(UserWarning, match="needs 'amount'"):
        made = tool(lambda: 1, name="pay", confirm=lambda amount: amount > 1)
    (asked,) = (await scripted([call("pay")], [made])[0].session().send("go")).pending
    assert "confirm function failed" in asked.question


async def test_all_gated_calls_of_a_reply_are_pending_together_and_run_in_order():
    ledger, reply = [], calls(WIRE, PAY, call("wire", cents=3), call("wire", cents=4), LOOK)
    session = scripted([reply, "ok"], bank(ledger))[0].session()
    first, second, third = (await session.send("go")).pending
    assert (len((await session.approve(seq=third.seq)).pending), ledger) == (2, [])
    await session.deny(seq=second.seq)
    assert ((await session.approve(seq=first.seq)).text, ledger) == ("ok", [2, 1, 4])
    await session.replay()


@pytest.mark.parametrize("options", [{"deps": {"password": "x"}}, {"db": Deps("hunter2")}])
async def test_an_option_that_is_no_plain_data_is_refused(options):
    agent, backend = scripted(["ok"])
    with pytest.raises(ConfigError, match="deps= function"):
        await (session := agent.session()).send("hi", **options)
    assert session.events() == backend.calls == []


async def test_a_traceback_goes_to_logging_and_the_log_and_not_to_the_model(caplog):
    def look_up() -> str:
        return {}["inside the tool"]

    class Buggy(AgentBase):
        async def solve(self, run, task):
            return (await run.loop(task)).no_such_attribute

    agent, backend = scripted([call("look_up"), "Sorry."], [look_up], Buggy)
    with caplog.at_level(logging.ERROR):
        await (session := agent.session()).send("go")
    assert [type(record.exc_info[1]) for record in caplog.records] == [KeyError, AttributeError]
    assert "in look_up" in of_type(session, "tool_finished")[0].response.error_info["traceback"]
    assert "in solve" in session.events()[-1].traceback
    assert "Traceback" not in str(backend.calls)


async def test_a_session_that_a_tool_runs_counts_towards_the_budget():
    inner = MinimalAgent("inner", Script([{"content": "x", "usage": {"input_tokens": 1000}}]))

    async def summarise() -> str:
        return (await inner.session().send("page")).text

    agent, _ = scripted([call("summarise"), "Partly."], [summarise], max_total_tokens=500)
    result = await agent.session().send("go")
    assert (result.status, result.usage.input_tokens > 1000) == ("limit", True)


async def test_a_required_tool_call_is_required_once():
    agent, backend = scripted([LOOK, "ok"], bank([]))
    await agent.session().send("go", tool_choice="required")
    assert [request["tool_choice"] for request in backend.calls] == ["required", "auto"]


async def test_a_child_has_its_own_model_and_prompt_and_the_same_budget():
    cheap = Script([{"content": "spam", "usage": {"input_tokens": 100}, "model": "small"}])

    class Triage(AgentBase):
        async def solve(self, run, task):
            label = await run.child("triage", llm=cheap, system_prompt="Label it.").ask(task)
            return await run.ask(label)

    llm = Script([{"content": "Partly.", "model": "large"}])
    session = Triage("a", llm, config=AgentConfig(max_total_tokens=100)).session()
    assert (await session.send("Buy now!")).status == "limit"
    assert cheap.calls[0]["messages"][0]["content"] == "Label it."
    assert of_type(session, "model_changed") == []


def tenant(name, store, agent=None):
    agent = agent or MinimalAgent("a", Script(["ok"] * 3), store=store)
    return agent.session("s", metadata={"tenant": name})


@pytest.mark.parametrize("same_agent", [False, True])
async def test_a_session_object_from_before_another_tenants_first_run_can_do_nothing(
    any_store, same_agent
):
    agent = MinimalAgent("a", Script(["ok"]), store=any_store)
    early = tenant("B", any_store, agent)
    owner = tenant("A", any_store, agent if same_agent else None)
    await owner.send("secret")
    log = owner.events()
    blocking = ("messages", "events", "runs", "cancel", "fork", "rewind", "compact", "delete")
    for name in (*blocking, "result", "usage"):
        with pytest.raises(ConfigError, match="other metadata"):
            getattr(early, name)()
    for use in (early.send("hi"), early.signal("paid"), early.replay(), anext(early.follow())):
        with pytest.raises(ConfigError, match="other metadata"):
            await use
    assert (owner.events(), any_store.inbox("s")) == (log, [])
    assert agent.session("s").messages()[0].content == "secret"


async def test_an_early_signal_keeps_the_id_for_its_sender(any_store):
    early = tenant("B", any_store)
    await tenant("A", any_store).signal("paid", "secret")
    with pytest.raises(ConfigError, match="other metadata"):
        tenant("B", any_store)
    for when_busy in ("refuse", "queue"):
        with pytest.raises(ConfigError, match="other metadata"):
            await early.send("hi", when_busy=when_busy)
    owner = tenant("A", any_store)
    await owner.send("mine", when_busy="queue")
    assert [message.content for message in owner.messages()] == ["mine", "ok"]


@pytest.mark.parametrize("when_busy", ["refuse", "queue"])
async def test_of_two_tenants_that_begin_one_id_at_once_one_is_told(any_store, when_busy):
    a, b = tenant("A", any_store), tenant("B", any_store)
    sent = a.start("A", when_busy="queue"), b.start("B", when_busy=when_busy)
    errors = await asyncio.gather(*sent, return_exceptions=True)
    assert errors.count(None) == 1, errors
    winner = errors.index(None)
    async for _ in (a, b)[winner].follow():
        pass
    assert [message.content for message in (a, b)[winner].messages()] == ["AB"[winner], "ok"]


async def test_a_deleted_id_can_go_to_another_tenant():
    agent = MinimalAgent("a", Script(["ok"] * 2))
    await (first := tenant("A", None, agent)).send("hi")
    first.delete()
    assert (await tenant("B", None, agent).send("hi")).status == "done"


async def test_a_cancelled_deferred_call_is_known_to_have_run_and_a_key_holds_for_one_name():
    def ship() -> Deferred:
        return Deferred("shipped")

    backend = Script([call("ship"), call("ship"), "ok"])
    session = MinimalAgent("a", backend, tools=[ship]).session()
    await session.send("go")
    session.cancel()
    await session.send("and the next")
    assert "has done its part" in str(backend.calls[1]["messages"])
    await session.signal("other", idempotency_key="7")
    assert (await session.signal("shipped", idempotency_key="7")).status == "done"
