"""The guard against guessed effects."""

import json

import pytest

from minimal_agents import tool
from minimal_agents.log import checkpoint
from minimal_agents.tools import Image
from minimal_agents.tools.builtin import code_tool, file_tools
from tests.support.scripts import call, calls, of_type, results, scripted

FIND = call("find", name="Mira")


def shop(done, found="orders:\nA-7310"):
    @tool(risk="read")
    def find(name: str = "", order_id: str = "") -> str:
        if order_id:
            raise ValueError(f"There is no order {order_id}. The latest is C-88.")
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
        ({"to": "wu@corp.example"}, False),  # a part of an address is another address
        ({"to": "ann.wu@corp.example"}, False),
    ],
)
async def test_an_id_must_have_been_given_to_the_model(arguments, runs):
    done = []
    agent, backend = guarded([FIND, call("act", **arguments), "Done."], shop(done))
    result = await agent.session().send(
        "把订单B-52发给li@corp.example. 抄送ann.wu@corp.example.cn。"
    )
    assert (result.status, bool(done)) == ("done", runs)
    assert ("nowhere in the conversation" in results(backend)[-1]["text"]) != runs


@pytest.mark.parametrize(
    "replies",
    [
        [call("find", order_id="Z-1"), call("act", order_id="Z-1")],  # an error only echoes it
        [call("find", name="A-7310"), call("act", order_id="A-7310")],  # and so may a result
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


@pytest.mark.parametrize("encode", [str, json.dumps])
@pytest.mark.parametrize("value", [r"CORP\nancy", r"CORP\li", '李雷的"订单"', "B-52"])
async def test_an_id_is_found_however_a_result_escapes_it(value, encode):
    done = []
    agent, _ = guarded(
        [FIND, call("act", order_id=value), "Done."], shop(done, encode(f"单{value}"))
    )
    await agent.session().send("Go.")
    assert done == [value]


async def test_an_error_may_name_the_right_id():
    done, replies = [], [call("find", order_id="Z-1"), call("act", order_id="C-88"), "Done."]
    await guarded(replies, shop(done))[0].session().send("Go.")
    assert done == ["C-88"]


async def test_the_example_in_advice_on_arguments_gives_no_id():
    @tool(risk="write", examples=[{"order_id": "E-1"}])
    def cancel(order_id: str) -> str:
        return "Cancelled."

    agent, backend = guarded([call("cancel"), call("cancel", order_id="E-1"), "Done."], [cancel])
    await agent.session().send("Go.")
    advice, refusal = results(backend)
    assert "E-1" in str(advice) and "nowhere in the conversation" in refusal["text"]


async def test_a_person_may_name_the_right_id_in_a_denial():
    replies = [call("act", order_id="H-1"), call("act", order_id="D-4"), "Done."]
    session = guarded(replies, shop([]), mode="ask")[0].session()
    await session.send("Go.")
    (asked,) = (await session.deny(reason="No, I meant D-4.")).pending
    assert asked.arguments == {"order_id": "D-4"} and "invented" not in asked.question


async def test_a_guess_is_not_put_to_a_person_while_an_earlier_call_waits():
    done, reply = [], calls(call("act", order_id="H-1"), call("act", order_id="Z-1"))
    session = guarded([reply, "Done."], shop(done), mode="ask")[0].session()
    assert len((await session.send("Go.")).pending) == 1
    assert ((await session.approve()).status, done) == ("done", ["H-1"])


async def test_an_id_in_an_earlier_answer_is_known_after_a_handoff():
    done = []
    replies = [FIND, "Shall I cancel A-7310?", call("act", order_id="A-7310"), "Done."]
    handoff = guarded(replies, shop(done))[0].as_handoff(name="clerk")
    session = guarded([call("clerk"), call("clerk")], [handoff])[0].session()
    await session.send("Cancel Mira's order.")
    await session.send("Yes.")
    assert done == ["A-7310"]


@pytest.mark.parametrize("interval", [1, 1000])
@pytest.mark.parametrize(("value", "runs"), [("A-7310", True), ("Z-1", False)])
async def test_a_summary_and_a_checkpoint_change_no_verdict(
    value, runs, interval, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "INTERVAL", interval)
    done, store = [], tmp_path / "log.db"
    turns = [
        [FIND, call("act", order_id="Z-1", valid="x"), "Found."],
        ["The agent tried Z-1.", "Yes."],  # the summary, and the answer
        ["Yes."],
        [call("act", order_id=value), "Done."],
    ]
    for number, replies in enumerate(turns):
        session = guarded(replies, shop(done), store=store)[0].session("s")
        if number == 1:
            session.compact()
        await session.send(f"Turn {number}.")
    assert of_type(session, "compacted") and done == [value] * runs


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
