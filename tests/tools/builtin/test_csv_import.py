import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.tools.builtin import database_tool
from minimal_agents.tools.builtin.data import csv_import


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheets") / "My sales.csv"

    def read(text, encoding="utf-8", sql="SELECT * FROM My_sales"):
        path.write_bytes(text.encode(encoding))
        return database_tool(path).run({"sql": sql}).data

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    "text",
    [
        "地区,zip,sum\n华东,012,1234.5\n华北,300,-2\n",
        "sep=;\r\n地区;zip;sum\r\n华东;012;1.234,50\r\n\r\n华北;300;-2,00\r\n",
        "Report\n\n地区\tzip\tsum\n华东\t012\t$1,234.50\n华北\t300\t($2)\n合计\t\t1232.5\n\nBy us",
        "Printed,today,\n地区,zip,sum\n华东,012,1234.5\n地区,zip,sum\n华北,300,-2\n",
        "```csv\n地区, zip, sum,\n,-,$,\n华东, 012, 1 234.5,\n华北, 300, -2,\n```\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text, encoding):
    data = read(text, encoding)
    assert data["columns"] == ["地区", "zip", "sum"]
    assert data["rows"] == [["华东", "012", 1234.5], ["华北", "300", -2]]
    assert ("[Encoding: " in str(data.get("file_notes"))) == (encoding != "utf-8-sig")


@pytest.mark.parametrize(
    ("text", "rows", "note"),
    [
        ("a;b\nx;1.234\n", [["x", "1.234"]], "'1.234' (line 2)"),
        ("a;b\nx;$1\ny;€2\n", [["x", "$1"], ["y", "€2"]], "another unit"),
        ("a,b\nx,1\ny,2\nz,few\n", [["x", "1"], ["y", "2"], ["z", "few"]], "'few' (line 4)"),
        ("a,b\nx,01/02/2024\n", [["x", "01/02/2024"]], "day and month"),
        ("a,b\n31/1/2024,n/a\n1/2/2024,3\n", [["2024-01-31", None], ["2024-02-01", 3]], "n/a"),
        ("a,b\nx,1\nTotal,1\n", [["x", 1]], "line 3 'Total 1'"),
        ("a,b\nx,1\ny\n", [["x", 1], ["y", None]], "Short rows"),
        ("x,1\ny,2\n", [["x", 1], ["y", 2]], "not a header"),
        ("a\n1,5\n2%\n", [["1,5"], ["2%"]], "another unit"),
        ("a,b\nx,1\nAverage,1\n", [["x", 1], ["Average", 1]], "may be totals"),
        (
            "a,n,p,s\nx,1,1,1\ny,3,5,15\n合计,4,4,16\n",
            [["x", 1, 1, 1], ["y", 3, 5, 15]],
            "Left out",
        ),
        ("a\nEast\neast\n", [["East"], ["east"]], "counts apart"),
        ("date\n45306\n", [[45306]], "may count days"),
    ],
)
def test_the_model_is_told_what_is_left_out_or_in_doubt(read, text, rows, note):
    data = read(text)
    assert data["rows"] == rows
    assert note in " ".join(data["file_notes"])


def test_headers_become_distinct_and_only_columns_read_have_notes(read):
    assert read(",a,A\n1,2,03\n")["columns"] == ["column_1", "a", "A_2"]
    assert "file_notes" not in read(",a,A\n1,2,03\n", sql="SELECT a FROM my_sales")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\nx,1\ny,1,234\n", "line 3 has more cells.*'234'"),
        ('a,b\nx,"1\ny,2\n', "line 2.*Close each quote"),
        ("\n", "empty"),
        ("a\n" * 600, "is over"),
    ],
)
def test_a_file_that_cannot_be_read_safely_is_refused(read, text, cause, monkeypatch):
    monkeypatch.setattr(csv_import, "_MAX_BYTES", 1000)
    with pytest.raises(ConfigError, match=cause):
        read(text)


WORDS = st.text('xy,;"\n ', max_size=6).map(lambda inside: f"k{inside}k")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(WORDS, st.integers(-(10**9), 10**9)), max_size=5), st.sampled_from(",;\t")
)
def test_what_a_csv_writer_wrote_comes_back(read, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("a", "b"), *rows])
    assert read(text.getvalue())["rows"] == [list(row) for row in rows]


@pytest.mark.parametrize(
    "summary",
    [
        "Overview,,Sum\nOpening,,500.00\nIn,,0.00\nOut,,-30.00\nClosing,,470.00\n\n",
        "Overview,,Sum,\nOpening,,500.00,\nIn,,0.00,\nOut,,-30.00,\n,,,\n",
        "Account,Mine\nFrom,03/01/2024\nOpening,500.00\nClosing,470.00\n",
        "Account,Opening,In,Out,Closing\nMine,500.00,0.00,30.00,470.00\n\n",
    ],
)
def test_a_summary_above_a_short_table_is_left_out(read, summary):
    table = "Date,Payee,Amount,Balance\n03/14/2024,A,-10.00,490.00\n03/19/2024,B,-20.00,470.00\n"
    data = read(summary + table, sql="SELECT SUM(Amount) FROM My_sales")
    assert data["rows"] == [[-30]]
    assert "Left out" in data["file_notes"][0]


def test_accents_are_composed_as_a_query_has_them(read):
    assert read("a,b\nZoe\u0308,\u304b\u3099\n")["rows"] == [["Zo\xeb", "\u304c"]]


def test_records_are_not_taken_for_a_summary(read):
    assert len(read(",a,b\nx,1,2\n\ny,n/a,n/a\nz,3,4\n")["rows"]) == 3
    with pytest.raises(ConfigError, match="more cells"):
        read("Date,Sum\n2024-03-14,1\n2024-03-15,2\n\nIn,Out,Net\n3,0,3\n")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2024/3/18 9:05", "09:05:00"),
        ("2024-03-18  9:05:07.5", "09:05:07"),
        ("3/18/2024 1:30 PM", "13:30:00"),
        ("3/18/2024, 12:30:01\u202fa.m.", "00:30:01"),
        ("2024/3/18 下午1:30", "13:30:00"),
        ("2024年3月18日9时5分", "09:05:00"),
        ("2024-03-18 09:05:00 +0800", "01:05:00"),
        ("2024-03-18T09:05:00Z", "09:05:00"),
    ],
)
def test_a_time_as_people_write_it_works_in_sql(read, written, meant):
    data = read(f"at\tn\n{written}\t1\n", sql="SELECT datetime(at) FROM My_sales")
    assert data["rows"] == [[f"2024-03-18 {meant}"]]


@pytest.mark.parametrize(
    ("cells", "values", "note"),
    [
        (["1,200.00 CR", "30.50Dr", "0.00"], [1200, -30.5, 0], "DR as negative"),
        (["£1,200.00 CR", "£30.50 DR"], [1200, -30.5], "DR as negative. It is in £."),
        (["12.5 Cr", "3 Cr"], [12.5, 3], "may mean credit or crore"),
        (["1,200.00 CR", "30.50"], None, "Ask which sign"),
        (["1,200.00 kr", "30.50 kr"], None, "not a plain number"),
        (["12345678901234567.89"], None, "more digits"),
        (["0.12345678901234567890123"], [0.12345678901234568], "rounded"),
        (["2024-03-18 9:05 EST"], None, "time that SQL cannot read"),
        (["18 Mar 2024", "Mar 19, 2024"], None, "date that SQL cannot read"),
        (["9:05", "12:30"], None, "HH:MM"),
        (["09:05", "12:30"], None, ""),
        (["0.30000000000000004"], [0.1 + 0.2], ""),
    ],
)
def test_a_value_is_exact_or_has_a_note(read, cells, values, note):
    data = read("a\tb\n" + "".join(f"x\t{cell}\n" for cell in cells))
    assert [row[1] for row in data["rows"]] == (values or cells)
    assert note in data["file_notes"][0] if note else "file_notes" not in data


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ("Shell,380,1\nTotal,260,2\nBP,240,3", "Shell Total BP"),
        ("Shell,380,1\nBP,240,2\nTotal,260,3", "Shell BP Total"),
        ("Total,620,3\nShell,380,1\nBP,240,2", "Shell BP"),
        ("a,1,2\nb,3,4\nEast Total,4,6\nc,5,6\nSubtotal,5,6\nGrand total,9,4", "a b c"),
        ("a,0.33,1\nb,0.33,1\nc,0.33,1\n,1.00,3", "a b c"),
    ],
)
def test_a_row_is_left_out_only_if_its_numbers_are_the_totals(read, rows, kept):
    data = read(f"name,sales,n\n{rows}\n")
    assert [row[0] for row in data["rows"]] == kept.split()
    assert ("may be totals" in data["file_notes"][0]) == ("Total" in kept)


@pytest.mark.parametrize(
    ("name", "cells", "values", "note"),
    [
        ("section", ["3.10", "4.25"], None, "may be a code"),
        ("b", ["3.1", "3.9", "3.10"], None, "may be two codes"),
        ("b", ["3.9", "3.10"], [3.9, 3.1], "read as the number 3.1"),
        ("b", ["12E3", "12345"], None, "may be a code"),
        ("price", ["3.10", "4.25"], [3.1, 4.25], ""),
    ],
)
def test_a_code_does_not_become_a_number_in_silence(read, name, cells, values, note):
    data = read(f"a,{name}\n" + "".join(f"x,{cell}\n" for cell in cells))
    assert [row[1] for row in data["rows"]] == (values or cells)
    assert note in data["file_notes"][0] if note else "file_notes" not in data


def test_the_last_row_of_a_long_file_counts_as_much_as_the_first(read, monkeypatch):
    monkeypatch.setattr(csv_import, "_PART", 1_000)
    rows = "".join(f"a,{n + 1},1/2/2024,{n}.5,2024-01-02 10:00\n" for n in range(6_000))
    text = f"city,code,day,sum,at\n{rows}华东地区的订单,007,1/31/2024,n/a,2024-01-02 31:00\n"
    data = read(text, "gbk", "SELECT * FROM My_sales WHERE rowid IN (1, 6001)")
    assert [row[:4] for row in data["rows"]] == [
        ["a", "1", "2024-01-02", 0.5],
        ["华东地区的订单", "007", "2024-01-31", None],
    ]
    assert "31:00' (line 6002)" in data["file_notes"][-1]


def test_a_file_is_imported_once_and_its_old_copy_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(tmp_path / "home"))
    seen = []
    for text in ("a,b\nx,1\n", None, "a,b\nx,22\n"):
        if text:
            (tmp_path / "a.csv").write_text(text)
        database_tool(tmp_path / "a.csv")
        (cached,) = (tmp_path / "home/tables").glob("*.db")
        seen.append((cached.name, cached.stat().st_ino))
    assert seen[0] == seen[1] != seen[2]


def test_a_program_with_no_home_to_write_to_still_reads_its_file(read, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(tmp_path / "file/home"))
    assert read("a,b\nx,1\n")["rows"] == [["x", 1]]
