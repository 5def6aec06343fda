"""What a PostgreSQL store must do beyond any store."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from minimal_agents import ConfigError, SessionBusy, StoreError
from minimal_agents.contracts import events as ev
from minimal_agents.core.session import runner_of
from minimal_agents.runtime.commands import Start
from minimal_agents.stores.postgres import pool
from minimal_agents.stores.postgres.store import PostgresStore
from tests.support.command import as_json, command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call, scripted
from tests.support.services import PgBouncer, until
from tests.support.stores import python, started

HOLDER = """
store = open_store(sys.argv[1])
store.acquire("s")
store.append("s", [started()])
print("holding", flush=True)
input()
store.append("s", [started(2)])
"""


def holder(url, **options):
    process = python(HOLDER, url, wait=False, **options)
    assert process.stdout.readline() == "holding\n"
    return process


def is_interrupted(store):
    return store.sessions()[0].status == "interrupted"


def test_a_writer_killed_on_this_machine_is_replaced_without_waiting_for_its_lease(postgres):
    store = PostgresStore(url := postgres.new_database())
    with holder(f"{url}?lease=9999") as process:
        with pytest.raises(SessionBusy):
            store.acquire("s")
        process.kill()
    until(lambda: is_interrupted(store))
    store.acquire("s")


def test_a_writer_killed_on_another_machine_keeps_its_lease_to_the_end(postgres, tmp_path):
    store = PostgresStore(url := postgres.new_database())
    with holder(f"{url}?lease=9999", env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        process.kill()
    with pytest.raises(SessionBusy):
        store.acquire("s")
    with psycopg.connect(url) as connection:
        connection.execute("UPDATE minimal_agents.sessions SET lease = now()")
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


def test_a_restart_does_not_hand_over_a_lease(postgres):
    store, other = PostgresStore(url := postgres.new_database() + "?lease=999"), PostgresStore(url)
    store.acquire("s")
    postgres.kill()
    postgres.start()
    with pytest.raises(SessionBusy):
        other.acquire("s")
    store.append("s", [started()])


def test_a_write_whose_reply_is_lost_lands_once(postgres, monkeypatch):
    store, receive = PostgresStore(postgres.new_database() + "?lease=999"), pool._receive

    def lose_the_reply(pgconn, deadline):
        results = receive(pgconn, deadline)
        if threading.current_thread() is not threading.main_thread():
            return results
        monkeypatch.setattr(pool, "_receive", receive)
        raise psycopg.OperationalError("server closed the connection unexpectedly")

    for write in (lambda: store.acquire("s"), lambda: store.append("s", [started()])):
        monkeypatch.setattr(pool, "_receive", lose_the_reply)
        write()
    assert store.read("s") == [started()]


@contextlib.contextmanager
def frozen(*processes):
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            os.kill(process, signal.SIGCONT)


def backends(store):
    return [connection.info.backend_pid for connection in store._pool._idle]


def test_a_write_that_a_frozen_backend_makes_late_cannot_touch_a_later_lease(postgres, impatient):
    store = PostgresStore(url := postgres.new_database() + "?lease=999")
    store.acquire("s")
    with frozen(*(stuck := backends(store))):
        with impatient(), pytest.raises(StoreError, match="no answer"):
            store.append("s", [started(1, "late")])
        store.release("s")
        store.acquire("s")
    with psycopg.connect(url.partition("?")[0], autocommit=True) as db:
        query = "SELECT FROM pg_stat_activity WHERE pid = ANY(%s)"
        until(lambda: not db.execute(query, [stuck]).fetchall())
    store.append("s", [started()])
    assert store.read("s") == [started()]


def test_every_call_gives_up_on_a_frozen_server_however_many_queue(postgres, impatient):
    store = PostgresStore(postgres.new_database())
    with frozen(postgres.process.pid, *backends(store)), impatient():
        with ThreadPoolExecutor(20) as threads:
            calls = [threads.submit(store.read, "s") for _ in range(20)]
        assert all("no answer" in str(call.exception()) for call in calls)
    assert store.read("s") == []


def test_locked_rows_hold_up_neither_other_sessions_nor_their_renewal(postgres):
    store = PostgresStore(f"{(url := postgres.new_database())}?lease=3")
    for name in [*(stuck := [f"stuck {number}" for number in range(12)]), "free"]:
        store.acquire(name)
    with ThreadPoolExecutor(12) as threads, psycopg.connect(url) as db:
        db.execute("SELECT FROM minimal_agents.sessions WHERE id <> 'free' FOR UPDATE")
        waiting = [threads.submit(store.append, name, [started()]) for name in stuck]
        query = "SELECT lease FROM minimal_agents.sessions WHERE id = 'free'"
        lease = db.execute(query).fetchone()
        until(lambda: db.execute(query).fetchone() > lease)
        store.append("free", [started()])
        assert not any(write.done() for write in waiting)
    assert [write.result() for write in waiting] == [False] * 12


def test_transaction_pooling_works(postgres):
    with PgBouncer(postgres) as pooler:
        url = f"{pooler.url}/{postgres.new_database().rpartition('/')[2]}"
        stores = [PostgresStore(url) for _ in range(4)]

        def write(number):
            stores[number].acquire(f"s{number}")
            for seq in range(1, 21):
                stores[number].append(f"s{number}", [started(seq)])
            with pytest.raises(SessionBusy):
                stores[number - 1].acquire(f"s{number}")
            return len(stores[number - 1].read(f"s{number}"))

        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(write, range(4))) == [20] * 4
        with psycopg.connect(url) as other_client:
            assert other_client.execute("SHOW lock_timeout").fetchone() == ("0",)


def test_a_role_that_owns_only_the_schema_can_start(postgres):
    with psycopg.connect(url := postgres.new_database()) as db:
        db.execute("CREATE ROLE app LOGIN; CREATE SCHEMA minimal_agents AUTHORIZATION app")
    store = PostgresStore(url.replace("//test:", "//app:"))
    store.acquire("s")
    store.append("s", [started()])
    assert store.read("s") == [started()]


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


# A's insert has its number, and does not commit until the gate opens.
SLOW_INSERT = """CREATE SEQUENCE gate;
CREATE FUNCTION wait_for_gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    WHILE NOT (SELECT is_called FROM gate) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL;
END $$;
CREATE TRIGGER slow AFTER INSERT ON minimal_agents.inbox
    FOR EACH ROW WHEN (new.entry LIKE '%"A"%') EXECUTE FUNCTION wait_for_gate()"""


def test_of_two_tenants_whose_first_messages_commit_out_of_order_one_is_refused(postgres):
    url = postgres.new_database()
    agents = {tenant: scripted([], store=PostgresStore(url))[0] for tenant in "AB"}

    def send(tenant):
        runner = runner_of(agents[tenant].session("s", metadata={"tenant": tenant}))
        asyncio.run(runner.post(Start("hello"), steer=False))

    def waits_for(event):
        query = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
        return admin.execute(f"{query} AND wait_event = %s", [event]).fetchone()

    with psycopg.connect(url, autocommit=True) as admin, ThreadPoolExecutor() as threads:
        admin.execute(SLOW_INSERT)
        first = threads.submit(send, "A")
        until(lambda: waits_for("PgSleep"))
        second = threads.submit(send, "B")
        until(lambda: second.done() or waits_for("advisory"))
        admin.execute("SELECT nextval('gate')")
        first.result()
        with pytest.raises(ConfigError, match="other metadata"):
            second.result()
