"""The file and data tools that the command gives a capable model."""

import base64
import io

import docx
import openpyxl
import pytest
from PIL import Image

from minimal_agents.tools import ToolRegistry
from minimal_agents.tools.builtin import database_tool, file_tools
from minimal_agents.tools.builtin.files import menu
from minimal_agents.tools.builtin.files.menu import file_and_data_tools
from tests.support.documents import pdf, workbook
from tests.support.scripts import call, calls, results, scripted

KEY = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64
READ_PAY = call("read_file", path="hr/pay.csv")
QUERY_PAY = call("query_database", sql="SELECT SUM(pay) FROM hr_pay")
SAVE = call("save_query", path="out/a.csv", sql="SELECT 1 AS one")


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "hr").mkdir()
    (tmp_path / "hr/pay.csv").write_text("name,pay\nOda,7001\nLi,2000\n")
    return file_and_data_tools(tmp_path, full=True, hidden=["private"], read_only=["kept"])


@pytest.fixture
def use(tools):
    registry = ToolRegistry(tools)
    return lambda name, **arguments: registry.execute_tool(name, arguments)


def test_a_small_model_gets_the_short_tools_which_also_read_documents(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\nx,1\n")
    pdf(tmp_path / "a.pdf", "Pier 2")
    short = file_and_data_tools(tmp_path, full=False, databases=[tmp_path / "a.csv"])
    released = [*file_tools(tmp_path), database_tool(tmp_path / "a.csv")]
    assert [tool.to_spec() for tool in short] == [tool.to_spec() for tool in released]
    assert short[0].run({"path": "a.csv"}).text == "a,b\nx,1"
    assert short[0].run({"path": "a.pdf"}).text == "[Page 1 of 1]\nPier 2"
    assert "%PDF" in released[0].run({"path": "a.pdf"}).text


@pytest.mark.parametrize(("window", "least"), [(8_000, 50), (200_000, 800)])
async def test_a_page_has_line_numbers_and_suits_the_window(tmp_path, tools, window, least):
    (tmp_path / "a.py").write_text('print("a line of some usual length")\n' * 3_000)
    agent, backend = scripted([call("read_file", path="a.py"), "ok"], tools, context_window=window)
    await agent.session().send("read")
    *lines, footer = results(backend)[0]["text"].split("\n")
    assert lines == [f'{n}|print("a line of some usual length")' for n in range(1, len(lines) + 1)]
    assert len(lines) > least and footer.endswith(f"Next: start_line={len(lines) + 1}]")


def test_search_shows_context_lines(tmp_path, use):
    (tmp_path / "a").write_text("kite\n  two\n3\n4\n5\n  kite\nkite\n")
    expected = "a:1: kite\na-2-   two\n--\na-5- 5\na:6:   kite\na:7: kite\n--"
    assert use("search", pattern="kite", context_lines=1).text == expected


def test_environments_and_caches_are_skipped_with_a_note(tmp_path, use):
    for name in ("env/pyvenv.cfg", "env/lib/a.py", "web/node_modules/b/a.py", "src/a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("kite")
    note = "[2 skipped as environments or caches, unless given as path: env/, web/node_modules/]"
    assert use("search", pattern="kite").text == f"src/a.py:1: kite\n{note}"
    assert use("list_files", path="*.py").text == f"src/a.py\n{note}"
    assert use("search", pattern="kite", path="env/lib").text == "env/lib/a.py:1: kite"
    assert "b/a.py" in use("list_files", path="**/node_modules/**/*.py").text


def test_an_edit_can_replace_all_and_keeps_each_line_end(tmp_path, use):
    (tmp_path / "a").write_bytes("旧 a\r\n旧 b\n旧".encode("utf-16"))
    refused = use("edit_file", path="a", old="旧", new="新")
    assert "replace_all" in refused.error_info["suggestion"]
    done = use("edit_file", path="a", old="旧", new="新\n-", replace_all=True)
    assert "Places replaced: 3" in done.text
    assert (tmp_path / "a").read_bytes() == "新\r\n- a\r\n新\n- b\n新\r\n-".encode("utf-16")


def test_a_pdf_is_read_searched_and_shown_by_page(tmp_path, use):
    pdf(tmp_path / "a.pdf", "The ferry leaves", "")
    assert use("read_file", path="a.pdf").text == (
        "1|[Page 1 of 2]\n2|The ferry leaves\n3|[Page 2 of 2 has no text: it is scanned or blank]"
    )
    assert "1 documents not searched" in use("search", pattern="ferry").text
    assert use("search", pattern="ferry", path="*.pdf").text == "a.pdf:2: The ferry leaves"
    assert use("read_file", path="a.pdf", page_picture=2).images[0].inline[0] == "image/jpeg"


def test_a_word_document_is_read_with_its_tables_and_tracked_changes(tmp_path, use):
    document = docx.Document()
    document.add_heading("合同", 2)
    paragraph = document.add_paragraph("Pay ")
    for change, text in (("del", "10"), ("ins", "20")):
        paragraph._p.append(tracked := docx.oxml.OxmlElement(f"w:{change}"))
        tracked.append(paragraph.add_run(text)._r)
    document.add_table(1, 2).cell(0, 1).text = "华东"
    document.sections[0].footer.paragraphs[0].text = "Draft"
    document.save(tmp_path / "a.docx")
    expected = "1|## 合同\n2|Pay 20\n3||  | 华东 |\n4|[Footer]\n5|Draft"
    assert use("read_file", path="a.docx").text == expected


def test_a_large_picture_is_shrunk(tmp_path, use):
    Image.new("RGB", (2_400, 12), "red").save(tmp_path / "a.png")
    (image,) = use("read_file", path="a.png").images
    assert Image.open(io.BytesIO(base64.b64decode(image.inline[1]))).size == (2_000, 10)


LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]"


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pdf", lambda path: pdf(path, ""), "scanned"),
        ("a.pdf", lambda path: pdf(path, "x", trailer=LOCK), "encrypted"),
        ("a.pdf", lambda path: path.write_bytes(b"%PDF-1.4\n\0"), "damaged"),
        ("a.png", lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n\0"), "damaged"),
        ("a.xlsx", lambda path: workbook(path, A=[[KEY]]), "hidden"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_sentence(tmp_path, use, name, make, cause):
    make(tmp_path / name)
    response = use("read_file", path=name)
    assert not response.ok and cause in response.text


def test_a_missing_extra_gets_the_command_that_installs_it(tmp_path, use, monkeypatch):
    (tmp_path / "pypdfium2.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pdf(tmp_path / "a.pdf", "x")
    assert 'pip install "minimal-agents[office]"' in use("read_file", path="a.pdf").text


async def test_notes_come_once_and_again_when_a_query_finds_nothing(tmp_path, tools):
    head = ["Customer ID", "Amount"]
    rows = [head, ["00107", 0.1], ["00108", 0.2], ["00109", "348.10"], [], head, ["00110", 1]]
    workbook(tmp_path / "a.xlsx", S=[*[[f"Title {letter}"] for letter in "abcd"], *rows])
    total = 'SELECT SUM(Amount) FROM a_S WHERE "Customer ID" '
    queries = [call("query_database", sql=total + end) for end in ("< '00109'", "= 107")]
    agent, _ = scripted([queries[0], call("read_file", path="a.xlsx"), *queries, "ok"], tools)
    session = agent.session()
    await session.send("add")
    unread, listing, summed, empty = (
        e.response for e in session.events() if e.type == "tool_finished"
    )
    assert unread.text.startswith("no such table: a_S. Call read_file on")
    assert 'a_S("Customer ID" TEXT, Amount REAL), 4 rows' in listing.text
    assert "as '00107'" in listing.text and "read as the number" not in listing.text
    assert "'Title d'; and 1 more." in listing.text and "[row 10] Customer ID" in listing.text
    assert summed.data["rows"] == [[0.3]] and "file_notes" not in summed.data
    assert "leading zeros" in empty.data["file_notes"][1]


def test_a_warning_about_a_sum_comes_with_every_query(tmp_path, use):
    (tmp_path / "a.csv").write_text("name,n\na,1\nb,2\nc,three\n")
    use("read_file", path="a.csv")
    assert "unfit to add" in use("query_database", sql="SELECT SUM(n) FROM a").text


async def test_workbooks_and_a_gbk_file_are_joined_and_saved_with_one_question(tmp_path, tools):
    head = ["customer", "amount"]
    workbook(tmp_path / "q1.xlsx", Orders=[head, ["007", 10.5], ["008", 20]])
    workbook(tmp_path / "q2.xlsx", Orders=[head, ["007", 1]])
    (tmp_path / "客户.csv").write_bytes("编号,地区\n007,华东地区\n008,华北地区\n".encode("gbk"))
    sql = (
        "SELECT 地区, SUM(amount) AS 金额 FROM (SELECT * FROM q1_Orders UNION ALL "
        "SELECT * FROM q2_Orders) JOIN 客户 ON customer = 编号 GROUP BY 1 ORDER BY 2"
    )
    replies = [
        calls(*(call("read_file", path=name) for name in ("q1.xlsx", "q2.xlsx", "客户.csv"))),
        call("save_query", path="out/地区.csv", sql=sql),
        "done",
    ]
    agent, backend = scripted(replies, tools, ask=["query_database"])  # the same question covers it
    session = agent.session()
    (asked,) = (await session.send("orders by region")).pending
    assert "q1_Orders(customer TEXT, amount REAL), 2 rows" in results(backend)[0]["text"]
    assert "华东地区 | 11.5" in asked.preview and not (tmp_path / "out").exists()
    assert (await session.approve()).text == "done"
    saved = (tmp_path / "out/地区.csv").read_bytes()
    assert saved == "地区,金额\r\n华东地区,11.5\r\n华北地区,20.0\r\n".encode("utf-8-sig")
    session.rewind()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rule", ["read_file(hr/*)", "zone:files(path=hr/*)"])
async def test_a_rule_that_denies_reading_a_file_also_keeps_its_table(tmp_path, tools, rule):
    store = tmp_path / "log.db"
    agent, backend = scripted([READ_PAY, QUERY_PAY, "ok"], tools, store=store)
    await agent.session("earlier").send("sum")
    assert "9001" in str(results(backend))
    for name, cause in (("new", "no such table"), ("earlier", "A rule denies reading")):
        agent, backend = scripted([READ_PAY, QUERY_PAY, "ok"], tools, store=store, deny=[rule])
        await agent.session(name).send("sum")
        assert cause in results(backend)[-1]["text"]


def test_a_table_follows_its_file_but_not_into_secrets(tmp_path, use):
    pay, total = tmp_path / "hr/pay.csv", {"sql": "SELECT SUM(pay) FROM hr_pay"}
    use("read_file", path="hr/pay.csv")
    pay.write_text("name,pay\nOda,5\n")
    assert use("query_database", **total).data["rows"] == [[5]]
    pay.write_text(f'name,pay\n"{KEY}",5\n')
    assert "hidden" in use("query_database", **total).text
    pay.rename(tmp_path / "private")
    pay.symlink_to(tmp_path / "private")
    assert "hidden" in use("query_database", **total).text


def test_many_files_with_like_names_each_get_a_table(tmp_path, use):
    for n in range(1, 13):
        (tmp_path / f"m{'-' * n}1.csv").write_text(f"a,n\nx,{n}\n")
        use("read_file", path=f"m{'-' * n}1.csv")
    tables = " UNION ALL SELECT n FROM ".join(["m_1", *(f"m_1_{n}" for n in range(2, 13))])
    assert use("query_database", sql=f"SELECT SUM(n) FROM (SELECT n FROM {tables})").data[
        "rows"
    ] == [[78]]


def test_an_added_folder_is_listed_searched_and_queried(tmp_path, tmp_path_factory):
    (other := tmp_path_factory.mktemp("added") / "a.csv").write_text("toy,n\nkite,2\n")
    read, listing, search, *_ = file_and_data_tools(tmp_path, full=True, extra=[other.parent])
    assert listing.run({"path": f"{other.parent}/*.csv"}).text == str(other)
    assert search.run({"pattern": "kite", "path": str(other.parent)}).text == f"{other}:2: kite,2"
    assert "\nadded0_a(toy TEXT, n INTEGER), 1 rows" in read.run({"path": str(other)}).text


def test_a_csv_file_that_is_not_read_whole_can_be_queried(use, monkeypatch):
    monkeypatch.setattr(menu, "_LARGE_TABLE", 10)
    text = use("read_file", path="hr/pay.csv").text
    assert "hr_pay(name TEXT, pay INTEGER), 2 rows" in text and "start of a large file" in text
    listed = use("query_database", sql="SELECT name FROM sqlite_master")
    assert "So far there are: hr_pay" in listed.to_message()


@pytest.mark.parametrize(
    "config",
    [
        {"mode": "read-only"},
        {"mode": "auto", "deny": ["write_file(out/*)"]},
        {"mode": "auto", "deny": ["zone:data"]},
        {"mode": "auto", "ask": ["query_database"]},
    ],
    ids=str,
)
async def test_saving_is_bound_by_the_rules_for_writing_and_querying(tmp_path, tools, config):
    agent, backend = scripted([SAVE, "ok"], tools, **config)
    await agent.session().send("save")
    assert results(backend)[0]["error"]["code"] == "permission_denied"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", ["../a.csv", "private/a.csv", "kept/a.csv", "a.py", "mine.xlsx"])
def test_saving_is_refused_where_it_would_do_harm(tmp_path, use, path):
    (tmp_path / "mine.xlsx").write_bytes(b"PK")
    assert not use("save_query", path=path, sql="SELECT 1").ok
    assert (tmp_path / "mine.xlsx").read_bytes() == b"PK"


def test_a_saved_result_is_whole_and_its_text_stays_text(tmp_path, use):
    sql = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 150) "
        "SELECT i, '=1+1', '007', '<华东>', NULL, -1.5, 12345678901234567 FROM n"
    )
    assert use("save_query", path="a.xlsx", sql="SELECT 1").ok
    assert "150 rows" in use("save_query", path="a.xlsx", sql=sql).text
    last = openpyxl.load_workbook(tmp_path / "a.xlsx").active[151]
    values = [150, "=1+1", "007", "<华东>", None, -1.5, "12345678901234567"]
    assert ([cell.value for cell in last], last[1].data_type) == (values, "s")
    assert ".xlsx keeps them" in use("save_query", path="a.csv", sql=sql).text
    assert "\n150,'=1+1,007,<华东>,,-1.5," in (tmp_path / "a.csv").read_text("utf-8")
