"""The guard against guessed effects."""

import pytest

from minimal_agents import tool
from minimal_agents.tools import Image
from minimal_agents.tools.builtin import code_tool, file_tools
from tests.support.scripts import call, calls, of_type, results, scripted

FIND = call("find", name="Mira")


def shop(done, found="orders:\nA-7310"):
    @tool(risk="read")
    def find(name: str = "", order_id: str = "") -> str:
        if order_id:
            raise ValueError(f"There is no order {order_id}.")
        return found

    @tool(risk="write")
    def act(
        order_id: str | int = "", userIds: list[str] = (), to: str = "", valid: str = "", extra=None
    ) -> str:
        """Act. The id of the house account is H-1."""
        done.append(order_id or userIds or to or valid or extra)
        return "Done."

    return [find, act]


def guarded(replies, tools, **config):
    return scripted(replies, tools, **{"guard_effects": True, "mode": "auto"} | config)


@pytest.mark.parametrize(
    ("arguments", "runs"),
    [
        ({"order_id": "A-7310"}, True),  # from a result, after a line break
        ({"order_id": "a-7310"}, True),
        ({"order_id": "B-52"}, True),  # from the user, between Chinese characters
        ({"order_id": 52}, True),
        ({"order_id": "H-1"}, True),  # from the tool's description
        ({"to": "li@corp.example"}, True),
        ({"valid": "2027-03-09"}, True),  # no id, although the name ends like one
        ({"order_id": "A-731"}, False),
        ({"order_id": 5}, False),
        ({"order_id": "lamp_order_1234"}, False),
        ({"userIds": ["B-52", "B-53"]}, False),
        ({"extra": {"lines": [{"id": "X-9"}]}}, False),
        ({"to": "mira@example.com"}, False),
    ],
)
async def test_an_id_must_have_been_given_to_the_model(arguments, runs):
    done = []
    agent, backend = guarded([FIND, call("act", **arguments), "Done."], shop(done))
    result = await agent.session().send("把订单B-52发给li@corp.example。")
    assert (result.status, bool(done)) == ("done", runs)
    assert ("nowhere in the conversation" in results(backend)[-1]["text"]) != runs


@pytest.mark.parametrize(
    "replies",
    [
        [call("find", order_id="Z-1"), call("act", order_id="Z-1")],  # an error only echoes it
        [calls(FIND, call("act", order_id="A-7310"))],  # the model has not read that result yet
        [calls(call("act", order_id="Z-1"), call("act", order_id="Z-1", valid="x"))],
    ],
)
async def test_what_the_model_has_not_been_told_is_still_a_guess(replies):
    done = []
    result = await guarded([*replies, "Done."], shop(done))[0].session().send("Go.")
    assert (result.status, done) == ("done", [])


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("guess", ["Z-1", '李雷的"订单"'])
async def test_insisting_on_an_id_asks_a_person(approved, guess, tmp_path):
    done, store, act = [], tmp_path / "log.db", call("act", order_id=guess)
    agent, _ = guarded([act, act], shop(done), store=store)
    (asked,) = (await agent.session("s").send("Go.")).pending
    assert "may be invented" in asked.question and not done

    session = guarded(["Done."], shop(done), store=store)[0].session("s")
    result = await (session.approve() if approved else session.deny())
    assert (result.status, done) == ("done", [guess] * approved)
    assert [event.action for event in of_type(session, "tool_judged")].count("deny") == 1
    await session.replay()


async def test_a_person_is_not_asked_about_a_first_guess():
    done = []
    agent, _ = guarded([call("act", order_id="Z-1"), "I cannot."], shop(done), mode="ask")
    assert ((await agent.session().send("Go.")).status, done) == ("done", [])


async def test_a_picture_a_script_and_an_unguarded_model_may_bring_new_ids():
    done, act = [], call("act", order_id="Z-1")
    picture = Image.from_bytes(b"\x89PNG")
    await guarded([act, "Done."], shop(done))[0].session().send("Go.", images=[picture])
    script = call("run_code", code="act(find().split()[-1])")
    await guarded([script, "Done."], [*shop(done), code_tool()])[0].session().send("Go.")
    await guarded([act, "Done."], shop(done), guard_effects=None)[0].session().send("Go.")
    assert done == ["Z-1", "A-7310", "Z-1"]


WRITE = call("write_file", path="guests.txt", content="Dina\n")
EDIT = call("edit_file", path="guests.txt", old="Amara", new="Dina")


@pytest.mark.parametrize(
    ("replies", "text"),
    [
        ([WRITE], "Amara\n"),
        ([EDIT], "Amara\n"),
        ([calls(WRITE, EDIT)], "Amara\n"),
        ([call("read_file", path="guests.txt"), EDIT], "Dina\n"),
        ([WRITE, WRITE], "Dina\n"),  # it may have no way to read, so it is told only once
    ],
)
async def test_a_file_is_read_before_it_is_changed(replies, text, tmp_path):
    (tmp_path / "guests.txt").write_text("Amara\n")
    new = call("write_file", path="new.txt", content="x")
    session = guarded([new, *replies, "Done."], file_tools(tmp_path))[0].session()
    assert (await session.send("Add Dina.")).status == "done"
    assert [(tmp_path / name).read_text() for name in ("guests.txt", "new.txt")] == [text, "x"]
    await session.replay()
