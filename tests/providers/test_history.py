import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from minimal_agents.contracts.messages import Message, ToolCall
from minimal_agents.providers.repair.request import EncodedHistory


def asks(*ids):
    return Message("assistant", "", tool_calls=tuple(ToolCall(id, "read") for id in ids))


def result(id, text="ok"):
    return Message("tool", text, "read", id)


def encode(turn):
    return [message.to_dict() for message in turn]


def sent(history, messages):
    return json.loads(b"[%b]" % b"".join(history.blocks(messages)))


def test_a_call_without_a_result_gets_one_and_a_stray_result_becomes_text():
    messages = [asks("a", "b"), result("b"), Message("user", "hi"), result("z", "42")]
    fixed = sent(EncodedHistory(encode), messages)
    assert [m["role"] for m in fixed] == ["assistant", "tool", "tool", "user", "user"]
    assert "No result" in fixed[1]["content"]
    assert fixed[2] == result("b").to_dict()
    assert "42" in fixed[4]["content"]


def test_there_is_one_leading_system_message_and_at_least_one_from_the_user():
    a, b, said = Message("system", "a"), Message("system", "b"), Message("assistant", "x")
    fixed = sent(EncodedHistory(encode), [a, b, said, b])
    assert [m["role"] for m in fixed] == ["system", "user", "assistant", "user"]
    assert (fixed[0]["content"], fixed[3]["content"]) == ("a\n\nb", "b")


def test_odd_and_repeated_ids_stay_for_their_origin_and_are_mapped_for_others():
    ids = ["functions.read:0", "functions.read:0", "c1", "c1", "x" * 41]
    messages = [Message("user", "go")]
    for id in ids:
        messages += [replace(asks(id), origin="kimi"), result(id)]
    own, other = (sent(EncodedHistory(encode, to), messages) for to in ("kimi", "claude"))
    assert [m["tool_call_id"] for m in own[2::2]] == ids
    mapped = [m["tool_call_id"] for m in other[2::2]]
    assert mapped == [m["tool_calls"][0]["id"] for m in other[1::2]]
    assert len(set(mapped)) == 5 and all(re.fullmatch(r"\w{1,40}", id) for id in mapped)


def test_each_message_is_encoded_once():
    seen = []
    history = EncodedHistory(lambda turn: seen.extend(turn) or encode(turn))
    messages = [Message("user", "go")]
    for turn in range(20):
        messages = [*messages, asks(f"c{turn}"), result(f"c{turn}", "x" * 20_000)]
        assert len(sent(history, messages)) == len(messages)
    assert seen == messages


ROLES = st.sampled_from(["system", "user", "assistant"])
IDS = st.sampled_from(["a", "b", ""])
MESSAGES = st.lists(
    st.one_of(
        st.builds(Message, ROLES, st.sampled_from(["", "x"])),
        st.lists(IDS, max_size=3).map(lambda ids: asks(*ids)),
        st.builds(result, IDS),
    ),
    max_size=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(MESSAGES, MESSAGES)
def test_any_transcript_is_valid_and_the_same_whatever_was_sent_before(earlier, messages):
    history = EncodedHistory(encode, "here")
    sent(history, earlier)
    for length in range(len(messages) + 1):
        body = sent(history, messages[:length])
        assert body == sent(EncodedHistory(encode, "here"), messages[:length])
    assert "system" not in [message["role"] for message in body[1:]]
    waiting = []
    for message in body:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
            continue
        assert not waiting
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        assert len(set(waiting) - {""}) == len(waiting)
        assert message["role"] != "assistant" or waiting or message["content"]
    assert not waiting
