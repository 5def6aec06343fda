import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.providers.anthropic import AnthropicReply
from minimal_agents.providers.http.failures import Failure
from minimal_agents.providers.openai.responses import ResponsesReply
from tests.support.vendor_streams import anthropic_events, responses_events

FULL = {"content": "你好", "reasoning": "hmm", "tool_calls": [{"name": "read", "arguments": {}}]}


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(
    ("reader", "stream"), [(AnthropicReply, anthropic_events), (ResponsesReply, responses_events)]
)
@settings(derandomize=True, max_examples=300, deadline=None)
@given(data=st.data(), junk=st.sampled_from([None, 7, "x", [], [7], {}, {"type": 7}]))
def test_a_stream_with_any_value_replaced_gives_a_reply_or_a_failure(reader, stream, data, junk):
    events = json.loads(json.dumps(stream(FULL)))
    spots = list(places(events))
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    holder[key] = junk
    deltas = []
    reading = reader(deltas.append, None, (), False)
    try:
        for event in events:
            reading.event(json.dumps(event).encode())
        reply = reading.result()
    except Failure:
        return
    texts = [reply.content, reply.reasoning, reply.stop, *(delta.text for delta in deltas)]
    assert {type(text) for text in texts} == {str}
    assert all(call.id for call in reply.tool_calls)
