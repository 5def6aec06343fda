import datetime
import zipfile

import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.tools.builtin import database_tool
from tests.support.documents import rewrite, workbook

DAY = datetime.date(2024, 3, 1)


def _adjust(book):
    for span in ("A1:E1", "A4:A5", "B4:C4", "D4:E4", "A6:A7"):
        book["Report"].merge_cells(span)
    for row in book["Values"].iter_rows(min_row=2):
        row[0].number_format, row[3].number_format = "00000", "0.0%"
    book["Values"].row_dimensions[3].hidden = True
    book["Words"].merge_cells("B3:C3")
    book["Secret"].sheet_state = "hidden"


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    path = workbook(
        tmp_path_factory.mktemp("books") / "shop.xlsx",
        _adjust,
        Empty=[],
        Report=[
            ["2024 年销售报表"],
            [],
            [None, None, None, None, "单位：元"],
            ["地区", "Q1", None, "Q2", None],
            [None, "件", "额", "件", "额"],
            ["华东", 1, 1.125, 2, 20],
            [None, 3, 30, 4, 40],
            ["华东小计", 4, 31.125, 6, 60],
            ["华北", 5, 50, 6, 60],
            ["合计", "=B8+B9", 81.125, 12, 120],
            [],
            ["制表：Oda"],
        ],
        Values=[
            ["zip", "code", "day", "share", "paid", "price"],
            [123, "007", DAY, 0.15, True, 0.1 + 0.2],
            [45678, "010", datetime.datetime(2024, 3, 2, 9, 5), 1, False, "#DIV/0!"],
        ],
        Formulas=[["item", "n", "twice"], ["a", 1, "=B2*2"], ["b", 2, 4], ["Total", "=B2+B3"]],
        Words=[["name", "city", "team"], [*"abc"], ["d", "away"], [*"ghi"], ["West"], [*"jkl"]],
        Months=[["account", DAY], [6222021234567890123, 1]],
        Secret=[["a", "b"], ["x", 1]],
    )
    return database_tool(path)


def select(tool, table):
    data = tool.run({"sql": f"SELECT * FROM {table}"}).data
    return data["columns"], data["rows"], " ".join(data.get("file_notes", ()))


def test_titles_merged_cells_and_totals_leave_a_plain_table(tool):
    columns, rows, notes = select(tool, "Report")
    assert columns == ["地区", "Q1 件", "Q1 额", "Q2 件", "Q2 额"]
    assert rows == [["华东", 1, 1.125, 2, 20], ["华东", 3, 30, 4, 40], ["华北", 5, 50, 6, 60]]
    assert "footnotes (5): row 1 '2024 年销售报表'" in notes


def test_codes_dates_percentages_and_errors_keep_their_meaning(tool):
    _, rows, notes = select(tool, '"Values"')
    assert rows == [
        ["00123", "007", "2024-03-01", 0.15, "TRUE", 0.3],
        ["45678", "010", "2024-03-02 09:05:00", 1, "FALSE", None],
    ]
    for note in ("0.15 is 15%", "NULL for #DIV/0!", "Hidden or filtered rows (1)"):
        assert note in notes


def test_a_formula_that_was_never_calculated_is_null_with_a_note(tool):
    _, rows, notes = select(tool, "Formulas")
    assert rows == [["a", 1, None], ["b", 2, 4]]
    assert "never calculated (2)" in notes


def test_a_merged_cell_in_a_record_makes_no_header_and_a_heading_gets_a_note(tool):
    _, rows, notes = select(tool, "Words")
    assert [row[0] for row in rows] == ["a", "d", "g", "West", "j"]
    assert "perhaps headings or remarks (1): row 5 'West'" in notes


def test_a_date_can_be_a_header_and_a_long_number_gets_a_note(tool):
    columns, rows, notes = select(tool, "Months")
    assert (columns, rows) == (["account", "2024-03-01"], [["6222021234567890000", 1]])
    assert "may have lost their last digits" in notes


def test_text_with_tabs_that_is_named_xls_is_read(tmp_path):
    (tmp_path / "a.xls").write_text("item\tn\nx\t1\n")
    assert select(database_tool(tmp_path / "a.xls"), "a")[1] == [["x", 1]]


def test_a_hidden_sheet_has_a_note_and_an_empty_one_has_no_table(tool):
    assert "sheet is hidden" in select(tool, "Secret")[2]
    assert "Empty" not in tool.description


def test_stored_results_are_used_unless_they_are_placeholders(tmp_path):
    rows = [["item", "twice"], ["a", "=1*2"]]
    for stored in (b"0", b"2"):
        path = workbook(tmp_path / f"with{stored.decode()}.xlsx", Sheet1=rows)
        fill = lambda xml, v=stored: xml.replace(b"<v></v>", b"<v>" + v + b"</v>")  # noqa: E731
        rewrite(path, "xl/worksheets/sheet1.xml", fill)
    tool = database_tool(*tmp_path.glob("*.xlsx"))
    assert select(tool, "with2")[1:] == ([["a", 2]], "")
    assert select(tool, "with0")[1] == [["a", None]]


def _bomb(path):
    workbook(path, Sheet1=[["a"]])
    with zipfile.ZipFile(path, "a") as package:
        package.writestr("xl/more.xml", "")
        package.getinfo("xl/more.xml").file_size = 2**31 - 2


def _far_corner(path):
    workbook(path, lambda book: book["Sheet1"].cell(3_000, 16_000, 1), Sheet1=[["a"]])


def _encrypted(path):
    path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600) + "EncryptedPackage".encode("utf-16-le"))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_bomb, "unpacks to over 1 GiB"),
        (_far_corner, "spans over 30,000,000 cells"),
        (_encrypted, "it is encrypted"),
        (lambda path: path.write_bytes(workbook(path, A=[[1]]).read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(b""), "it is empty"),
    ],
)
def test_a_workbook_that_cannot_be_read_gets_a_sentence(tmp_path, make, cause):
    make(tmp_path / "a.xlsx")
    with pytest.raises(ConfigError, match=f"a.xlsx cannot be read as a table: .*{cause}"):
        database_tool(tmp_path / "a.xlsx")
