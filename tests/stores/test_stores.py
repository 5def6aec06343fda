"""What every store must do."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import SessionBusy
from minimal_agents.contracts import events as ev
from minimal_agents.stores.codec import as_stored

TEXT = st.text(st.characters(exclude_categories=()), max_size=20)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture
def store(any_store):
    return any_store


def started(seq=1, text="task"):
    return ev.RunStarted("a", text, seq=seq, time=float(seq), step="1")


def test_any_value_reads_back_as_the_live_pass_saw_it(store):
    store.acquire("s")
    written = []

    @settings(derandomize=True, max_examples=150, deadline=None, database=None)
    @given(TEXT, JSON)
    def check(name, value):
        event = as_stored(ev.Recorded(name, value, seq=len(written) + 1))
        store.append("s", [event])
        written.append(event)
        assert store.read("s", event.seq - 1) == [event]

    check()
    assert store.read("s") == written


def test_a_write_needs_the_lease_and_the_next_number(store):
    with pytest.raises(SessionBusy):
        store.append("s", [started()])
    store.acquire("s")
    with pytest.raises(SessionBusy):
        store.acquire("s")
    store.append("s", [started()])
    for seq in (1, 3):
        with pytest.raises(SessionBusy):
            store.append("s", [started(seq)])
    store.release("s")
    with pytest.raises(SessionBusy):
        store.append("s", [started(2)])
    assert store.read("s") == [started()]


def test_sessions_are_listed_with_how_they_stand(store):
    for name in "abc":
        store.acquire(name)
        store.append(name, [started(text=f"任务\x00{name}")])
    store.append("a", [ev.RunEnded("done", seq=2, time=9.0)])
    store.release("b")
    listed = store.sessions()
    assert (listed[0].id, listed[0].title[:2]) == ("a", "任务")
    assert {s.id: s.status for s in listed} == {"a": "done", "b": "interrupted", "c": "running"}


def test_deleting_takes_one_session_and_its_artifacts(store):
    for name in "ab":
        store.acquire(name)
        store.append(name, [started()])
        store.put_artifact(name, "x", f"\x00{name}")
    with pytest.raises(SessionBusy):
        store.delete("a")
    store.release("a")
    store.delete("a")
    assert (store.read("a"), store.get_artifact("a", "x")) == ([], None)
    assert (store.read("b"), store.get_artifact("b", "x")) == ([started()], "\x00b")
