"""Which sessions a store lists for a worker."""

from minimal_agents.contracts.store import Entry
from minimal_agents.stores.opening import open_store
from tests.support.stores import python

HOLDER = """
store = open_store(sys.argv[1])
store.acquire("theirs")
print(flush=True)
sys.stdin.read()
"""


def test_held_sessions_use_up_none_of_the_limit_until_their_writer_dies(location):
    store = open_store(location)
    for due, id in enumerate(["mine", "theirs", "z", "z", "later"]):
        store.post(id, "a", Entry(f"timer {due}", "timer", due=due))
    store.acquire("mine")
    with python(HOLDER, location, wait=False) as holder:
        holder.stdout.readline()
        assert sorted(store.due("a", 3, 10)) == ["mine", "theirs", "z"]
        assert len(store.due("a", 3, 2)) == 2
        assert store.due("a", 3, 1, skip_held=True) == ["z"]
        holder.kill()
    assert sorted(store.due("a", 3, 10, skip_held=True)) == ["theirs", "z"]
