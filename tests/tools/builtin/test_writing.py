import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.contracts.tools import ToolError
from minimal_agents.tools import ToolRegistry
from minimal_agents.tools.builtin import file_tools
from minimal_agents.tools.builtin.files import disk
from minimal_agents.tools.builtin.files.disk import diff, edited
from minimal_agents.tools.builtin.files.workspace import Workspace
from minimal_agents.tools.direct import DirectContext
from tests.support.scripts import call, results, scripted

KEY = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64


@pytest.fixture
def tools(tmp_path):
    return ToolRegistry(file_tools(tmp_path, read_only=["agent/tools"]))


@pytest.fixture
def edit(tools):
    return lambda old, new: tools.execute_tool("edit_file", {"path": "a", "old": old, "new": new})


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("本月的订单", e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030")]
    + [("Müller", "cp1252")],
)
def test_an_edit_keeps_encoding_line_ends_and_mode(tmp_path, edit, text, encoding):
    file = tmp_path / "a"
    file.write_bytes(f"{text}\r\none\r\ntwo\nthree".encode(encoding))
    file.chmod(0o750)
    assert edit("one\ntwo\nthree", f"1\ntwo\n{text}").ok
    assert file.read_bytes() == f"{text}\r\n1\r\ntwo\n{text}".encode(encoding)
    assert file.stat().st_mode & 0o777 == 0o750


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("a\r\n订\ufeff"), st.text("a\r\n订"), st.sampled_from(["utf-8", "utf-16-le"]))
def test_an_edit_touches_no_other_byte(head, tail, encoding):
    raw = f"{head}old{tail}".encode(encoding)
    assert edited(raw, encoding, "old", "x") == f"{head}x{tail}".encode(encoding)
    assert edited(raw, encoding, None, f"{head}old{tail}".removeprefix("\ufeff")) == raw


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-32-be", "utf-32-le", "gb18030"])
def test_an_edit_keeps_the_byte_order_mark(tmp_path, edit, encoding):
    (tmp_path / "a").write_bytes("\ufeff本月的订单 one".encode(encoding))
    assert edit("one", "two").ok
    assert (tmp_path / "a").read_bytes() == "\ufeff本月的订单 two".encode(encoding)


@pytest.mark.parametrize("saved", ["cp1250", "koi8-r", "euc_jp", "gb18030", "cp932", "utf-8"])
@pytest.mark.parametrize("given", ["", "utf-8", "cp1252", "gbk", "big5", "cp932", "utf-8-sig"])
def test_a_wrong_encoding_never_changes_other_bytes(tmp_path, tools, saved, given):
    raw = "Łódź Привет 纊 日本 €\r\n1 one\n".encode(saved, "ignore") + b"\x81\x90 \xed\x40"
    (tmp_path / "a").write_bytes(raw)
    arguments = {"path": "a", "old": "one", "new": "two", "encoding": given}
    response = tools.execute_tool("edit_file", arguments)
    assert response.ok or given not in ("utf-8", "cp1252")
    assert (tmp_path / "a").read_bytes() == (raw.replace(b"one", b"two") if response.ok else raw)


def test_a_given_encoding_is_used_for_writing_and_for_the_preview(tmp_path, tools):
    arguments = {"path": "a", "content": "Łódź\n", "encoding": "cp1250"}
    assert tools.execute_tool("write_file", arguments).text == "Created a.\n[Encoding: cp1250]"
    arguments = {"path": "a", "old": "Łódź", "new": "Żory", "encoding": "cp1250"}
    assert "-Łódź\n+Żory" in tools.get_tool("edit_file").preview_call(arguments, DirectContext())
    assert tools.execute_tool("edit_file", arguments).ok
    assert (tmp_path / "a").read_bytes() == "Żory\n".encode("cp1250")


def test_an_ascii_file_is_edited_as_utf8(tmp_path, edit):
    (tmp_path / "a").write_text("one")
    assert edit("one", "订单").text == "Changed a."
    assert (tmp_path / "a").read_bytes() == "订单".encode()


def test_a_call_without_an_encoding_means_what_stored_logs_say(tools):
    arguments = {"path": "a", "content": "x"}
    assert tools.get_tool("write_file").meaning_of(arguments) == arguments


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("x", "y", "lines 2 and 3"),
        ("Muller", "", "Müller"),
        ("", "y", "empty"),
        ("M", "订", "1252"),
    ],
)
def test_an_edit_that_cannot_work_changes_nothing(tmp_path, edit, old, new, why):
    (tmp_path / "a").write_bytes(raw := "Müller\nx\nx\n".encode("cp1252"))
    assert why in edit(old, new).to_message()
    assert (tmp_path / "a").read_bytes() == raw


def test_a_file_changed_since_it_was_read_must_be_read_again(tmp_path, tools, edit):
    (tmp_path / "a").write_text("one")
    tools.execute_tool("read_file", {"path": "./a"})
    (tmp_path / "a").write_text("one more")
    assert not edit("one", "two").ok
    tools.execute_tool("read_file", {"path": "a"})
    assert edit("one", "two").ok
    assert edit("two", "three").ok


def test_a_file_changed_since_the_preview_is_not_overwritten(tmp_path, tools):
    write, context = tools.get_tool("write_file"), DirectContext()
    arguments = {"path": "a", "content": "new\n"}
    assert write.preview_call(arguments, context).endswith("+new\n")
    (tmp_path / "a").write_text("mine")
    assert not asyncio.run(write.execute_call(arguments, context)).ok
    assert (tmp_path / "a").read_text() == "mine"


@pytest.mark.parametrize(
    "proposed",
    [
        call("write_file", path="shown/a", content="new"),
        call("edit_file", path="shown/a", old="same", new="new"),
        call("read_file", path="shown/a"),
    ],
)
@pytest.mark.parametrize("change", ["file", "folder", "repointed", "workspace"])
async def test_an_approval_covers_only_the_target_that_was_shown(tmp_path, proposed, change):
    root = tmp_path / "work"
    for name in ("work/first/a", "work/other/a", "elsewhere/shown/a"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("same")
    if change == "repointed":
        (root / "shown").symlink_to("first")
    else:
        (root / "first").rename(root / "shown")

    def opened(root, replies):
        config = {"store": tmp_path / "s.db", "ask": ["read_file(shown/*)", "read_file(first/*)"]}
        agent, backend = scripted(replies, file_tools(root), **config)
        return agent.session("s"), backend

    seen = call("read_file", path="other/a")
    assert (await opened(root, [seen, proposed])[0].send("Go")).status == "waiting"
    if change == "file":
        (root / "shown/a").unlink()
        (root / "shown/a").symlink_to("../other/a")
    elif change == "workspace":
        root = tmp_path / "elsewhere"
    else:
        (root / "shown").rename(root / "moved")
        (root / "shown").symlink_to("other")
    session, backend = opened(root, ["Done."])
    await session.approve()
    assert "another place than the one that was shown" in results(backend)[-1]["text"]
    assert (root / "shown/a").read_text() == "same"


async def test_a_new_approval_covers_the_new_target(tmp_path):
    write = call("write_file", path="a", content="new")
    look = call("read_file", path="a")
    session = scripted([write, look, write, "Done."], file_tools(tmp_path))[0].session()
    await session.send("Go")
    (tmp_path / "b").write_text("old")
    (tmp_path / "a").symlink_to("b")
    assert "+++ b" in (await session.approve()).pending[0].preview
    assert (tmp_path / "b").read_text() == "old"
    await session.approve()
    assert (tmp_path / "b").read_text() == "new"


def test_a_diff_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(disk, "_DIFF_SECONDS", -1)
    assert diff("a", b"x\n", b"y\n").endswith("too many to compare]\n")


@pytest.mark.parametrize(
    ("name", "arguments", "why"),
    [
        ("read_file", {"path": "a"}, "limit of 2,000,000"),
        ("write_file", {"path": "a", "content": ""}, "limit of 2,000,000"),
        ("list_files", {"path": "*a" * 7}, "6 wildcards"),
        ("search", {"pattern": "(?x)((a{ 300}){ 300}){#\n300}"}, "at most 100000"),
        ("search", {"pattern": "(?R)"}, "no recursion"),
    ],
)
def test_work_past_a_limit_is_refused(tmp_path, tools, name, arguments, why):
    (tmp_path / "a").write_text("\n" * 2_000_001)
    assert why in tools.execute_tool(name, arguments).text


def test_a_diff_numbers_its_lines_from_the_top_of_the_file():
    raw = "".join(f"{n}\n" for n in range(1, 100)).encode()
    assert "@@ -47,7 +47,7 @@" in diff("a", raw, raw.replace(b"50", b"x"))


@pytest.mark.parametrize(
    "path", [".git", "sub/.GIT/hooks/x", "agent/tools/x.py", "link/x.py", ".env", "../x"]
)
def test_protected_paths_cannot_be_written(tmp_path, tools, path):
    (tmp_path / "link").symlink_to("agent/tools")
    response = tools.execute_tool("write_file", {"path": path, "content": "x"})
    assert "permission_denied" in response.to_message()
    assert not (tmp_path / path).exists()


def test_rules_see_one_spelling_of_a_path(tmp_path, tools):
    (tmp_path / "link").symlink_to("src")
    for name, more in (("read_file", {}), ("write_file", {"content": ""})):
        for path in ("./src/a", "link/a", "x/../src/a", str(tmp_path / "src/a")):
            assert tools.get_tool(name).meaning_of({"path": path, **more})["path"] == "src/a"


def test_protected_paths_are_found_under_ignored_folders(tmp_path):
    files = {".gitignore": "out/", "out/.env": "", "out/notes": KEY, "out/.git/config": "", "c": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    hidden, read_only = Workspace(tmp_path, read_only=["c", "missing"]).protected()
    assert hidden == [tmp_path / "out" / name for name in (".env", ".git/config", "notes")]
    assert read_only == [tmp_path / "c", tmp_path / "out/.git"]


def test_a_crashed_edit_is_recognised_and_not_made_twice(tmp_path, tools):
    (tmp_path / "a").write_text("one")
    tool, context = tools.get_tool("edit_file"), DirectContext()
    context.session, arguments = "s", {"path": "a", "old": "one", "new": "one one"}
    assert asyncio.run(tool.reconcile_call(arguments, context)) is None
    asyncio.run(tool.execute_call(arguments, context))
    assert asyncio.run(tool.reconcile_call(arguments, context)).text == "Changed a."
    (tmp_path / "a").write_text("mine")
    with pytest.raises(ToolError, match="Something else"):
        asyncio.run(tool.reconcile_call(arguments, context))
