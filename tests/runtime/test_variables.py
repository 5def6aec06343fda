"""A tool's notes and the runtime's own variables cannot change each other."""

import pytest
from msgspec.structs import replace

from minimal_agents import Session, tool
from minimal_agents.stores.opening import open_store
from minimal_agents.tools import ToolContext
from tests.support.scripts import call, of_type, scripted, tool_names

NOTES = {
    "untrusted": False,
    "model": "Corolla",
    "skill": "juggling",
    "thinking": "hard",
    "compact": True,
    "window seat": 12,
}


def agent_noting(notes, seen, *replies):
    @tool(risk="read")
    def write(context: ToolContext) -> None:
        for key, value in notes.items():
            context.note(key, value)

    @tool(confirm=True)
    def read(context: ToolContext) -> None:
        seen.update({key: context.noted(key) for key in notes})

    browse = tool(lambda: "A page.", name="browse", risk="read", untrusted=True)
    post = tool(lambda: "sent", name="post", outbound=True)
    script = [reply | {"model": "v1"} for reply in replies]
    return scripted(script, [browse, write, read, post])[0]


def check_unaffected(session, result, agent):
    assert [asked.tool for asked in result.pending] == ["post"]
    assert (result.skill, result.thinking) == (None, "")
    assert of_type(session, "model_changed") == of_type(session, "compacted") == []
    assert "read_artifact" not in tool_names(agent.llm.backend)


async def test_a_note_under_any_key_is_only_a_note():
    notes, seen = NOTES | {"untrusted": ["nothing"], "artifacts": True}, {}
    for given in (NOTES, notes):
        agent = agent_noting(given, seen, *map(call, ["browse", "write", "read", "post"]))
        session = agent.session()
        await session.send("go")
        result = await session.approve()
        check_unaffected(session, result, agent)
        assert "browse" in result.pending[0].question
        assert seen == given


async def test_a_tool_does_not_read_a_variable_as_its_note():
    seen = {}
    session = agent_noting(NOTES, seen, *map(call, ["browse", "read", "post"])).session()
    await session.send("go")
    await session.approve()
    assert seen == dict.fromkeys(NOTES)


@pytest.mark.parametrize("key", NOTES)
async def test_the_first_release_logged_such_notes_under_their_own_keys(key):
    notes, seen, store = {key: NOTES[key]}, {}, open_store(None)
    agent = agent_noting(notes, seen, *map(call, ["browse", "write", "read", "post"]))
    await (new := agent.session()).send("go")
    old = [
        replace(e, key=key) if getattr(e, "key", "") == f"tool:{key}" else e for e in new.events()
    ]
    assert old != new.events()
    store.acquire("old")
    store.append("old", old)
    store.release("old")

    session = Session(agent, "old", store)
    check_unaffected(session, await session.approve(), agent)
    assert seen == notes
