"""A checkpoint saves work when a long session is opened, and changes nothing."""

import re

import pytest

from minimal_agents import AgentConfig, MinimalAgent, PlanAndExecuteAgent, Session, tool
from minimal_agents.log import checkpoint
from minimal_agents.log.state import State
from minimal_agents.stores.opening import open_store
from tests.support.scripts import call
from tests.support.ways import OwnBlocking


class Clerk:
    def __init__(self):
        self.requests = []

    def complete(self, messages, tools=None):
        self.requests.append(messages)
        last, reply = messages[-1], {"content": "Noted."}
        if (
            last["role"] == "user"
            and tools
            and (asked := re.search(r"(\w+) (\d+)", last["content"]))
        ):
            reply = call("record", n=int(asked[2]))
            if asked[1] == "find":
                reply = call("read_artifact", name="history", find=f"Record {asked[2]} ")
        return reply | {"usage": {"prompt_tokens": len(str(messages)) // 3}}


@tool(risk="read")
def record(n: int) -> str:
    return f"Record {n} is about {n * 7919}. " + "filler " * 40


def clerk(kind=MinimalAgent):
    config = AgentConfig(context_window=1500)
    return kind("a", Clerk(), tools=[record], config=config)


async def chat(agent, store, turns, reopen=True):
    session = Session(agent, "s", store)
    for text in turns:
        session = Session(agent, "s", store) if reopen else session
        assert (await session.send(text)).status == "done"
    return agent.llm.backend.requests


TURNS = [f"read {n}" for n in range(60)]


@pytest.mark.parametrize("kind", [MinimalAgent, PlanAndExecuteAgent, OwnBlocking])
async def test_a_session_that_is_opened_for_each_turn_makes_the_same_requests(kind):
    turns = [*TURNS, "find 3"]
    held = await chat(clerk(kind), open_store(None), turns, reopen=False)
    assert await chat(clerk(kind), open_store(None), turns) == held
    assert kind is not MinimalAgent or f"is about {3 * 7919}" in held[-1][-1]["content"]


async def test_opening_a_long_session_reads_only_its_latest_events(any_store, monkeypatch):
    await chat(clerk(), any_store, TURNS)
    total, read, counts = len(any_store.read("s")), any_store.read, []
    monkeypatch.setattr(any_store, "read", lambda *a: counts.append(len(e := read(*a))) or e)
    await chat(clerk(), any_store, ["read 60"])
    assert sum(counts) < checkpoint.INTERVAL + 30 < total / 4


@pytest.mark.parametrize(
    "fault", ["missing", "damaged", "cut", "of another log", "before a rewind"]
)
async def test_the_log_outranks_a_checkpoint(fault):
    async def last_request(spoil):
        store, other = open_store(None), open_store(None)
        await chat(clerk(), store, TURNS[:20])
        await chat(clerk(), other, TURNS[20:40])
        saved = store.get_checkpoint("s")
        if fault == "before a rewind":
            Session(clerk(), "s", store).rewind(to=11)
        faulty = {
            "damaged": saved.replace(b"Record 1", b"Record 9"),
            "cut": saved[:-40],
            "of another log": other.get_checkpoint("s"),
            "before a rewind": saved,
        }
        if spoil:
            store.acquire("s")
            store.put_checkpoint("s", faulty.get(fault, b""))
            store.release("s")
        elif fault == "before a rewind":
            store.get_checkpoint = lambda session: None
        return (await chat(clerk(), store, ["read 99"]))[-1]

    assert await last_request(spoil=True) == await last_request(spoil=False)


async def test_a_checkpoint_that_does_not_know_the_calling_mode_is_ignored(monkeypatch):
    store = open_store(None)
    await chat(clerk(), store, TURNS[:1])
    state = State().fold(store.read("s")[:1], "s")
    assert checkpoint.load(checkpoint.dump(state), store, "s")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "_VERSION", b"4")
        old = checkpoint.dump(state)
    assert checkpoint.load(old, store, "s") is None
