"""Upgrading a store from format 1, while other processes use it or the upgrade is cut short."""

import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from minimal_agents import SessionBusy
from minimal_agents.stores.opening import open_store
from minimal_agents.stores.postgres.store import PostgresStore
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.support.services import until
from tests.support.stores import python

KILLED = """
from minimal_agents.stores.sqlite import schema

def statements(all_of_them=schema._MIGRATIONS[2]):
    yield from all_of_them
    os._exit(9)

schema._MIGRATIONS[2] = statements()
open_store(sys.argv[1])
"""
# This is how format 1's writers held a lease in SQLite, and checked that of another.
OLD_LOCK = """
import sqlite3
lock = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
lock.execute("PRAGMA journal_mode = OFF")
lock.execute("BEGIN EXCLUSIVE")
print("locked", flush=True)
sys.stdin.read()
"""


def is_whole(store):
    sizes = {info.id: len(store.read(info.id)) for info in store.sessions()}
    return sizes == {"done": 15, "waiting": 9, "crashed": 12} and not store.get_checkpoint("done")


def test_several_writers_upgrade_at_once(old_store):
    kind, together = PostgresStore if "://" in old_store else SQLiteStore, threading.Barrier(4)

    def upgrade(_):
        together.wait()
        return is_whole(kind(old_store))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(upgrade, range(4)))


def test_a_killed_upgrade_of_a_file_changes_nothing(old_sqlite):
    assert python(KILLED, old_sqlite).returncode == 9
    with contextlib.closing(sqlite3.connect(old_sqlite)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    assert is_whole(open_store(old_sqlite))


def test_a_killed_upgrade_of_postgres_changes_nothing(old_postgres):
    with psycopg.connect(old_postgres) as db:
        db.execute("SELECT FROM minimal_agents.format FOR UPDATE")  # the upgrade's last step
        with python("open_store(sys.argv[1])", old_postgres, wait=False) as process:
            until(lambda: db.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall())
            process.kill()
        db.execute("LOCK minimal_agents.sessions")  # granted once the upgrade has rolled back
        assert db.execute("SELECT version FROM minimal_agents.format").fetchone() == (1,)
    assert is_whole(open_store(old_postgres))


def test_old_and_new_writers_of_a_file_respect_each_others_leases(old_sqlite, tmp_path):
    (folder := tmp_path / "store-1.db-writers").mkdir()
    with python(OLD_LOCK, folder / "9c1a6da511ea4b86b86fd7b6e50d9a47", wait=False) as old:
        assert old.stdout.readline() == "locked\n"
        store = open_store(old_sqlite)
        with pytest.raises(SessionBusy):
            store.acquire("crashed")
    store.acquire("crashed")
    assert "locked" in python(OLD_LOCK, folder / store._writer, input="").stderr


def test_old_and_new_writers_of_postgres_respect_each_others_leases(old_postgres):
    old_acquire = """UPDATE minimal_agents.sessions SET writer = 7, lease = now() + '1 hour'
        WHERE id = %s"""
    with psycopg.connect(old_postgres, autocommit=True) as old:
        old.execute(old_acquire, ["crashed"])
        store = open_store(old_postgres)
        with pytest.raises(SessionBusy):
            store.acquire("crashed")
        store.acquire("waiting")
        with pytest.raises(psycopg.Error, match="leased_by_a_newer_release"):
            old.execute(old_acquire, ["waiting"])
        store.release("waiting")
        old.execute(old_acquire, ["waiting"])
