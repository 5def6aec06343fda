import sqlite3
from contextlib import closing

import pytest

from minimal_agents import SessionBusy, StoreError
from minimal_agents.stores.sqlite.store import SQLiteStore
from tests.support.scripts import call, scripted


def change(path, sql):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(sql)


@pytest.mark.parametrize("kind", ["text", "other database", "newer"])
def test_a_file_that_we_cannot_read_is_refused_and_left_alone(tmp_path, kind):
    path = tmp_path / "s.db"
    if kind == "text":
        path.write_text("name,age\n" * 200)
    elif kind == "other database":
        change(path, "CREATE TABLE orders (id)")
    else:
        SQLiteStore(path)
        change(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"not a store|other database|newer format 99"):
        SQLiteStore(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ('UPDATE events SET event = \'{"type": "model_ans\' WHERE seq = 3', "3 cannot be read"),
        ("DELETE FROM events WHERE seq = 2", "2 is missing"),
        ("DELETE FROM events WHERE seq = 5", "5 is missing"),
        (
            "UPDATE events SET event = replace(event, '\"1.1\"', '\"7\"') WHERE seq = 3",
            "3 does not",
        ),
    ],
)
async def test_damage_is_named_and_spares_other_sessions(tmp_path, damage, named):
    agent, _ = scripted(["a", "b"], store=tmp_path / "s.db")
    await agent.session("s").send("hi")
    change(tmp_path / "s.db", damage)
    with pytest.raises(StoreError, match=named):
        await scripted([], store=tmp_path / "s.db")[0].session("s").send("again")
    assert (await agent.session("other").send("hi")).text == "b"


def test_a_second_connection_cannot_take_a_live_session(tmp_path):
    first, second = SQLiteStore(tmp_path / "s.db"), SQLiteStore(tmp_path / "s.db")
    first.acquire("s")
    with pytest.raises(SessionBusy, match="another writer"):
        second.acquire("s")
    first.release("s")
    second.acquire("s")


async def test_a_full_disk_stops_the_run_before_its_effect_and_it_resumes(tmp_path):
    written = []

    def write(text: str):
        written.append(text)

    reply = call("write", text="x" * 100_000)
    agent, _ = scripted([reply, reply, "ok"], [write], store=tmp_path / "s.db")
    agent._session_store._database._connection.execute("PRAGMA max_page_count = 12")
    session = agent.session()
    with pytest.raises(StoreError, match="Free some disk space"):
        await session.send("go")
    assert written == []
    agent._session_store._database._connection.execute("PRAGMA max_page_count = 10000")
    assert (await session.resume()).text == "ok"
    assert len(written) == 1


@pytest.mark.parametrize("status", [None, "interrupted", "waiting"])
def test_listing_takes_no_more_instructions_in_a_large_store(tmp_path, status):
    def instructions(size):
        store, counted = SQLiteStore(path := tmp_path / f"{size}.db"), []
        change(
            path,
            f"""WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < {size})
            INSERT INTO sessions (id, writer, seq, status, title, updated)
                SELECT i, NULL, 1, CASE i WHEN 1 THEN 'running'
                WHEN 2 THEN 'waiting' ELSE 'done' END, '', i FROM n""",
        )
        store._database._connection.set_progress_handler(lambda: counted.append(1), 1)
        assert len(store.sessions(1, status)) == 1
        return len(counted)

    assert instructions(5000) == instructions(5)
