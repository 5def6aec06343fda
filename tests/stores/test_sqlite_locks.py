"""A SQLite store stays whole when other code in its process opens and closes its files."""

import contextlib
import os
import sqlite3
import subprocess
import sys

import pytest

from minimal_agents import SessionBusy
from minimal_agents.stores.opening import is_store_file
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.support.stores import python, started

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="see docs/stores.md")

WRITER = """
import threading
from pathlib import Path

def read_files():
    while True:
        for path in Path(sys.argv[1]).parent.rglob("*"):
            with contextlib.suppress(OSError):
                path.open("rb").close()

threading.Thread(target=read_files, daemon=True).start()
for number in range(60):
    store, name = SQLiteStore(sys.argv[1]), f"{sys.argv[2]}{number}"
    store.acquire(name)
    for seq in range(1, 6):
        store.append(name, [started(seq, "x" * 20_000)])
    assert len(store.read(name)) == 5
    del store
"""


def read_every_file(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.read_bytes()


def sqlite_says(path, statement):
    """What another program gets that opens the database, runs a statement and closes it."""
    code = """import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0)
print(*db.execute(sys.argv[2]).fetchone())
db.close()"""
    line = [sys.executable, "-c", code, path, statement]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()


@pytest.fixture
def store(tmp_path):
    store = SQLiteStore(tmp_path / "s.db")
    store.acquire("s")
    store.append("s", [started()])
    return store


def test_a_live_session_is_not_taken_over(store, tmp_path):
    read_every_file(tmp_path)
    assert "SessionBusy" in python("open_store(sys.argv[1]).acquire('s')", store.path).stderr
    with pytest.raises(SessionBusy):
        SQLiteStore(store.path).acquire("s")


@linux_only
def test_another_program_neither_deletes_the_wal_nor_resets_its_index(store, tmp_path):
    read_every_file(tmp_path)
    index = tmp_path / "s.db-shm"
    os.truncate(index, 2**16)  # a reset would make it smaller again
    assert sqlite_says(store.path, "SELECT count(*) FROM events") == ["1"]
    assert index.stat().st_size == 2**16
    store.append("s", [started(2)])
    assert sqlite_says(store.path, "SELECT count(*) FROM events") == ["2"]


@linux_only
def test_a_write_in_progress_keeps_other_writers_out(store, tmp_path):
    code = "nonblocking.DEADLINE_SECONDS = 0.2; open_store(sys.argv[1]).acquire('other')"
    with store._transaction():
        read_every_file(tmp_path)
        assert "it was locked" in python(code, store.path).stderr


@linux_only
def test_a_read_in_progress_keeps_its_pages(store, tmp_path):
    checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)"
    with store._transaction(write=False):
        read_every_file(tmp_path)
        assert sqlite_says(store.path, checkpoint)[0] == "1"  # busy
    assert sqlite_says(store.path, checkpoint)[0] == "0"


@linux_only
def test_processes_that_open_write_and_close_while_reading_the_files_lose_nothing(tmp_path):
    path = tmp_path / "s.db"
    writers = [python(WRITER, path, name, wait=False) for name in "abc"]
    assert [writer.communicate()[1] for writer in writers] == [""] * 3
    assert sqlite_says(path, "PRAGMA integrity_check") == ["ok"]
    assert sqlite_says(path, "SELECT count(*) FROM events") == ["900"]


def test_syncing_drops_none_of_sqlites_own_locks(store):
    with contextlib.closing(sqlite3.connect(store.path)) as db:
        db.execute("BEGIN IMMEDIATE")
        store.sync()
        with pytest.raises(subprocess.CalledProcessError) as refused:
            sqlite_says(store.path, "BEGIN IMMEDIATE")
    assert "locked" in refused.value.stderr


def test_the_last_process_to_close_leaves_one_whole_file(tmp_path):
    python(
        "s = open_store(sys.argv[1]); s.acquire('s'); s.append('s', [started()])", tmp_path / "s"
    )
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["s"]


def test_a_stores_files_are_recognised_by_any_name_while_it_is_open(tmp_path):
    store = SQLiteStore(tmp_path / "s.db")
    store.acquire("s")
    (tmp_path / "soft").symlink_to("s.db-wal")
    (tmp_path / "hard").hardlink_to(tmp_path / "s.db")
    assert len(paths := [*tmp_path.rglob("*"), *store.files]) == 12
    assert [path for path in paths if not is_store_file(path)] == []
    (tmp_path / "s.db.txt").touch()
    assert not any(map(is_store_file, [tmp_path, tmp_path / "s.db.txt", tmp_path / "a/s.db"]))
    del store
    assert not is_store_file(tmp_path / "s.db")
