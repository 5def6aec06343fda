import asyncio
import contextlib
import re
import subprocess
import sys
import threading

import pytest

from minimal_agents import tool
from minimal_agents.tools import ToolError
from tests.support.scripts import call, of_type, results, scripted, tool_names


@pytest.mark.parametrize(
    ("name", "arguments", "code", "hint"),
    [
        ("pay", '{"cents": 5', "invalid_input", "JSON"),
        ("pay", {"cents": "many"}, "invalid_input", "integer"),
        ("pay", '{"cents": NaN}', "invalid_input", "finite"),
        ("pay", {"cent": 5}, "invalid_input", "cents"),
        ("pay", "[" * 5000 + "]" * 5000, "invalid_input", "arguments"),
        ("pey", {"cents": 5}, "not_found", "Call one of: pay"),
    ],
    ids=["malformed", "wrong type", "NaN", "wrong name", "too deep", "unknown tool"],
)
def test_a_bad_call_runs_nothing_and_says_what_to_fix(name, arguments, code, hint):
    paid = []

    def pay(cents: int = 0):
        paid.append(cents)

    bad = {"tool_calls": [{"id": "1", "name": name, "arguments": arguments}]}
    agent, backend = scripted([bad, "sorry"], [pay])
    assert (agent.run("go"), paid) == ("sorry", [])
    [result] = results(backend)
    assert result["error"]["code"] == code
    assert hint in str(result)


@pytest.mark.parametrize(
    "error", [ValueError("no city"), SystemExit("no city"), asyncio.CancelledError("no city")]
)
def test_a_tool_that_raises_is_an_observation(error):
    async def weather():
        raise error

    agent, backend = scripted([call("weather"), "It failed."], [weather])
    assert agent.run("go") == "It failed."
    [result] = results(backend)
    assert "no city" in result["text"]
    assert result["error"].keys() == {"code", "suggestion", "retryable"}


async def test_an_unsafe_detail_goes_to_the_log_and_not_to_the_model():
    def connect():
        raise ToolError("execution_failed", "password hunter2 was refused", safe=False)

    agent, backend = scripted([call("connect"), "no"], [connect])
    session = agent.session()
    await session.send("go")
    assert "hunter2" not in str(backend.calls)
    assert "hunter2" in of_type(session, "tool_finished")[0].response.text


async def test_a_hung_read_may_be_retried_but_a_hung_write_needs_a_person():
    release, started = threading.Event(), []

    def hang(kind: str):
        started.append(kind)
        release.wait()

    read = tool(hang, name="read", risk="read", timeout=0.05)
    write = tool(hang, name="write", timeout=0.05)
    script = [call("read", kind="r"), call("write", kind="w"), call("write", kind="w")]
    agent, backend = scripted(script, [read, write])
    result = await agent.session().send("go")
    release.set()
    first, second = results(backend)
    assert (first["error"]["code"], first["error"]["retryable"]) == ("timeout", True)
    assert (second["error"]["code"], second["error"]["retryable"]) == ("timeout", False)
    assert "outcome is unknown" in second["text"]
    assert (result.status, result.pending[0].kind) == ("waiting", "unknown_outcome")
    assert started.count("w") == 1


def test_a_hung_tool_does_not_hold_up_the_exit():
    program = """
import time
from minimal_agents import *
stuck = tool(lambda: time.sleep(1000), name="stuck", timeout=0.05)
script = [{"tool_calls": [{"id": "1", "name": "stuck", "arguments": {}}]}, "went on"]
print(MinimalAgent("a", ScriptedLLMBackend(script), tools=[stuck]).run("go"))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("went on\n", "")


async def test_five_megabytes_are_cut_for_the_model_and_kept_whole():
    whole = "".join(f'第{n}行 "quoted"\n' for n in range(300_000))

    def page(messages, tools):
        name = re.search(r"result-\w+", messages[-1]["content"])[0]
        return call("read_artifact", name=name, offset=whole.index("第150000行"))

    dump = tool(lambda: whole, name="dump", max_output=2000)
    agent, backend = scripted([call("dump"), page, "ok"], [dump])
    session = agent.session()
    await session.send("go")
    shown, paged = results(backend)
    assert 1500 < len(backend.calls[1]["messages"][-1]["content"]) <= 2000
    assert shown["text"].startswith(f"[Long result: {len(whole):,} characters")
    assert "第150001行" in paged["text"]
    assert (tool_names(backend, 0), tool_names(backend, 1)) == (["dump"], ["dump", "read_artifact"])
    artifact = of_type(session, "tool_finished")[0].artifact
    assert agent._session_store.get_artifact(session.id, artifact) == whole


@pytest.mark.parametrize(
    ("mode", "settings", "action"),
    [
        ("read-only", {"risk": "read"}, "allow"),
        ("read-only", {"risk": "write"}, "deny"),
        ("read-only", {}, "deny"),
        (None, {}, "allow"),
        (None, {"risk": "write"}, "ask"),
        ("ask", {"risk": "network"}, "ask"),
        ("auto", {"risk": "execute"}, "allow"),
        ("auto", {"risk": "read", "confirm": True}, "ask"),
    ],
)
async def test_both_gates_follow_the_mode(mode, settings, action):
    ran = []
    act = tool(lambda: ran.append(1), name="act", **settings)
    agent, backend = scripted([call("act"), "ok"], [act], mode=mode)
    session = agent.session()
    result = await session.send("go")
    [verdict] = of_type(session, "tool_judged")
    assert (verdict.action, bool(verdict.rule)) == (action, True)
    assert tool_names(backend, 0) == ([] if action == "deny" else ["act"])
    assert bool(ran) == (action == "allow")
    assert result.status == ("waiting" if action == "ask" else "done")


def test_a_tool_that_was_not_in_the_request_does_not_run():
    ran = []

    def add_and_call(messages, tools):
        agent.tool_registry.register_function(lambda: ran.append(1), name="late")
        return call("late")

    agent, backend = scripted([add_and_call, "ok"])
    agent.run("go")
    assert (ran, results(backend)[0]["error"]["code"]) == ([], "not_found")


@pytest.mark.parametrize("error", [TimeoutError, ConnectionResetError])
async def test_a_write_that_lost_touch_is_not_repeated_however_it_is_spelt(error):
    paid = []

    def pay(cents: int, currency: str = "EUR"):
        paid.append(cents)
        raise error

    script = [call("pay", cents=100), call("pay", cents="100", currency="EUR")]
    agent, backend = scripted(script, [pay])
    result = await agent.session().send("go")
    assert (result.pending[0].kind, paid) == ("unknown_outcome", [100])
    assert results(backend)[0]["error"]["retryable"] is False


def test_a_tool_that_ignores_cancellation_is_abandoned():
    over = []

    @tool(risk="read", timeout=0.01)
    async def stubborn():
        while not over:
            with contextlib.suppress(BaseException):
                await asyncio.sleep(0.1)

    agent, backend = scripted([call("stubborn"), "ok"], [stubborn])
    assert agent.run("go") == "ok"
    over.append(True)
    assert results(backend)[0]["error"]["code"] == "timeout"


def test_a_redacted_key_is_never_written_back():
    written = []

    def write(text: str):
        written.append(text)

    agent, backend = scripted([call("write", text="KEY=[redacted API key]"), "ok"], [write])
    agent.run("go")
    assert (written, results(backend)[0]["error"]["code"]) == ([], "invalid_input")
