import asyncio
import threading

import pytest

from minimal_agents import (
    ConfigError,
    HelloAgentsLLM,
    MinimalAgent,
    RunCancelled,
    RunFailed,
    RunWaiting,
    SessionBusy,
    tool,
)
from minimal_agents.core import Message
from tests.support.model_server import ModelServer, error
from tests.support.scripts import call, calls, results, scripted


def said(backend):
    return [message["content"] for message in backend.calls[-1]["messages"][1:]]


def test_run_continues_the_history_as_the_user_left_it():
    agent, backend = scripted(["a", "b", "c", "d"])
    agent.run("one")
    agent.run("two")
    assert said(backend) == ["one", "a", "two"]
    assert [m.to_dict() for m in agent.history[2:]] == [
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "b"},
    ]
    agent.history.clear()
    agent.run("three")
    assert said(backend) == ["three"]
    agent.history = [Message("user", "x"), Message("assistant", "y")]
    agent.run("four")
    assert said(backend) == ["x", "y", "four"]


async def test_run_works_inside_a_running_loop():
    assert scripted(["fine"])[0].run("go") == "fine"


async def test_async_tools_run_on_the_callers_loop_and_blocking_ones_off_it():
    seen = {}

    async def here():
        seen["loop"] = asyncio.get_running_loop()

    def there():
        seen["thread"] = threading.current_thread()

    agent, _ = scripted([calls(call("here"), call("there")), "ok"], [here, there])
    await agent.session().send("go")
    assert seen["loop"] is asyncio.get_running_loop()
    assert seen["thread"] is not threading.current_thread()


async def test_a_named_session_goes_on_under_another_agent(tmp_path):
    first, _ = scripted(["Hello, Oslo."], store=tmp_path / "s.db")
    await first.session("订单-17").send("I live in Oslo")
    second, backend = scripted(["Oslo."], store=tmp_path / "s.db")
    await second.session("订单-17").send("Where?")
    assert said(backend) == ["I live in Oslo", "Hello, Oslo.", "Where?"]
    assert second.history == []


async def test_stream_yields_deltas_and_stored_events():
    with ModelServer([{"reasoning": "hm", "content": "你好世界"}]) as server:
        session = MinimalAgent("a", HelloAgentsLLM(model="m", base_url=server.url)).session()
        seen = [event async for event in session.stream("hi")]
    assert [e.text for e in seen if e.type == "text_delta"] == ["你好", "世界"]
    assert [e for e in seen if hasattr(e, "seq")] == session.events()
    assert (seen[-1].status, session.result.usage.total_tokens) == ("done", 15)


@pytest.mark.parametrize("how", ["cancel()", "the caller's task"])
async def test_a_cancelled_session_continues_with_every_call_answered(how):
    started = asyncio.Event()

    async def slow():
        started.set()
        await asyncio.sleep(1000)

    agent, backend = scripted([calls(call("slow"), call("slow")), "ok"], [slow])
    session = agent.session()
    sending = asyncio.ensure_future(session.send("go"))
    await started.wait()
    with pytest.raises(SessionBusy):
        await session.send("me too")
    session.cancel() if how == "cancel()" else sending.cancel()
    await asyncio.wait([sending])
    assert sending.cancelled() == (how != "cancel()")
    assert session.result.status == "cancelled"
    assert (await session.send("and now?")).text == "ok"
    interrupted, skipped = results(backend)
    assert "unknown" in interrupted["text"]
    assert "not run" in skipped["text"]


async def test_a_failed_run_resumes_without_asking_twice():
    with ModelServer([error(401, "bad key"), "Hello."]) as server:
        session = MinimalAgent("a", HelloAgentsLLM(model="m", base_url=server.url)).session()
        assert (await session.send("hi")).status == "failed"
        assert (await session.resume()).text == "Hello."
        assert (await session.resume()).text == "Hello."
    assert server.requests[0] == server.requests[1]


def test_run_raises_an_error_that_carries_the_result():
    agent, _ = scripted([call("pay")], [tool(lambda: "paid", name="pay", confirm=True)])
    with pytest.raises(RunWaiting) as waiting:
        agent.run("pay")
    assert waiting.value.result.pending[0].tool == "pay"
    with pytest.raises(RunFailed, match="script ran out") as failed:
        agent.run("never mind")
    assert failed.value.result.status == "failed"
    assert agent.history == []


async def test_keys_and_half_characters_never_reach_the_log(tmp_path):
    key = "sk-0123456789abcdef0123"
    leak = tool(lambda: f"KEY={key} \ud83d", name="leak")
    with ModelServer([call("leak"), "ok"]) as server:
        llm = HelloAgentsLLM(model="m", base_url=server.url, api_key=key)
        agent = MinimalAgent("a", llm, tools=[leak], store=tmp_path / "s.db")
        assert (await agent.session().send(f"use {key} \udc80")).status == "done"
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("s.db*") if path.is_file())
    assert b"KEY=[redacted" in stored
    assert key.encode() not in stored
    assert key not in str(server.requests)


async def test_a_deleted_session_leaves_nothing_and_starts_afresh(tmp_path):
    dump = tool(lambda: "classified " * 5000, name="dump")
    agent, backend = scripted([call("dump"), "ok", "new"], [dump], store=tmp_path / "s.db")
    session = agent.session("s")
    await session.send("go")
    session.delete()
    assert not any(b"classified" in p.read_bytes() for p in tmp_path.iterdir() if p.is_file())
    await session.send("again")
    assert said(backend) == ["again"]


async def test_misuse_is_explained_and_logs_nothing():
    agent, _ = scripted([])
    session = agent.session("s")
    with pytest.raises(ConfigError, match="must be text"):
        await session.send(None)
    with pytest.raises(ConfigError, match="no session 's'"):
        await session.resume()
    with pytest.raises(ConfigError, match="session id"):
        agent.session("")
    assert agent._session_store.sessions() == []


@pytest.mark.parametrize("moment", ["run_started", "model_answered", "tool_started"])
async def test_no_effect_starts_once_cancel_has_returned(moment, tmp_path):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay")
    session = scripted([call("pay"), "ok", "ok"], [pay], store=tmp_path / "s.db")[0].session()
    with session.watch(lambda event: event.type == moment and session.cancel()):
        assert ((await session.send("go")).status, paid) == ("cancelled", [])
    assert session.result.text == "The run was cancelled."
    assert (await session.resume()).status == "done"


async def test_a_cancel_names_the_unsafe_call_that_may_have_taken_effect():
    @tool(confirm=lambda cents: cents > 100)
    async def pay(cents: int) -> None:
        if cents == 2:
            session.cancel()
            await asyncio.sleep(1000)

    session = scripted([call("pay", cents=1), call("pay", cents=900)], [pay])[0].session()
    warning = (
        "The run was cancelled. "
        "These calls had started, and may have taken effect: pay({'cents': 2})."
    )
    await session.send("go")
    assert (await session.approve(arguments={"cents": 2})).text == warning
    assert (await session.resume()).pending[0].kind == "unknown_outcome"
    session.cancel()  # which withdraws that question
    assert (session.result.text, session.result.pending) == (warning, [])


async def test_a_session_takes_input_right_after_its_stream_was_dropped():
    async def slow():
        await asyncio.sleep(1000)

    session = scripted([call("slow"), "ok"], [slow])[0].session()
    async for event in session.stream("go"):
        if event.type == "tool_started":
            break
    assert (await session.send("something else")).text == "ok"


def test_a_keyboard_interrupt_in_a_tool_cancels_and_the_agent_goes_on():
    def interrupted():
        raise KeyboardInterrupt

    agent, _ = scripted([call("interrupted"), "ok"], [interrupted])
    with pytest.raises(RunCancelled):
        agent.run("go")
    assert agent.run("again") == "ok"


def test_an_input_that_failed_is_not_sent_with_the_next():
    agent, backend = scripted([lambda *_: 1 / 0, "Hi."])
    with pytest.raises(RunFailed):
        agent.run("Refund order 17")
    agent.run("Hello")
    assert said(backend) == ["Hello"]
