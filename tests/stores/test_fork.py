"""A store that was opened before `fork` works in the child as it does in a separate process."""

import os

import pytest

from minimal_agents import SessionBusy
from minimal_agents.stores.opening import open_store
from tests.support.services import until
from tests.support.stores import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

FAMILY = """
import gc, threading
store, warm = open_store(sys.argv[1]), sys.argv[2] == "warm"
if warm:
    store.acquire("parent")
    store.append("parent", [started()])
    stop = threading.Event()

    def write():
        while not stop.wait(0.001):  # with no pause, SQLite could starve the other writers
            store.put_artifact("parent", "a", "x" * 100_000)

    (writer := threading.Thread(target=write, daemon=True)).start()

for number in range(4):
    if not os.fork():
        if warm:
            with contextlib.suppress(SessionBusy):
                store.acquire("parent")
                print("took the parent's session")
            store.release("parent")
        store.acquire(f"child {number}")
        store.append(f"child {number}", [started()])
        store.sync()
        store.release(f"child {number}")
        del store
        gc.collect()
        sys.exit()
assert [os.wait()[1] for _ in range(4)] == [0] * 4

if warm:
    stop.set()
    writer.join()
    store.append("parent", [started(2)])
    store.sync()
os._exit(0)
"""
ORPHAN = """
store = open_store(sys.argv[1])
if sys.argv[2] == "parent":
    store.acquire("s")
if not os.fork():
    if sys.argv[2] == "child":
        store.acquire("s")
    print("ready", flush=True)
sys.stdin.read()
"""
IN_MEMORY = """
import threading, time
store, inside = open_store(None), threading.Event()
store.acquire("s")
store.append("s", [started()])

def hold_the_lock():
    with store._transaction():
        inside.set()
        time.sleep(0.3)

threading.Thread(target=hold_the_lock).start()
inside.wait()
if os.fork():
    os.wait()
else:
    store.acquire("s")
    store.append("s", [started(2)])
print(len(store.read("s")), flush=True)
"""
IN_A_TRANSACTION = """
store = open_store(sys.argv[1])
with store._transaction() as db:
    db.execute("INSERT INTO artifacts VALUES ('s', 'a', 'kept')")
    if not os.fork():
        try:
            store.read("s")
        except StoreError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("parent", ["cold", "warm"])
def test_children_are_other_writers_and_harm_nothing_of_their_parents(location, parent):
    done = python(FAMILY, location, parent)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    store = open_store(location)
    assert [len(store.read(f"child {number}")) for number in range(4)] == [1] * 4
    assert len(store.read("parent")) == (2 if parent == "warm" else 0)


@pytest.mark.parametrize("holder", ["parent", "child"])
def test_a_parents_death_ends_its_own_leases_and_not_its_childs(location, holder):
    store = open_store(location)
    url = f"{location}?lease=9999" if "://" in location else location
    with python(ORPHAN, url, holder, wait=False) as parent:
        assert parent.stdout.readline() == "ready\n"
        assert store.is_held("s")
        parent.kill()
        parent.wait()
        if holder == "child":
            with pytest.raises(SessionBusy):
                store.acquire("s")
            parent.stdin.close()
            until(lambda: not store.is_held("s"))
        store.acquire("s")


def test_a_child_gets_its_own_copy_of_a_store_in_memory():
    done = python(IN_MEMORY)
    assert done.stdout.split() == ["2", "1"], done.stderr


def test_a_child_that_inherits_an_open_transaction_is_refused(tmp_path):
    assert "forked in the middle" in python(IN_A_TRANSACTION, tmp_path / "s.db").stdout
    assert open_store(tmp_path / "s.db").get_artifact("s", "a") == "kept"
