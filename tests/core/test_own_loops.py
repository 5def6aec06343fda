import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from minimal_agents import (
    AgentBase,
    ConfigError,
    HelloAgentsLLM,
    MinimalAgent,
    RunFailed,
    RunWaiting,
    ScriptedLLMBackend,
)
from tests.support.scripts import call, of_type, results, scripted
from tests.support.ways import LOOK, PAY, WIRE, Nesting, OwnBlocking, bank


def test_a_blocking_agent_keeps_its_history_and_passes_its_options():
    agent, backend = scripted([PAY, "a", "b"], bank([]), OwnBlocking)
    assert (agent.run("one", temperature=0.5), agent.run(input_text="two")) == ("a", "b")
    assert [m.content for m in agent.history] == ["one", "a", "two", "b"]
    assert [m["content"] for m in backend.calls[2]["messages"][1:]] == ["one", "a", "two"]
    assert [request.get("temperature") for request in backend.calls] == [0.5, 0.5, None]


async def test_sessions_of_one_blocking_agent_do_not_see_each_other():
    echo = lambda messages, tools: "|".join(m["content"] for m in messages[1:])  # noqa: E731
    agent, _ = scripted([echo] * 4, kind=OwnBlocking)
    await asyncio.gather(agent.session("a").send("A"), agent.session("b").send("B"))
    assert (await agent.session("b").send("?")).text == "B|B|?"
    assert agent.history == []


async def test_a_blocking_loop_is_budgeted_and_its_log_does_not_repeat_messages():
    counter = itertools.count()
    script = [lambda _, tools: call("pay", cents=next(counter)) if tools else "Partial."] * 9
    agent, backend = scripted(script, bank([]), OwnBlocking, max_tool_iterations=4)
    session = agent.session()
    result = await session.send("go")
    assert (result.status, result.text, len(results(backend))) == ("limit", "Partial.", 4)
    assert max(len(asked.added) for asked in of_type(session, "model_asked")) == 2


def test_unreadable_arguments_run_nothing_in_a_blocking_loop():
    ran = []

    def wipe(folder: str = "/"):
        ran.append(folder)

    broken = {"tool_calls": [{"id": "1", "name": "wipe", "arguments": '{"folder": "/tm'}]}
    agent, backend = scripted([broken, "ok"], [wipe], OwnBlocking)
    agent.run("go")
    assert (ran, results(backend)[0]["error"]["code"]) == ([], "invalid_input")


async def test_a_nested_agents_turns_are_not_doubled_by_an_approval():
    worker, backend = scripted(["first", WIRE, "second"], bank([]))

    class Boss(AgentBase):
        def run(self, input_text):
            return worker.run("one") + worker.run("two")

    boss = scripted([], kind=Boss)[0]
    with pytest.raises(RunWaiting) as waiting:
        boss.run("go")
    assert (await boss.session(waiting.value.result.session).approve()).text == "firstsecond"
    assert [m.content for m in worker.history] == ["one", "first", "two", "second"]
    assert len(backend.calls) == 3


def test_a_subclass_may_wrap_run_with_its_own_arguments():
    class Loud(MinimalAgent):
        def run(self, text, marks=1):
            return super().run(text).upper() + "!" * marks

    agent, backend = scripted([LOOK, "a", "b"], bank([]), Loud)
    assert (agent.run("one", 3), agent.run("two")) == ("A!!!", "B!")
    assert [m["content"] for m in backend.calls[-1]["messages"][1:]] == ["one", "a", "two"]


async def test_a_bare_except_cannot_step_past_a_question():
    ledger = []

    class Stubborn(AgentBase):
        def run(self, input_text):
            for name in ("wire", "pay"):
                try:  # noqa: SIM105
                    self._execute_tool_call(name, {"cents": 1})
                except:  # noqa: E722
                    pass
            return "done"

    result = await scripted([], bank(ledger), Stubborn)[0].session().send("go")
    assert (result.status, ledger) == ("waiting", [])


async def test_a_call_from_the_agents_own_thread_is_still_gated():
    class Pooled(AgentBase):
        def run(self, input_text):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self._execute_tool_call, "wire", {"cents": 1}).result()

    assert (await scripted([], bank([]), Pooled)[0].session().send("go")).status == "waiting"


async def test_a_model_call_or_an_agent_inside_a_tool_is_a_step():
    llm = HelloAgentsLLM(ScriptedLLMBackend(["inner", PAY, "o", "k"]))

    def consult():
        asked = llm.complete([{"role": "user", "content": "hi"}]).content
        return asked + Nesting("n", llm, tools=bank([])).run("go")

    agent, backend = scripted([call("consult"), "ok"], [consult])
    session = agent.session()
    await session.send("go")
    assert results(backend)[0]["text"] == "innerok"
    assert len(of_type(session, "model_answered")) == 6


async def test_a_person_can_answer_in_words_and_a_recorded_value_holds():
    counter = itertools.count()

    class Curious(AgentBase):
        async def solve(self, run, task):
            number = await run.record("number", lambda: (next(counter),))
            return f"{number} {(await run.human('Which city?')).text}"

    session = scripted([], kind=Curious)[0].session()
    assert (await session.send("go")).pending[0].question == "Which city?"
    assert (await session.approve(answer="Oslo")).text == "[0] Oslo"


@pytest.mark.parametrize("style", ["gather", "task group"])
async def test_an_agents_own_concurrency_suspends_cleanly(style):
    ledger = []

    class Both(AgentBase):
        async def solve(self, run, task):
            jobs = [run.call("look"), run.call("wire", {"cents": 1})]
            if style == "gather":
                return len(await asyncio.gather(*jobs))
            async with asyncio.TaskGroup() as group:
                return len([group.create_task(job) for job in jobs])

    session = scripted([], bank(ledger), Both)[0].session()
    assert (await session.send("go")).status == "waiting"
    assert ((await session.approve()).text, ledger) == ("2", [1])


def test_mistakes_in_a_subclass_are_explained():
    class Overlapping(AgentBase):
        async def solve(self, run, task):
            return await asyncio.gather(run.ask("a"), run.ask("b"))

    with pytest.raises(RunFailed, match="own scope"):
        scripted(["x", "y"], kind=Overlapping)[0].run("go")
    with pytest.raises(RunFailed, match="must define"):
        scripted([], kind=AgentBase)[0].run("go")
    with pytest.raises(ConfigError, match="async def solve"):

        class Wrong(AgentBase):
            async def run(self, input_text): ...


async def test_parallel_jobs_keep_their_own_results_on_resume():
    class Twice(AgentBase):
        async def solve(self, run, task):
            async def job(name):
                return await run.child("2").ask(await run.child("1").ask(name) + "!")

            answers = await run.parallel(job("a"), job("b"))
            await run.human("Fine?")
            return " ".join(answers)

    session = scripted([lambda m, _: m[-1]["content"] * 2] * 4, kind=Twice)[0].session()
    await session.send("go")
    assert (await session.approve()).text == "aa!aa! bb!bb!"


async def test_the_registry_and_a_subclassed_model_are_steps_too():
    ledger, asked = [], []

    class Mine(HelloAgentsLLM):
        def __init__(self): ...

        def complete(self, messages, tools=None):
            asked.append(1)
            return "ok"

    class Direct(AgentBase):
        def run(self, input_text):
            reply = self.llm.complete([{"role": "user", "content": input_text}])
            paid = self.tool_registry.execute_tool("pay", {"cents": 1})
            paid.data["output"] += "!"
            self.tool_registry.execute_tool("wire", {"cents": len(paid.data["output"])})
            return reply.content

    session = Direct("a", Mine(), tools=bank(ledger)).session()
    assert ((await session.send("go")).status, ledger) == ("waiting", [1])
    assert ((await session.approve()).text, ledger, asked) == ("ok", [1, 5], [1])


def test_run_may_have_any_signature():
    class Free(AgentBase):
        def __init__(self):
            self.history, self._store = [], {}
            super().__init__("a", ScriptedLLMBackend([]))

        def run(self, topic="cats", *more, output_type="text"):
            return [topic, *more, output_type]

    assert Free().run() == ["cats", "text"]
    assert Free().run({"a": 1}, 2, output_type="html") == [{"a": 1}, 2, "html"]


def test_a_model_call_from_a_stray_thread_is_warned_about():
    class Pooled(AgentBase):
        def run(self, input_text):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self.llm.complete, self._build_messages("x")).result().content

    with pytest.warns(UserWarning, match="not logged"):
        assert scripted(["ok"], kind=Pooled)[0].run("go") == "ok"


async def test_a_nested_agent_does_not_carry_words_between_sessions():
    worker, backend = scripted(["a", "b"])

    class Boss(AgentBase):
        def run(self, input_text):
            return worker.run(input_text)

    boss = scripted([], kind=Boss)[0]
    await boss.session("one").send("my PIN is 1234")
    await boss.session("two").send("hello")
    assert "1234" not in str(backend.calls[1])


def test_the_next_turn_knows_what_a_failed_one_already_did():
    agent, backend = scripted([PAY, lambda *_: 1 / 0, "ok"], bank([]), OwnBlocking)
    with pytest.raises(RunFailed):
        agent.run("pay")
    agent.run("try again")
    assert "already made: pay({'cents': 1})" in backend.calls[-1]["messages"][2]["content"]


async def test_a_fork_asks_again_for_an_answer_that_was_not_acted_on():
    class Careful(AgentBase):
        async def solve(self, run, task):
            return await run.human("Pay?") and (await run.call("pay", {"cents": 1})).text

    session = scripted([], bank([]), Careful)[0].session()
    await session.send("go")
    await session.approve()
    branch = session.fork(at=of_type(session, "human_answered")[0].seq)
    assert (await branch.resume()).status == "waiting"
