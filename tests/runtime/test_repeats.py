"""The guard against repeated effects."""

import asyncio

import pytest

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent, tool
from minimal_agents.contracts.errors import ConfigError
from minimal_agents.contracts.tools import ToolResponse
from minimal_agents.folder import assembly
from minimal_agents.folder.settings import load_settings
from minimal_agents.skills import SkillLoader
from minimal_agents.testing import crash_everywhere
from minimal_agents.tools.builtin import code_tool
from tests.support.model_server import ModelServer
from tests.support.scripts import call, calls, of_type, results, scripted
from tests.support.ways import OwnBlocking

A, B = call("send", to="a"), call("send", to="b")


def sender(sent, **options):
    def send(to: str, urgent: bool = False) -> str:
        sent.append(to)
        return f"message {len(sent)}"

    return tool(send, **{"risk": "write"} | options)


def guarded(replies, *tools, **config):
    return scripted(replies, tools, **{"guard_effects": True, "mode": "auto"} | config)


def script(code):
    return call("run_code", code=code)


@pytest.mark.parametrize("approved", [True, False])
async def test_a_repeat_gets_the_earlier_result_and_insisting_asks(approved, tmp_path):
    sent, store = [], tmp_path / "log.db"
    agent, backend = guarded([A, call("send", urgent=False, to="a"), A], sender(sent), store=store)
    (asked,) = (await agent.session("s").send("Tell a.")).pending
    told = results(backend)[-1]
    assert (told["text"], sent) == ("message 1", ["a"]) and "not run again" in told["warning"]
    assert "already succeeded" in asked.question

    session = guarded(["Done."], sender(sent), store=store)[0].session("s")
    result = await (session.approve() if approved else session.deny())
    assert (result.status, sent) == ("done", ["a"] * (1 + approved))
    await session.replay()


@pytest.mark.parametrize(
    ("replies", "options", "expected"),
    [
        ([calls(A, A, A, A)], {}, "a"),
        ([A, B, A], {}, "ab"),
        ([A, A], {"risk": None}, "a"),
        ([A, B, A], {"risk": None}, "aba"),
        ([A, B, A], {"risk": "execute"}, "aba"),
        ([A, B, A], {"zone": "files"}, "aba"),
        ([A, A], {"polling": True}, "aa"),
        ([A, A], {"idempotent": True}, "aa"),
        ([A, A], {"risk": "read"}, "aa"),
    ],
)
async def test_what_counts_as_a_repeat(replies, options, expected):
    sent = []
    agent, _ = guarded([*replies, "Done."], sender(sent, **options))
    assert (await agent.session().send("Go.")).status == "done"
    assert "".join(sent) == expected


async def test_a_failed_call_and_a_new_message_may_be_repeated():
    outcomes = [ToolResponse.error("timeout", "Busy."), "sent", "sent"]
    send = tool(lambda to: outcomes.pop(0), name="send", risk="write")
    session = guarded([A, A, "Done.", A, "Done."], send)[0].session()
    await session.send("Tell a.")
    await session.send("Again.")
    assert not outcomes


async def test_a_steering_message_may_ask_for_a_repeat():
    sent = []

    @tool(risk="read")
    async def look() -> str:
        await session.start("Again.", when_busy="steer")
        return "seen"

    session = guarded([A, call("look"), A, "Done."], sender(sent), look)[0].session()
    await session.send("Tell a.")
    assert sent == ["a", "a"]


async def test_the_agents_own_code_may_repeat():
    class Twice(MinimalAgent):
        async def solve(self, run, task):
            for _ in range(2):
                await run.call("send", {"to": "a"}, for_model=True)
            return "Done."

    sent = []
    await guarded([], sender(sent), kind=Twice)[0].session().send("Go.")
    assert sent == ["a", "a"]


def test_a_blocking_agent_that_passes_on_the_models_calls_is_guarded():
    sent = []
    guarded([A, A, "Done."], sender(sent), kind=OwnBlocking)[0].run("Go.")
    assert sent == ["a"]


def test_a_crash_anywhere_leaves_the_guard_as_it_was():
    sent = []
    report = crash_everywhere(
        lambda: guarded([A, A, A, "Done."], sender(sent))[0], "Go.", effects=sent
    )
    assert report.ok, report


async def test_a_background_call_is_started_once():
    sent = []
    agent, _ = guarded([A, A, "Started.", "Done."], sender(sent, background=True))
    await agent.session().send("Go.")
    while tasks := list(agent._worker.tasks.values()):
        await asyncio.wait(tasks)
    assert sent == ["a"]


async def test_a_sub_agent_does_not_repeat_its_parents_call():
    sent = []
    inner, _ = scripted([A, "Sent."], [sender(sent)], guard_effects=False)
    replies = [A, call("helper", task="Tell a."), "Done."]
    agent, _ = guarded(replies, sender(sent), inner.as_tool("helper"))
    assert (await agent.session().send("Go.")).status == "done"
    assert sent == ["a"]


async def test_equal_calls_in_one_reply_are_one_question():
    sent = []
    session = guarded([calls(A, A, B), "Done."], sender(sent), mode="ask")[0].session()
    assert [q.arguments["to"] for q in (await session.send("Go.")).pending] == ["a", "b"]
    await session.approve()
    assert ((await session.approve()).status, sent) == ("done", ["a", "b"])


async def test_a_run_from_before_the_guard_goes_on_and_replays(tmp_path):
    sent, store = [], tmp_path / "log.db"
    before = scripted([calls(A, A)], [sender(sent)], store=store)[0].session("s")
    assert len((await before.send("Go.")).pending) == 2
    session = guarded(["Done."], sender(sent), store=store, mode="ask")[0].session("s")
    await session.approve()
    assert ((await session.approve()).status, sent) == ("done", ["a", "a"])
    await session.replay()


@pytest.mark.parametrize("risk", ["write", None])
async def test_the_same_script_repeats_no_write_unasked(risk):
    sent, same = [], script("for to in 'aab':\n    print(send(to))")
    agent, backend = guarded([same, same, same, "Done."], sender(sent, risk=risk), code_tool())
    session = agent.session()
    (asked,) = (await session.send("Go.")).pending
    assert "".join(sent) == "aab" and "not run again" in results(backend)[-1]["text"]
    assert len(asked.calls) == 3 and "already succeeded" in asked.question
    assert (await session.approve()).status == "done"
    assert "".join(sent) == "aabaab" and len(of_type(session, "human_asked")) == 1
    await session.replay()


@pytest.mark.parametrize(("ending", "expected"), [("1 / 0", "abc"), ("1", "abac")])
async def test_a_corrected_script_makes_only_the_calls_that_are_left(ending, expected):
    sent = []
    replies = [script(f"send('a')\nsend('b')\n{ending}"), script("send('a')\nsend('c')"), "Done."]
    await guarded(replies, sender(sent, risk=None), code_tool())[0].session().send("Go.")
    assert "".join(sent) == expected


AS_TEXT = '{"tool": "send", "arguments": {"to": "a"}}'


@pytest.mark.parametrize(
    ("model", "calling", "setting", "count"),
    [
        ("m", "auto", None, 2),
        ("m", "auto", True, 1),
        ("vllm:m", "auto", None, 1),
        ("ollama:m", "native", None, 1),
        ("vllm:m", "auto", False, 2),
        ("m", "text", None, 1),
        ("m", "constrained", None, 1),
    ],
)
async def test_the_default_depends_on_the_model(model, calling, setting, count):
    sent, reply = [], AS_TEXT if calling in ("text", "constrained") else A
    with ModelServer([reply, reply, '{"answer": "Done."}'], {"/api/show": {}}) as server:
        llm = HelloAgentsLLM(model, base_url=server.url, calling=calling)
        config = AgentConfig(guard_effects=setting, mode="auto")
        agent = MinimalAgent("test", llm, tools=[sender(sent)], config=config)
        assert (await agent.session().send("Go.")).status == "done"
    assert len(sent) == count


def test_the_setting_is_read_from_config_yaml_and_checked(tmp_path):
    (tmp_path / "config.yaml").write_text("model: vllm:m\npermissions:\n  guard_effects: off\n")
    agent = assembly.build_agent(load_settings(tmp_path), [], SkillLoader())
    assert agent.config.guard_effects is False
    with pytest.raises(ConfigError, match="guard_effects"):
        AgentConfig(guard_effects="no")
