import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.providers.repair.reply import CallAssembly

A, B = '{"p":"a"}', '{"p":"b"}'
READ_A, READ_B = ("read", {"p": "a"}), ("read", {"p": "b"})


def entry(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def assemble(entries, cut_off=False):
    assembly = CallAssembly({"read", "list_files", "now"})
    for item in entries:
        assembly.add(item)
    return assembly.calls(cut_off)


STREAMS = {
    "no index": (
        [(None, "1", "read", A[:5]), (None, "", "", A[5:]), (None, "2", "read", B)],
        [READ_A, READ_B],
    ),
    "always index 0": ([(0, "1", "read", A), (0, "2", "read", B)], [READ_A, READ_B]),
    "index 0 and no ids": ([(0, "", "read", A), (0, "", "read", B)], [READ_A, READ_B]),
    "index 0 and one id": ([(0, "1", "read", A), (0, "1", "read", B)], [READ_A, READ_B]),
    "two indexes and one id": ([(0, "1", "read", A), (1, "1", "read", B)], [READ_A, READ_B]),
    "no ids and no arguments": ([(0, "", "now"), (0, "", "read", A)], [("now", {}), READ_A]),
    "empty and null": ([(0, "1", "read", A[:5]), (0, "", None, A[5:]), (0, ""), (1,)], [READ_A]),
    "name and id repeated": (
        [(0, "1", "read", A[:5]), (0, "1", "read", A[5:]), (0, "1", "read", "")],
        [READ_A],
    ),
    "name repeated at a nested object": (
        [(0, "", "read", '{"p":'), (0, "", "read", "{}}")],
        [("read", {"p": {}})],
    ),
    "sent again whole": (
        [(0, "1", "read", A[:5]), (0, "", "", A[5:]), (0, "1", "read", A)],
        [READ_A],
    ),
    "id changes": ([(0, "1", "read", ""), (0, "2", "", A[:5]), (0, "3", "", A[5:])], [READ_A]),
    "name split": ([(0, "1", "list_"), (0, "", "files", "{}")], [("list_files", {})]),
    "name after id": ([(0, "1"), (0, "", "read", A)], [READ_A]),
    "index counts fragments": ([(0, "1", "read", A[:5]), (1, "", "", A[5:])], [READ_A]),
    "placeholder first": ([(0, "1", "read", "{}"), (0, "", "", A)], [READ_A]),
    "an object": ([(0, "1", "read", {"p": "a"})], [READ_A]),
    "encoded twice": ([(0, "1", "read", json.dumps(A))], [READ_A]),
    "blank": ([(0, "1", "now", "")], [("now", {})]),
}


@pytest.mark.parametrize(("entries", "expected"), STREAMS.values(), ids=STREAMS)
def test_fragments_become_the_calls_that_the_model_meant(entries, expected):
    calls = assemble(entry(*fields) for fields in entries)
    assert [(call.name, call.arguments) for call in calls] == expected
    assert not any(call.fault for call in calls)
    assert len({call.id for call in calls} - {""}) == len(calls)
    assert calls[0].id == (entries[0][1] or calls[0].id)


def test_broken_arguments_are_kept_and_never_repaired():
    [call] = assemble([entry(0, "1", "read", '{"p":"a')])
    assert (call.arguments, call.raw) == ({}, '{"p":"a')
    assert "JSON" in call.fault
    assert "smaller pieces" in call.fault


def test_only_the_last_call_of_a_reply_at_the_cap_is_refused():
    first, last = assemble([entry(0, "1", "read", A), entry(1, "2", "read", "{}")], cut_off=True)
    assert not first.fault
    assert "smaller pieces" in last.fault


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text('{}"\\你 ')), min_size=1, max_size=3),
    st.integers(1, 6),
    st.booleans(),
)
def test_interleaved_fragments_of_any_size_keep_to_their_calls(arguments, size, repeats):
    texts = [json.dumps(value) for value in arguments]
    entries = [entry(n, f"c{n}", "read", "") for n in range(len(texts))]
    for at in range(0, max(map(len, texts)), size):
        for n, text in enumerate(texts):
            labels = (f"c{n}", "read") if repeats else (None, None)
            entries.append(entry(n, *labels, text[at : at + size]))
    assert [call.arguments for call in assemble(entries)] == arguments
