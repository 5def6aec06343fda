import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import (
    AgentConfig,
    HelloAgentsLLM,
    MinimalAgent,
    ScriptedLLMBackend,
    Session,
    tool,
)
from minimal_agents.context.compaction import digest
from minimal_agents.context.tokens import estimate
from minimal_agents.core import Message
from minimal_agents.stores.opening import open_store
from minimal_agents.testing import crash_everywhere
from tests.compatibility.scenarios import SCENARIOS
from tests.support.model_server import ModelServer, error
from tests.support.scripts import call, calls, of_type, scripted
from tests.support.ways import OwnBlocking, bank

TASK = "逐条检查记录, then give the serial of record 3."


def record(n: int) -> str:
    return f"记录 {n} has serial {n * 7919 + 100_000}. " + "填充 filler " * 25


def tokens(body):
    """Not our estimate: this server counts a token for every three bytes."""
    return len(json.dumps([body["messages"], body.get("tools")], ensure_ascii=False).encode()) // 3


def is_summary(messages):
    return messages[0]["content"].startswith("Write notes")


class Worker:
    """Reads records one by one, going only by what it is shown, then looks up the third."""

    def __init__(
        self, steps, window=None, wording="maximum context length is {} tokens", notes="Notes."
    ):
        self.steps, self.window, self.wording, self.notes = steps, window, wording, notes

    def __call__(self, body):
        if self.window and tokens(body) > self.window:
            return error(400, self.wording.format(self.window))
        return self.complete(body["messages"]) | {"usage": {"prompt_tokens": tokens(body)}}

    def complete(self, messages, tools=None):
        if is_summary(messages):
            return {"content": self.notes}
        last = messages[-1]["content"]
        if "[Characters" in last:
            return {"content": re.search(r"记录 3 has serial (\d+)", last)[1]}
        done = int(found[1]) if (found := re.search(r"记录 (\d+)", last)) else 0
        if done < self.steps:
            return call("record", n=done + 1)
        return call("read_artifact", name="history", find="记录 3 has")


def check_whole(messages):
    assert any(m["role"] == "user" and m["content"] == TASK for m in messages)
    waiting = 0
    for message in messages:
        assert (message["role"] == "tool") == (waiting > 0)
        waiting += len(message.get("tool_calls", ())) - (message["role"] == "tool")
    assert not waiting


def session_at(server, store=None, **config):
    llm = HelloAgentsLLM(model="m", base_url=server.url)
    config = AgentConfig(max_tool_iterations=600, **config)
    tools = [tool(record, risk="read")]
    return MinimalAgent("a", llm, tools=tools, config=config, store=store).session("s")


async def work(server, **options):
    session = session_at(server, **options)
    return session, await session.send(TASK)


async def test_500_steps_fit_8000_tokens_and_step_3_can_be_retrieved():
    with ModelServer(Worker(500, window=8000)) as server:
        session, result = await work(server)
    assert (result.status, result.text) == ("done", str(3 * 7919 + 100_000))
    asked = [body["messages"] for body in server.requests if not is_summary(body["messages"])]
    for messages in asked:
        check_whole(messages)
    folds = of_type(session, "compacted")
    assert len(of_type(session, "model_failed")) == 1  # the overflow that taught the window
    assert (folds[0].summary, "Tool calls so far" in folds[-1].summary) == ("", True)
    rewritten = sum(b[: len(a)] != a for a, b in itertools.pairwise(asked))
    assert rewritten == len(folds) < 60
    assert len(of_type(session, "tool_finished")) == 501
    await session.replay()


@pytest.mark.parametrize(
    "wording",
    ["Prompt too long", "Range of input length should be [1, {}]", "context window exceeds limit"],
)
async def test_an_overflow_is_compacted_and_retried_whether_or_not_it_names_the_limit(wording):
    with ModelServer(Worker(40, 3000, wording)) as server:
        assert (await work(server))[1].status == "done"


async def test_a_window_that_is_set_is_never_overrun():
    with ModelServer(Worker(60, 3000)) as server:
        session, result = await work(server, context_window=3000)
    assert (result.status, of_type(session, "model_failed")) == ("done", [])


@pytest.mark.parametrize(
    "failure", [{"content": " "}, {"content": "Cut", "finish_reason": "length"}, error(400, "no")]
)
async def test_a_useless_summary_is_not_kept_and_nothing_is_lost(failure):
    worker = Worker(80, 3000)
    with ModelServer(
        lambda body: failure if is_summary(body["messages"]) else worker(body)
    ) as server:
        session, result = await work(server, context_window=3000)
    assert result.text == str(3 * 7919 + 100_000)
    summary = of_type(session, "compacted")[-1].summary
    assert ("record(" in summary, "Cut" in summary) == (True, False)


async def test_a_server_that_always_overflows_does_not_cause_a_loop():
    with ModelServer(lambda body: error(400, "Prompt too long")) as server:
        assert (await work(server))[1].status == "failed"
    assert len(server.requests) < 6


async def test_a_fixed_part_that_is_too_big_is_named_before_any_call():
    agent, backend = scripted(["ok"], context_window=2000)
    agent.system_prompt = "规则" * 2000
    assert "Shorten the system prompt" in (await agent.session().send("hi")).text
    assert backend.calls == []


async def test_a_run_that_had_no_room_resumes_once_the_server_has_a_larger_window(tmp_path):
    worker = Worker(60, window=100)
    with ModelServer(worker) as server:
        _, result = await work(server, store=tmp_path / "s.db")
        assert "larger window" in result.text
        worker.window = 8000
        assert (await session_at(server, tmp_path / "s.db").resume()).status == "done"


async def test_a_window_that_is_set_replaces_one_that_was_learned(tmp_path):
    async def folds(window, **config):
        with ModelServer(Worker(40, window)) as server:
            session, result = await work(server, store=tmp_path / "s.db", **config)
        assert result.status == "done"
        return len(of_type(session, "compacted"))

    assert await folds(3000) == await folds(None, context_window=100_000) > 0


async def test_of_more_results_than_fit_the_first_are_still_shown():
    page = tool(lambda n: f"page {n} " + "word " * 2000, name="page", risk="read")
    together = calls(*(call("page", n=n) for n in range(6)))
    agent, backend = scripted([together, "ok"], [page], context_window=8000)
    await agent.session().send(TASK)
    check_whole(messages := backend.calls[-1]["messages"])
    assert ["Put away" in m["content"] for m in messages[-6:]] == [False] * 3 + [True] * 3


async def test_what_was_put_away_can_be_reread_beside_a_long_system_prompt():
    page = tool(lambda: "开头" + "汉字" * 5000, name="page")
    replies = [call("page"), call("read_artifact", name="history-2"), "ok", "ok"]
    agent, backend = scripted(replies, [page], context_window=8000)
    agent.system_prompt = "rule " * 3400
    await agent.session().send(TASK)
    assert "开头" in backend.calls[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("kind", [MinimalAgent, OwnBlocking])
def test_a_run_cut_anywhere_in_a_compaction_resumes(kind):
    made = []

    def make():
        script = iter([call("record", n=n) for n in range(7)] + ["ok"])
        reply = lambda messages, _: "Notes." if is_summary(messages) else next(script)  # noqa: E731
        config = AgentConfig(context_window=750)
        made.append(kind("a", ScriptedLLMBackend([reply] * 30), tools=[record], config=config))
        return made[-1]

    assert crash_everywhere(make, TASK).ok
    assert any(is_summary(request["messages"]) for request in made[0].llm.backend.calls)


async def test_a_loaded_skill_outlasts_a_summary_and_an_old_request_does_not():
    manual = tool(lambda: "Always bow. " * 30, name="manual")
    manual.lasting = True
    agent, backend = scripted([call("manual"), "Read.", "two", "Old notes.", "three"], [manual])
    session = agent.session()
    await session.send("An old request")
    await session.send("Another")
    session.compact()
    await session.send(TASK)
    messages = backend.calls[-1]["messages"]
    check_whole(messages)
    assert ("Always bow." in str(messages), "An old request" in str(messages)) == (True, False)
    assert [m["role"] for m in messages if "Old notes." in m["content"]] == ["tool"]


@settings(derandomize=True, database=None)
@given(st.lists(st.text("a中 ", max_size=400), max_size=30), st.integers(100, 600))
def test_a_digest_fits_its_room(texts, room):
    assert estimate(digest([Message("tool", text) for text in texts], room)) <= room


def test_a_page_of_chinese_is_sized_to_a_small_window_and_not_cut_again():
    def book() -> str:
        return "字" * 9000

    def page(messages, tools):
        return call("read_artifact", name=re.search(r"result-\w+", messages[-1]["content"])[0])

    agent, backend = scripted([call("book"), page, "Read."], [book], context_window=8000)
    agent.run("Read the book.")
    shown = backend.calls[-1]["messages"][-1]["content"]
    assert f"Next page: offset={shown.count('字')}]" in shown


@pytest.mark.parametrize("name", ["compaction", "blocking compaction"])
async def test_a_run_that_is_reopened_at_every_call_makes_the_same_requests(name):
    async def requests(reopen):
        agent, store, sent = SCENARIOS[name](bank([])), open_store(None), []
        complete = agent.llm.backend.complete
        agent.llm.backend.complete = lambda m, tools=None: sent.append(m) or complete(m)
        agent.config.ask = ["record"] if reopen else []
        result = await Session(agent, "s", store).send("go")
        while result.pending:
            result = await Session(agent, "s", store).approve()
        return sent

    assert await requests(reopen=True) == await requests(reopen=False)


@pytest.mark.parametrize("calling", ["text", "constrained"])
async def test_the_examples_in_a_prompt_do_not_make_a_result_seem_longer(calling):
    def respond(body):
        has_read = "记录 3" in body["messages"][-1]["content"]
        action = {"answer": "Read."} if has_read else {"tool": "read", "arguments": {}}
        return {"content": json.dumps(action), "usage": {"prompt_tokens": tokens(body)}}

    read = tool(lambda: "".join(map(record, range(12))), name="read", risk="read")
    with ModelServer(respond) as server:
        llm = HelloAgentsLLM("m", base_url=server.url, calling=calling)
        config = AgentConfig(context_window=8192)
        session = MinimalAgent("test", llm, tools=[read], config=config).session()
        await session.send("Go.")
    assert len(server.requests) == 2 and not of_type(session, "compacted")


@pytest.mark.parametrize("chosen", ["none", "weather"])
async def test_a_separate_choice_does_not_make_the_conversation_seem_longer(chosen):
    guess, answer = {"tool": "weather", "arguments": {"city": "Paris"}}, {"answer": "Rain."}
    replies = [json.dumps(guess), chosen]

    def respond(body):
        content = replies.pop(0) if replies else json.dumps(answer)
        return {"content": content, "usage": {"prompt_tokens": tokens(body)}}

    weather = tool(lambda city: "Rain.", name="weather", risk="read")
    with ModelServer(respond) as server:
        llm = HelloAgentsLLM("m", base_url=server.url, calling="constrained")
        config = AgentConfig(context_window=8192)
        session = MinimalAgent("test", llm, tools=[weather], config=config).session()
        first = await session.send("Is it wet? " * 1200)
        assert first.usage.input_tokens == sum(map(tokens, server.requests))
        second = await session.send("And now?")
    assert (first.status, second.status) == ("done", "done") and not of_type(session, "compacted")
