"""What earlier releases made public or stored still works."""

from pathlib import Path

import pytest

from minimal_agents import MinimalAgent, ScriptedLLMBackend, tool
from minimal_agents.memory import Memory
from tests.compatibility import surface
from tests.support.command import as_json
from tests.support.scripts import call, results


def test_what_was_public_still_is():
    assert sorted(surface.listed() - set(surface.facts())) == []


def test_what_is_public_is_listed_and_documented():
    assert sorted(set(surface.facts()) - surface.listed()) == [], "see CONTRIBUTING.md"
    docs = Path(__file__).parents[2] / "docs"
    page = "".join((docs / name).read_text("utf-8") for name in ("api.md", "events.md"))
    assert [name for _, name in surface.exported() if f"`{name}`" not in page] == []


@pytest.fixture
def store(old_store):
    return old_store


def shop(store, paid, *replies):
    @tool(confirm=True)
    def pay(order: str) -> str:
        paid.append(order)
        return "paid"

    return MinimalAgent("shop", ScriptedLLMBackend(replies), tools=[pay], store=store)


def test_an_old_store_lists_and_shows_its_sessions_and_memory(store):
    statuses = {info["id"]: info["status"] for info in as_json("sessions", "--store", store)}
    assert statuses == {"done": "done", "waiting": "waiting", "crashed": "interrupted"}
    request = as_json("show", "done", "--request", 1, "--store", store)
    assert request["messages"][-1]["content"] == "列出账目"
    assert [r.content for r in Memory(store, project="shop").search("价格")] == ["价格用欧元"]


async def test_an_old_store_resumes(store):
    paid = []
    assert (await shop(store, paid, "Paid.").session("waiting").approve()).text == "Paid."
    (doubt,) = (await shop(store, paid).session("crashed").resume()).pending
    assert (doubt.kind, paid) == ("unknown_outcome", ["17"])

    log = shop(store, paid).session("done").events()
    name = next(event.artifact for event in log if event.type == "tool_finished")
    agent = shop(store, paid, call("read_artifact", name=name, find="row 150"), "Found.")
    await agent.session("done").send("And row 150?")
    assert "row 150" in results(agent.llm.backend)[-1]["text"]
