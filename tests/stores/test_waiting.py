"""What a store does while another program holds a lock that it needs."""

import asyncio
import contextlib
import sqlite3
import threading

import psycopg
import pytest

from minimal_agents import StoreError
from minimal_agents.stores.nonblocking import off_loop
from minimal_agents.stores.opening import open_store
from tests.support.services import until
from tests.support.stores import started


@pytest.fixture
def store(location):
    store = open_store(location)
    store.acquire("s")
    store.append("s", [started()])
    return store


@pytest.fixture
def other(store, location):
    """A second writer on the same store."""
    return type(store)(location)


@contextlib.contextmanager
def locked(location):
    if "://" in location:
        db, lock = psycopg.connect(location), "SELECT FROM minimal_agents.sessions FOR UPDATE"
    else:
        db, lock = sqlite3.connect(location), "BEGIN IMMEDIATE"
    with contextlib.closing(db):
        db.execute(lock)
        yield


async def test_a_call_that_need_not_wait_runs_at_once_on_this_thread(tmp_path):
    store = open_store(tmp_path / "s.db")

    def acquire():
        store.acquire("s")
        return threading.current_thread()

    assert await off_loop(acquire) is threading.current_thread()


async def test_the_loop_and_reads_go_on_while_a_write_waits(store, location):
    with locked(location):
        write = asyncio.create_task(off_loop(store.append, "s", [started(2)]))
        await asyncio.sleep(0.05)
        assert await off_loop(store.read, "s") == [started()]
        assert [info.id for info in type(store)(location).sessions()] == ["s"]
        assert store.records.every(["user:a"]) == []
        assert not write.done()
    await write
    assert len(store.read("s")) == 2


async def test_a_cancelled_call_ends_only_after_its_write(store, location):
    with locked(location):
        write = asyncio.create_task(off_loop(store.append, "s", [started(2)]))
        for _ in range(3):
            await asyncio.sleep(0.05)
            write.cancel()
        assert not write.done()
    with pytest.raises(asyncio.CancelledError):
        await write
    assert len(store.read("s")) == 2


async def test_a_release_that_has_to_wait_is_still_made(store, other, location):
    with locked(location):
        release = asyncio.create_task(off_loop(store.release, "s"))
        await asyncio.sleep(0.05)
    await release
    until(lambda: not other.is_held("s"), 20)


def test_a_write_gives_up_and_the_lease_is_given_back_later(store, other, location, impatient):
    with locked(location), impatient():
        with pytest.raises(StoreError, match="resume the session"):
            store.append("s", [started(2)])
        store.release("s")
        assert (store.is_held("s"), other.is_held("s")) == (False, True)
    until(lambda: not other.is_held("s"), 20)  # before a PostgreSQL lease would run out
    other.acquire("s")
    assert other.read("s") == [started()]


def test_a_retried_release_does_not_undo_a_later_acquire(
    store, other, location, impatient, monkeypatch
):
    acquired, retry = threading.Event(), store._releases._retry
    monkeypatch.setattr(store._releases, "_retry", lambda: acquired.wait() and retry())
    with locked(location), impatient():
        store.release("s")
    store.acquire("s")
    assert store._releases.pending
    acquired.set()
    until(lambda: not store._releases.pending)
    assert other.is_held("s")
    store.append("s", [started(2)])
