from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.providers.http.transport import EventStream


def read(chunks):
    stream = EventStream()
    return [data for chunk in chunks for data in stream.feed(chunk)] + stream.end()


def test_comments_and_events_without_data_are_skipped():
    assert read([b": PROCESSING\n\nevent: ping\n\ndata:\n\nid: 1\ndata:x\n\n"]) == [b"x"]


def test_data_lines_of_one_event_are_joined_and_the_last_needs_no_blank_line():
    assert read([b"data: a\ndata: b\n\ndata: c"]) == [b"a\nb", b"c"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.lists(st.text("a你\u2028\u2029\x85:😀", min_size=1), min_size=1, max_size=2)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_any_line_ending_and_any_chunk_size_give_the_same_events(events, ending, size):
    body = "".join("".join(f"data: {line}{ending}" for line in e) + ending for e in events).encode()
    chunks = [body[at : at + size] for at in range(0, len(body), size)]
    assert read(chunks) == ["\n".join(lines).encode() for lines in events]
