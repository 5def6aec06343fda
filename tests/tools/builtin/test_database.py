import sqlite3
from contextlib import closing

import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.tools.builtin import database_tool
from minimal_agents.tools.builtin.data import database

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


def change(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "商店 #1?.db"
    change(path, "CREATE TABLE orders(id, region); INSERT INTO orders VALUES (1, '华东')")
    return path


def query(path, sql):
    return database_tool(path).run({"sql": sql})


def test_a_query_returns_columns_rows_and_count_once(path):
    response = query(path, "WITH o AS (SELECT * FROM orders) SELECT region FROM o;")
    assert response.data == {"columns": ["region"], "rows": [["华东"]], "row_count": 1}
    assert response.to_message().count("华东") == 1


def test_schema_and_full_text_queries_work(path):
    change(path, "CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('kite')")
    assert query(path, "SELECT name FROM pragma_table_info('orders')").data["row_count"] == 2
    assert query(path, "SELECT * FROM notes WHERE notes MATCH 'kite'").data["rows"] == [["kite"]]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM orders",
        "WITH x AS (SELECT 1) UPDATE orders SET id = 2",
        "CREATE TEMP TABLE t(a)",
        "PRAGMA user_version = 3",
        "ATTACH '{folder}/new.db' AS other",
        "VACUUM INTO '{folder}/new.db'",
    ],
)
def test_nothing_can_be_written(path, sql):
    before = path.read_bytes()
    assert query(path, sql.format(folder=path.parent)).error_info["code"] == "permission_denied"
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_rows_and_time_are_limited(path, monkeypatch):
    data = query(path, ENDLESS + "SELECT i FROM n").data
    assert (data["row_count"], "more rows" in data["note"]) == (100, True)
    monkeypatch.setattr(database, "_SECONDS", 0.05)
    assert query(path, ENDLESS + "SELECT max(i) FROM n").error_info["code"] == "timeout"


def text_of(size):
    return f"printf('%.*c', {size}, 'x')"


@pytest.mark.parametrize(
    ("sql", "why"),
    [
        ("SELECT " + ",".join([text_of(15_000_000)] * 12), "128 MiB of memory"),
        ("SELECT " + ",".join([text_of(3_000_000)] * 2), "4,000,000 characters"),
        ("SELECT zeroblob(20000000)", "16 MiB"),
        ("SELECT 1" + " " * 100_000, "limit of 100,000"),
    ],
    ids=["memory", "row", "value", "query"],
)
def test_a_query_past_a_size_limit_is_refused(path, sql, why):
    assert why in query(path, sql).text


def test_one_long_function_call_is_stopped_too(path, monkeypatch):
    monkeypatch.setattr(database, "_SECONDS", 0.5)
    sql = f"SELECT instr({text_of(8_000_000)}, {text_of(4_000_000)} || 'y')"
    assert query(path, sql).error_info["code"] == "timeout"


def test_short_rows_cannot_be_padded_past_the_limit(tmp_path):
    wide = ",".join(f"c{n}" for n in range(500)) + "\n" + ("1," * 499 + "1\n") * 200
    (tmp_path / "a.csv").write_text(wide + "1\n" * 40_100)
    with pytest.raises(ConfigError, match="20,000,000 cells"):
        database_tool(tmp_path / "a.csv")


@pytest.mark.parametrize("column", ["area", '"area"'])
def test_a_wrong_name_lists_the_right_ones(path, column):
    advice = query(path, f"SELECT {column} FROM orders").error_info["suggestion"]
    assert "orders(id, region)" in advice
    assert "orders" in query(path, "SELECT * FROM sales").error_info["suggestion"]


def test_the_description_is_live_and_within_budget(path):
    made = database_tool(path)
    assert made.to_spec().description.endswith("orders(id, region)")
    tables = "".join(f"CREATE TABLE table_{n}(a, b);" for n in range(400))
    change(path, f"BEGIN; {tables} COMMIT")
    assert "401 in all" in made.to_spec().description
    assert len(made.to_spec().description) < 1_700


def test_a_missing_or_foreign_file_is_refused_at_once(tmp_path):
    with pytest.raises(ConfigError, match="no database file"):
        database_tool(tmp_path / "a.db")
    (tmp_path / "a.db").write_text("just some words")
    with pytest.raises(ConfigError, match="SQLite"):
        database_tool(tmp_path / "a.db")


def test_a_misspelt_quoted_name_is_never_taken_for_text(path):
    assert "single quotes" in query(path, 'SELECT SUM("idd") FROM orders').error_info["suggestion"]
    sql = """SELECT "id", '"x"' FROM orders WHERE region = "华东" """
    assert query(path, sql).data["rows"] == [[1, '"x"']]


def test_a_wide_table_still_offers_near_columns(path):
    change(path, f"CREATE TABLE wide(price, {', '.join(f'field_{n}' for n in range(400))})")
    assert "wide(price" in query(path, "SELECT prise FROM wide").error_info["suggestion"]


def test_the_example_counts_a_real_table_until_the_data_changes(path):
    made = database_tool(path)
    assert made.to_spec().examples[1].answer == "There are 1 orders records."
    change(path, "INSERT INTO orders VALUES (2, 'x')")
    assert [e for e in made.to_spec().examples if "orders" in e.answer] == []


def test_sqlite_and_csv_files_join_and_stay_current_and_read_only(path):
    sheet = path.with_name("orders.csv")
    sheet.write_text("id,limit\n1,5\n")
    made = database_tool(path, sheet)
    assert made.description.endswith('orders(id, region); db2.orders(id, "limit")')
    assert made.run({"sql": "DELETE FROM db2.orders"}).error_info["code"] == "permission_denied"
    sheet.write_text("id,limit\n1,50\n")
    sql = 'SELECT region, "limit" FROM orders JOIN db2.orders USING (id)'
    assert made.run({"sql": sql}).data["rows"] == [["华东", 50]]


@pytest.mark.parametrize("wrong", ["SELECT id FROM orderz", "SELECT regions FROM orders"])
def test_a_near_miss_is_answered_with_a_query_that_works(path, wrong):
    advice = query(path, f"{wrong} WHERE 'orderz' > 'a'").error_info["suggestion"]
    mended = advice.partition("Perhaps you meant: ")[2]
    assert "'orderz'" in mended and query(path, mended).ok
