"""What every store must do."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents import SessionBusy
from minimal_agents.contracts import events as ev
from minimal_agents.stores.codec import as_stored
from tests.support.stores import started

TEXT = st.text(st.characters(exclude_categories=()), max_size=20)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture
def store(any_store):
    return any_store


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
        store.put_checkpoint(name, name.encode())
    with pytest.raises(SessionBusy):
        store.delete("a")
    store.release("a")
    store.delete("a")
    assert (store.read("a"), store.get_artifact("a", "x")) == ([], None)
    assert (store.read("b"), store.get_artifact("b", "x")) == ([started()], "\x00b")
    assert (store.get_checkpoint("a"), store.get_checkpoint("b")) == (None, b"b")


def test_a_list_can_be_limited_and_filtered(store):
    for time, name in enumerate(["done 1", "cut 1", "live 1", "done 2", "live 2", "cut 2"]):
        store.acquire(name)
        last = (
            ev.RunEnded("done", seq=2, time=time)
            if "done" in name
            else ev.RunResumed(seq=2, time=time)
        )
        store.append(name, [started(), last])
        if name.startswith("cut") or name == "done 1":
            store.release(name)

    def listed(*arguments):
        return [info.id for info in store.sessions(*arguments)]

    assert listed(3) == ["cut 2", "live 2", "done 2"]
    assert listed(None, "done") == ["done 2", "done 1"]
    assert listed(None, "interrupted") == ["cut 2", "cut 1"]
    assert listed(1, "running") == ["live 2"]
    assert listed(0) == listed(None, "waiting") == []


def test_only_the_holder_writes_a_checkpoint_and_anyone_an_artifact(store):
    store.acquire("s")
    store.append("s", [started()])
    store.put_checkpoint("s", b"first")
    store.put_checkpoint("s", data := bytes(range(256)) * 20_000)
    store.release("s")
    with pytest.raises(SessionBusy):
        store.put_checkpoint("s", b"late")
    store.put_artifact("s", "late", "result")
    assert (store.get_checkpoint("s"), store.get_artifact("s", "late")) == (data, "result")


def test_a_lease_on_a_name_without_events_is_never_listed_and_leaves_nothing(store):
    assert not store.is_held("call")
    store.acquire("call")
    store.put_checkpoint("call", b"x")
    assert store.is_held("call") and store.sessions() == []
    store.release("call")
    assert not store.is_held("call") and store.get_checkpoint("call") is None
