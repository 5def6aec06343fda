"""What a PostgreSQL store must do beyond any store."""

import signal
import subprocess
import sys
import threading
import time

import psycopg
import pytest

from minimal_agents import SessionBusy, StoreError
from minimal_agents.contracts import events as ev
from minimal_agents.stores.postgres.store import PostgresStore
from tests.support.command import as_json, command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call
from tests.support.services import until

HOLDER = """
import sys
from minimal_agents.contracts.events import RunResumed, RunStarted
from minimal_agents.stores.postgres.store import PostgresStore

store = PostgresStore(sys.argv[1])
store.acquire("s")
store.append("s", [RunStarted("a", "task", seq=1, step="1")])
print("holding", flush=True)
input()
store.append("s", [RunResumed(seq=2, step="1")])
"""


def holder(url):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", HOLDER, url], text=True, **pipes)
    assert process.stdout.readline() == "holding\n"
    return process


def is_interrupted(store):
    return store.sessions()[0].status == "interrupted"


def test_a_killed_writer_is_replaced_without_waiting_for_its_lease(postgres):
    store = PostgresStore(url := postgres.new_database())
    with holder(f"{url}?lease=9999") as process:
        with pytest.raises(SessionBusy):
            store.acquire("s")
        process.kill()
    until(lambda: is_interrupted(store))
    store.acquire("s")


def test_a_frozen_writer_loses_its_lease_and_then_cannot_write(postgres):
    store = PostgresStore(url := postgres.new_database())
    with holder(f"{url}?lease=2") as process:
        time.sleep(3)
        assert not is_interrupted(store)  # it has renewed the lease
        process.send_signal(signal.SIGSTOP)
        until(lambda: is_interrupted(store))
        store.acquire("s")
        process.send_signal(signal.SIGCONT)
        assert "Another writer has taken over" in process.communicate("\n")[1]
    assert len(store.read("s")) == 1


def test_a_replaced_writer_leaves_no_artifact_in_a_deleted_session(postgres):
    stale, other = PostgresStore(url := postgres.new_database()), PostgresStore(url)
    stale.acquire("s")
    stale.append("s", [ev.RunStarted("a", "task", seq=1, step="1")])
    stale.put_artifact("s", "early", "private")
    with psycopg.connect(url) as connection:
        connection.execute("UPDATE minimal_agents.sessions SET lease = 'epoch'")
    other.delete("s")
    with pytest.raises(SessionBusy):
        stale.put_artifact("s", "late", "private")
    assert other.get_artifact("s", "late") is None


def test_a_write_outlasts_a_restart_and_lands_once(postgres):
    store = PostgresStore(postgres.new_database())
    store.acquire("s")
    postgres.kill()
    restart = threading.Thread(target=postgres.start)
    restart.start()
    events = [ev.RunStarted("a", "task\0", seq=1, step="1")]
    store.append("s", events)
    restart.join()
    assert store.read("s") == events


def test_a_newer_format_is_refused(postgres):
    PostgresStore(url := postgres.new_database())
    with psycopg.connect(url) as connection:
        connection.execute("UPDATE minimal_agents.format SET version = 99")
    with pytest.raises(StoreError, match="Upgrade"):
        PostgresStore(url)


def test_the_command_needs_only_the_url_and_never_shows_its_password(postgres, tmp_path):
    store = "--store", postgres.new_database()
    with ModelServer([call("write_file", path="a", content="b"), "Done."]) as server:
        asked = command("run", "Go", "--session", "s", *store, *served_by(server), cwd=tmp_path)
        assert as_json("approve", "s", *store)["text"] == "Done."
    absent = command("sessions", "--store", f"{postgres.url}/absent")
    malformed = command("sessions", "--store", f"{postgres.url}/a?b")
    unescaped = command("sessions", "--store", postgres.url.replace("hunter2", "a@hunter2"))
    commands = asked, absent, malformed, unescaped
    assert [done.returncode for done in commands] == [3, 1, 2, 2]
    assert not any("hunter2" in done.stderr for done in commands)
