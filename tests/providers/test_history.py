import json

from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.contracts.messages import Message, ToolCall
from minimal_agents.providers.history import EncodedHistory, repaired


def asks(*ids):
    return Message("assistant", "", tool_calls=tuple(ToolCall(id, "read") for id in ids))


def result(id, text="ok"):
    return Message("tool", text, "read", id)


def encode(message):
    return json.dumps(message.to_dict()).encode()


def sent(history, messages):
    return json.loads(b"[%b]" % b"".join(history.blocks(messages)))


def test_a_call_without_a_result_gets_one_and_a_stray_result_becomes_text():
    fixed = list(repaired([asks("a", "b"), result("b"), Message("user", "hi"), result("z", "42")]))
    assert [m.role for m in fixed] == ["assistant", "tool", "tool", "user", "user"]
    assert "No result" in fixed[1].content
    assert fixed[2] == result("b")
    assert "42" in fixed[4].content


def test_each_message_is_encoded_once():
    seen = []
    history = EncodedHistory(lambda message: seen.append(message) or encode(message))
    messages = [Message("user", "go")]
    for turn in range(20):
        messages = [*messages, asks(f"c{turn}"), result(f"c{turn}", "x" * 20_000)]
        assert len(sent(history, messages)) == len(messages)
    assert seen == messages


IDS = st.sampled_from(["a", "b", ""])
MESSAGES = st.lists(
    st.one_of(
        st.builds(Message, st.sampled_from(["user", "assistant"]), st.sampled_from(["", "x"])),
        st.lists(IDS, max_size=3).map(lambda ids: asks(*ids)),
        st.builds(result, IDS),
    ),
    max_size=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(MESSAGES, MESSAGES)
def test_any_transcript_is_valid_and_the_same_whatever_was_sent_before(earlier, messages):
    history = EncodedHistory(encode)
    sent(history, earlier)
    for length in range(len(messages) + 1):
        body = sent(history, messages[:length])
        assert body == sent(EncodedHistory(encode), messages[:length])
    waiting = []
    for message in body:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
            continue
        assert not waiting
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        assert len(set(waiting) - {""}) == len(waiting)
        assert message["role"] == "user" or waiting or message["content"]
    assert not waiting
