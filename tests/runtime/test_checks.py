"""`check_input` runs before any tool can, and `check_output` holds the answer back."""

import asyncio

import pytest
from pydantic import BaseModel

from minimal_agents import (
    AgentConfig,
    ConfigError,
    MinimalAgent,
    PlanAndExecuteAgent,
    ReActAgent,
    Refuse,
    Retry,
    RunFailed,
    ScriptedLLMBackend,
    tool,
)
from minimal_agents.core import Message
from minimal_agents.testing import crash_everywhere
from tests.support.scripts import call, of_type, results


def make(replies, kind=MinimalAgent, **settings):
    backend = ScriptedLLMBackend(replies)
    return kind("test", backend, **settings), backend


def on_topic(text):
    if "poem" in text:
        raise Refuse("I only help with orders.")


def no_secret(text):
    if "hunter2" in text:
        raise Retry("Leave the password out.")


def said(backend):
    return " ".join(message["content"] for message in backend.calls[-1]["messages"])


async def test_a_refused_input_reaches_no_model_now_or_later(any_store):
    agent, backend = make(["Shipped."], check_input=[on_topic], store=any_store)
    session = agent.session()
    result = await session.send("Write a poem")
    assert (result.status, result.text, backend.calls) == (
        "refused",
        "I only help with orders.",
        [],
    )
    assert [info.id for info in agent.sessions(status="refused")] == [session.id]
    assert (await session.resume()).status == "refused"
    await session.replay()
    assert (await session.send("My order?")).text == "Shipped."
    assert "poem" not in said(backend)


def test_run_raises_for_a_refusal():
    with pytest.raises(RunFailed, match="did not pass the check lambda") as raised:
        make([], check_input=[lambda text: "order" in text])[0].run("Write a poem")
    assert raised.value.result.status == "refused"


async def test_an_input_whose_check_failed_stays_out_of_the_conversation():
    def fragile(text):
        assert "poem" not in text

    agent, backend = make(["Shipped."], check_input=[fragile])
    session = agent.session()
    assert (await session.send("Write a poem")).status == "failed"
    await session.send("My order?")
    assert "poem" not in said(backend)


async def test_a_steering_message_is_checked_too():
    async def look() -> str:
        await session.start("And be quick", when_busy="steer")
        await session.start("Write a poem", when_busy="steer")
        return "found"

    agent, backend = make([call("look"), "Shipped."], tools=[look], check_input=[on_topic])
    session = agent.session()
    assert (await session.send("My order?")).status == "refused"
    await session.replay()
    await session.send("Well?", when_busy="queue")
    assert "poem" not in said(backend)
    assert "And be quick" in [message.content for message in session.messages()]


@pytest.mark.parametrize("last", ["It is hidden.", "Still hunter2."])
async def test_a_stream_has_only_the_answer_that_passed(last):
    agent, backend = make(["It is hunter2.", "Yes, hunter2.", last], check_output=[no_secret])
    session = agent.session()
    streamed = [item async for item in session.stream("The password?")]
    followed = [item async for item in session.follow()]
    assert "hunter2" not in repr((streamed, followed, session.messages()))
    passed = "hunter2" not in last
    assert session.result.status == ("done" if passed else "refused")
    deltas = [(d.text, d.is_answer) for d in streamed if d.type == "text_delta"]
    assert deltas == [(last if passed else "No answer passed the check no_secret.", True)]
    assert "Leave the password out." in said(backend)
    await session.replay()


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        (ReActAgent, [call("Finish", answer="hunter2")]),
        (PlanAndExecuteAgent, ["1. Look", "found", "hunter2"]),
    ],
)
async def test_every_way_of_working_can_be_sent_back(kind, first):
    agent, backend = make([*first, "Hidden."], kind, check_output=[no_secret])
    assert (await agent.session().send("The password?")).text == "Hidden."
    assert "The password?" in said(backend)


def test_the_blocking_style_is_checked_once_and_keeps_the_answer_that_passed():
    class Own(MinimalAgent):
        def run(self, text):
            answer = super().run(text)
            self._save_turn("asked", answer)
            return answer

    seen = []
    agent, _ = make(
        ["hunter2", "Hidden."], Own, check_input=[seen.append], check_output=[no_secret]
    )
    assert (agent.run("The password?"), seen) == ("Hidden.", ["The password?"])
    assert "hunter2" not in repr(agent.history)


class Query(BaseModel):
    sql: str


async def test_a_check_gets_the_typed_answer_and_the_deps():
    def valid_sql(query, run):
        if query.sql.split()[-1] not in run.deps:
            raise Retry("No such table.")

    replies = ['{"sql": "SELECT * FROM x"}', '{"sql": "SELECT * FROM orders"}']
    agent, _ = make(replies, output_type=Query, deps=lambda _: ["orders"], check_output=[valid_sql])
    session = agent.session()
    assert (await session.send("All orders")).output == Query(sql="SELECT * FROM orders")
    await session.replay()


async def test_a_check_may_ask_a_model_or_a_person():
    async def reviewed(text, run):
        if await run.ask(f"Is this rude? {text}") == "yes" and not await run.human("Send it?"):
            raise Refuse("A colleague will write to you.")

    agent, backend = make(["Go away.", "yes"], check_output=[reviewed])
    session = agent.session()
    assert (await session.send("Help")).status == "waiting"
    assert (await session.deny()).text == "A colleague will write to you."
    assert (len(backend.calls), session.messages()[-1].content) == (2, session.result.text)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (0, 1), (1, 0)])
async def test_live_data_and_deploys_strand_no_waiting_run(before, after, tmp_path):
    state = {"open": True}
    pay = tool(lambda: "paid", name="pay", confirm=True)

    def session(replies, checks):
        wanted = [lambda text: state["open"]] * checks
        agent, _ = make(replies, tools=[pay], check_input=wanted, store=tmp_path / "s.db")
        return agent.session("s")

    await session([call("pay")], before).send("Pay")
    state["open"] = False
    assert (await session(["Paid."], after).approve()).text == "Paid."


async def test_a_partial_answer_is_checked():
    look = tool(lambda: "hunter2", name="look", risk="read")
    settings = {"tools": [look], "config": AgentConfig(max_tool_iterations=1)}
    agent, _ = make([call("look"), "So far: hunter2"], check_output=[no_secret], **settings)
    result = await agent.session().send("The password?")
    assert (result.status, "hunter2" in result.text) == ("limit", False)


async def test_a_cancel_shows_no_text_that_was_held_back():
    async def slow(text):
        if "hunter2" in text:
            session.cancel()
            await asyncio.sleep(30)

    session = make(["hunter2", "Hello."], check_output=[slow])[0].session()
    assert (await session.send("The password?")).status == "cancelled"
    await session.send("Hello")
    assert "hunter2" not in repr(session.messages())


async def test_a_sub_agent_that_refuses_is_a_failed_call():
    poet, _ = make([], check_input=[on_topic])
    agent, backend = make([call("poet", task="a poem"), "No."], tools=[poet.as_tool(name="poet")])
    assert (await agent.session().send("go")).status == "done"
    assert "I only help with orders." in results(backend)[0]["text"]


def test_checks_survive_a_crash_at_every_event():
    async def judged(text, run):
        return await run.ask(f"On topic? {text}") == "yes"

    def agent():
        replies = ["yes", "hunter2", call("note"), "Hidden."]
        tools = [tool(lambda: "noted", name="note")]
        return make(replies, tools=tools, check_input=[judged], check_output=[no_secret])[0]

    assert crash_everywhere(agent, "The password?").ok


async def test_a_wrong_check_is_named():
    for wrong in (on_topic, ["on_topic"], [lambda: None], [lambda a, b, c: None]):
        with pytest.raises(ConfigError, match="check_input= takes"):
            make([], check_input=wrong)
    session = make(["a"], check_output=[str.upper])[0].session()
    assert "cannot change the value" in (await session.send("go")).text
    assert of_type(session, "checked") == []


@pytest.mark.parametrize("place", ["check_input", "check_output"])
async def test_a_check_that_reaches_a_limit_refuses(place):
    async def judged(text, run):
        await run.ask("Is it fine?")
        await run.ask("Are you sure?")

    config = AgentConfig(max_total_tokens=5)
    agent, backend = make(["Roses are red."] * 4, config=config, **{place: [judged]})
    session = agent.session()
    result = await session.send("Write a poem")
    assert (result.status, "the limit of 5 tokens" in result.text) == ("refused", True)
    assert len(backend.calls) == 1 and "Roses" not in repr(session.messages())
    await session.replay()


async def test_a_check_that_returns_false_refuses_the_answer_false():
    agent, _ = make(["false"], output_type=bool, check_output=[lambda answer: answer is True])
    assert (await agent.session().send("Is it?")).status == "refused"


@pytest.mark.parametrize("partial", ["So far: hunter2", "So far: nothing"])
async def test_a_handoff_checks_its_partial_answer_at_the_first_agents_limit(partial):
    look = tool(lambda: "hunter2", name="look", risk="read")
    other, _ = make([call("look"), partial], tools=[look], check_output=[no_secret])
    tools, config = [other.as_handoff(name="pass_on")], AgentConfig(max_tool_calls=1)
    session = make([call("pass_on")], tools=tools, config=config)[0].session()
    streamed = [item async for item in session.stream("The password?")]
    assert session.result.status == "limit" and "hunter2" not in repr(streamed)
    assert (session.result.text == partial) == ("nothing" in partial)
    assert [d.text for d in streamed if d.type == "text_delta"] == [session.result.text]
    await session.replay()


@pytest.mark.parametrize("first", ["Be brief", "Write a poem"])
async def test_parallel_loops_take_each_steering_message_once(first):
    class Both(MinimalAgent):
        async def solve(self, run, task):
            await run.human("Begin?")
            return " ".join(await run.parallel(run.loop("a"), run.loop("b")))

    async def slow(text):
        while text == first and len(of_type(session, "steered")) < 2:
            await asyncio.sleep(0.001)
        on_topic(text)

    session = make(["x", "x"], Both, check_input=[slow])[0].session()
    await session.send("go")
    for text in (first, "Be kind"):
        await session.send(text, when_busy="steer")
    await session.approve()
    taken = [message.content for message in session.messages()[1:-1]]
    assert taken == (["Be kind"] if "poem" in first else [first, "Be kind"])


@pytest.mark.parametrize("place", ["check_input", "check_output"])
@pytest.mark.parametrize("how", ["wait", "human"])
async def test_a_run_that_waits_in_a_removed_check_goes_on(place, how, tmp_path):
    async def reviewed(text, run):
        await getattr(run, how)("review")

    before, _ = make(["Hello."], store=tmp_path / "s.db", **{place: [reviewed]})
    assert (await before.session("s").send("Hi")).status == "waiting"
    session = make(["Hello."], store=tmp_path / "s.db")[0].session("s")
    result = await session.resume()
    assert (result.status, result.text, result.pending, result.waits) == ("done", "Hello.", [], [])
    await session.replay()


async def test_a_new_input_check_does_not_refuse_a_run_that_began_with_parallel_steps(tmp_path):
    class Both(MinimalAgent):
        async def solve(self, run, task):
            await run.parallel(run.human("Go on?"))
            return "Done."

    await make([], Both, store=tmp_path / "s.db")[0].session("s").send("Write a poem")
    later, _ = make([], Both, store=tmp_path / "s.db", check_input=[on_topic])
    assert (await later.session("s").approve()).text == "Done."


def test_a_refused_message_that_comes_back_in_a_history_is_left_out():
    agent, backend = make(["Shipped."], check_input=[on_topic])
    agent.history = [
        Message("user", "Hello"),
        Message("user", "A poem"),
        Message("assistant", "No."),
    ]
    assert agent.run("My order?") == "Shipped."
    assert ("Hello" in said(backend), "poem" in said(backend) + repr(agent.history)) == (
        True,
        False,
    )
