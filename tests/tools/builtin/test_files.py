import os

import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.tools import ToolRegistry
from minimal_agents.tools.builtin import file_tools
from minimal_agents.tools.builtin.files import matching


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def call(root):
    registry = ToolRegistry(file_tools(root, hidden=["private/", root / "state"]))
    return lambda name, **arguments: registry.execute_tool(name, arguments)


def write(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("line", "encoding", "named"),
    [
        *[("订单 total", e, "") for e in ("utf-8", "utf-8-sig")],
        *[("订单 total", e, e) for e in ("utf-16", "utf-16-be")],
        ("本月的订单 total", "gbk", "gb18030"),
        ("a,是", "gbk", "gb18030"),
        ("skill_keywords: 计算 and many more plain words", "gbk", "gb18030"),
        *[(line, "cp1252", "cp1252") for line in ("Müller", "informação", "Größe")],
    ],
)
def test_text_reads_alike_however_it_was_saved(root, call, line, encoding, named):
    write(root, {"a.txt": f"first\r\n{line}\r\n".encode(encoding)})
    notice = named and f"\n[Encoding: {named}]"
    assert call("read_file", path="a.txt").text == f"first\n{line}{notice}"
    notice = named and f"\n[Encoding of a.txt: {named}]"
    assert call("search", pattern=line + "$").text == f"a.txt:2: {line}{notice}"


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("订单 total", "gb18030"), ("“café” – 5 €", "cp1252"), ("Łódź", "cp1250")],
)
def test_a_given_encoding_overrides_the_guess(root, call, line, encoding):
    write(root, {"a.txt": line.encode(encoding)})
    text = call("read_file", path="a.txt", encoding=encoding).text
    assert text == f"{line}\n[Encoding: {encoding}]"
    assert call("search", pattern=line, encoding=encoding).text.startswith(f"a.txt:1: {line}\n")


@pytest.mark.parametrize("encoding", ["klingon", "hex", "a\0"])
def test_an_unknown_encoding_is_refused(root, call, encoding):
    write(root, {"a.txt": "text"})
    assert "not an encoding" in call("read_file", path="a.txt", encoding=encoding).text
    assert "not an encoding" in call("search", pattern="text", encoding=encoding).text


def test_a_private_key_stays_hidden_in_any_encoding(root, call):
    write(root, {"a.txt": "-----BEGIN PRIVATE KEY-----\n" + "A" * 64})
    assert "hidden" in call("read_file", path="a.txt", encoding="utf-16").text


def test_the_end_of_a_long_file_counts_for_its_encoding(root, call):
    write(root, {"a.txt": "plain\n" * 100_000 + "Größe"})
    assert call("read_file", path="a.txt", start_line=-1).text.startswith("Größe\n")


@pytest.mark.parametrize("text", ["BMI,age", "\x1b[31mred\x1b[0m"])
def test_plain_text_is_not_taken_for_binary(root, call, text):
    write(root, {"a.txt": text})
    assert call("read_file", path="a.txt").text == text


def test_a_stray_zero_byte_or_no_break_space_does_not_hide_text(root, call):
    write(root, {"a.txt": "Ferry notes, for the pier. " * 5 + "\nopens\xa0at nine\0\n"})
    assert call("search", pattern="opens at").text == "a.txt:2: opens at nine"


def test_a_long_file_is_read_in_pages(root, call):
    write(root, {"a.txt": "".join(f"line {n}\n" for n in range(1, 5001))})
    *lines, note = call("read_file", path="a.txt").text.split("\n")
    assert note == f"[Lines 1-{len(lines)} of 5000. Next: start_line={len(lines) + 1}]"
    assert call("read_file", path="a.txt", start_line=7, end_line=8).text.startswith(
        "line 7\nline 8\n["
    )
    assert call("read_file", path="a.txt", start_line=-1).text.startswith("line 5000\n")
    assert "1 to 5000" in call("read_file", path="a.txt", start_line=5001).text


def test_what_is_not_text_is_named(root, call):
    write(root, {"a.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1", "big": "", "d/x": ""})
    os.truncate(root / "big", 2**26)
    os.mkfifo(root / "pipe")
    for path, words in {"a.png": "binary", "big": "limit", "pipe": "pipe", "d": "folder"}.items():
        assert words in call("read_file", path=path).text
    assert call("search", pattern="PNG").text.startswith("No matches.\n[1 too large")


def test_a_missing_file_lists_near_matches(root, call):
    write(root, {"docs/report.md": "", "other.py": ""})
    info = call("read_file", path="reprot.md").error_info
    assert (info["code"], info["suggestion"]) == ("not_found", "Near matches: docs/report.md")


def test_nothing_outside_or_secret_is_reached(root, call):
    key = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64 + "\nsecret"
    secrets = ["../out/a", ".env", "app/.ENV.local", "id_rsa", "x/private/a", "state/log.db"]
    write(root, dict.fromkeys(secrets, "secret") | {"key.txt": key, ".env.example": "A="})
    links = {"out": "../out", "leak": "../out/a", "alias": ".env", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    outside = str(root.parent / "out/a")
    for path in [*secrets, outside, "out/a", "leak", "alias", "key.txt", "loop/../leak"]:
        assert call("read_file", path=path).error_info["code"] == "permission_denied", path
    for path in ("..", "out", "state", "../*"):
        assert call("list_files", path=path).error_info["code"] == "permission_denied", path
    assert call("search", pattern="secret").text.startswith("No matches.")
    assert call("list_files").text.split() == [".env.example", "app/", "key.txt", "loop", "x/"]


def test_gitignore_is_honoured_at_every_level(root, call):
    names = ["a.log", "a.pyc", "build/x", "top", "src/top", "src/keep.log", "src/b.log", ".git/x"]
    write(root, dict.fromkeys(names, "hit"))
    write(root, {".gitignore": "\ufeff*.log\r\n*.py[co]\r\nbuild/\r\n/top\r\n!\r\n"})
    write(root, {"src/.gitignore": "!keep.log"})
    assert call("search", pattern="hit").text == "src/keep.log:1: hit\nsrc/top:1: hit"
    assert call("list_files", path="src").text == "src/.gitignore\nsrc/keep.log\nsrc/top"
    assert call("list_files", path="*.log").text == "src/keep.log"
    assert call("read_file", path="a.log").text == "hit"


def test_search_takes_a_regex_or_plain_text(root, call):
    write(root, {"a.py": "x = 1\nTotal(a[0])\n" + "y" * 900 + "needle"})
    for pattern in (r"^total\(", "total(", "a[0]"):
        assert call("search", pattern=pattern).text == "a.py:2: Total(a[0])"
    assert call("search", pattern="needle").text == "a.py:3: ..." + "y" * 50 + "needle"


def test_long_listings_say_that_there_is_more(root, call):
    write(root, {f"f{n}": "hit" for n in range(201)})
    assert "There are more" in call("list_files").text
    assert call("search", pattern="hit").text.count("\n") == 50


def test_a_catastrophic_pattern_is_stopped(root, call, monkeypatch):
    monkeypatch.setattr(matching, "_SECONDS_PER_FILE", 0.05)
    write(root, {"a": "a" * 80 + "!"})
    assert call("search", pattern="(a|aa)+$").error_info["code"] == "timeout"
    assert call("search", pattern="(a{9999}){9999}").error_info["code"] == "invalid_input"


@pytest.mark.parametrize(("more", "found"), [("", ["a.py"]), ("*", ["a.py", "b.log", "out/c"])])
def test_a_subfolder_follows_the_ignores_of_a_repository_that_tracks_it(root, call, more, found):
    write(root.parent, {".git/HEAD": "", ".gitignore": f"*.log\n/work/out/\n{more}"})
    write(root, dict.fromkeys(["a.py", "b.log", "out/c"], "kite"))
    assert call("list_files", path=".").text.split() == found


def test_our_own_state_is_hidden_unasked_and_is_no_workspace(root, monkeypatch):
    monkeypatch.setenv("MINIMAL_AGENTS_HOME", str(root / "ours"))
    write(root, {"ours/log": "kite"})
    execute = ToolRegistry(file_tools(root)).execute_tool
    assert "hidden" in execute("read_file", {"path": "ours/log"}).text
    assert "hidden" in execute("write_file", {"path": "ours/snapshots/k", "content": ""}).text
    with pytest.raises(ConfigError, match="MINIMAL_AGENTS_HOME"):
        file_tools(root / "ours")


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("**/*.{ts,tsx}", ["app/[id]/page.tsx", "app/d/other.tsx", "lib/api.ts"]),
        ("{lib,app/{d,e}}/*.ts{,x}", ["app/d/other.tsx", "lib/api.ts"]),
        ("app/[id]/*.tsx", ["app/[id]/page.tsx"]),
        ("**/[id]/page.[jt]sx", ["app/[id]/page.tsx"]),
        ("app/*/[[...slug]].js", ["app/d/[[...slug]].js"]),
        ("app/[a-d]/*.tsx", ["app/d/other.tsx"]),
        (r"app/\[id\]/*.tsx", ["app/[id]/page.tsx"]),
        (r"app\[id]\*.tsx", ["app/[id]/page.tsx"]),
        ("app/[[]id]/*.tsx", ["app/[id]/page.tsx"]),
        ("app/**.tsx", ["app/[id]/page.tsx", "app/d/other.tsx"]),
        ("./*[ft][ts]", ["#draft"]),
        ("*[ft][ts]", ["#draft", "lib/api.ts"]),
        ("#*", ["#draft"]),
        ("build/*.js", ["build/out.js"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_glob_finds_what_it_means(root, call, glob, found):
    names = ["app/[id]/page.tsx", "app/d/other.tsx", "app/d/[[...slug]].js", "lib/api.ts", "#draft"]
    write(root, dict.fromkeys([*names, "build/out.js"], "hit") | {".gitignore": "build/"})
    assert call("list_files", path=glob).text.split() == found
    assert call("search", pattern="hit", path=glob).text.count(":1: hit") == len(found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["[id=integer]", "post-[id]", "[from]-[to]", "[[lang]]"])
def test_a_route_in_a_glob_matches_itself(root, call, name):
    write(root, {f"routes/{name}/page.ts": ""})
    assert call("list_files", path=f"**/{name}/*.ts").text == f"routes/{name}/page.ts"


@pytest.mark.parametrize(
    "glob",
    [
        *["app/[id]/*.tsx", "app/[id]/**", "*.{ts,TSX}", "**/[id]", "./app/*/*.tsx"],
        *["ROOT/app/[id]/*", "{app,lib}/", r"app/\[id\]/*.[jt]sx"],
    ],
)
def test_a_glob_hides_and_locks_what_it_means(root, glob):
    page, globs = "app/[id]/page.tsx", [glob.replace("ROOT", str(root))]
    write(root, {page: "secret", "notes.md": "open"})
    hiding = ToolRegistry(file_tools(root, hidden=globs)).execute_tool
    assert "is hidden" in hiding("read_file", {"path": page}).text
    assert hiding("search", {"pattern": "secret|open"}).text == "notes.md:1: open"
    locking = ToolRegistry(file_tools(root, read_only=globs)).execute_tool
    for path in (page, "app/[id]/new.tsx"):
        assert "is read-only" in locking("write_file", {"path": path, "content": ""}).text
    assert "Created" in locking("write_file", {"path": "new.md", "content": ""}).text


def test_an_exception_with_braces_reveals_no_secret(root):
    write(root, {"a.key": "secret", "a.ts": "", "keep.ts": ""})
    tools = ToolRegistry(file_tools(root, hidden=["*.{ts,tsx}", "!keep.ts", "!*.{key,pem}"]))
    assert tools.execute_tool("list_files", {"path": "."}).text == "keep.ts"


@pytest.mark.parametrize("option", ["hidden", "read_only"])
@pytest.mark.parametrize("glob", ["*.@(ts|js)", "*.ts,*.js", "{a,b}" * 7])
def test_a_guard_that_is_not_understood_is_named(root, option, glob):
    with pytest.warns(UserWarning, match="may protect nothing") as caught:
        file_tools(root, **{option: [glob]})
    assert f"{option} {glob}" in str(caught[0].message)


def test_a_search_reads_the_folders_that_a_glob_matches(root, call):
    write(root, dict.fromkeys(["a/deep/x", "b/y", "c/z"], "hit"))
    assert call("search", pattern="hit", path="{a,b}").text == "b/y:1: hit\na/deep/x:1: hit"
    assert call("search", pattern="hit", path="a/{../c,none}/*").text == "No matches."


@pytest.mark.parametrize("glob", ["*.@(ts|js)", "!*.js", "*.ts,*.js", "{a,b}" * 30])
def test_a_glob_that_is_not_understood_is_refused(root, call, glob):
    write(root, {"a.ts": ""})
    assert call("list_files", path=glob).error_info["code"] == "invalid_input"


def test_finding_nothing_names_what_was_skipped_but_no_secret(root, call):
    write(root, {".gitignore": "*.log\n.env", "logs/app.log": "ERROR", "logs/.env": "ERROR"})
    note = "[1 skipped because of .gitignore, unless given as path: logs/app.log]"
    for path in ("", "logs", "*.log"):
        assert call("search", pattern="ERROR", path=path).text == f"No matches.\n{note}"
    assert call("list_files", path="logs").text == f"No files.\n{note}"
    assert call("list_files", path="*.py").text == "No files."
    assert call("search", pattern="ERROR", path="logs/app.log").text == "logs/app.log:1: ERROR"
    write(root, {"a.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1"})
    assert "[1 not text, so not searched: a.png]" in call("search", pattern="IHDR").text


@pytest.mark.parametrize(
    ("on_disk", "typed"),
    [
        ("9.41\u202fAM.txt", "9.41 AM.txt"),
        ("Oda\u2019s/cafe\u0301.txt", "Oda's/caf\xe9.txt"),
        ("a - b.txt", "a\xa0\u2013 b.txt"),
    ],
)
def test_a_name_opens_as_people_type_it(root, call, on_disk, typed):
    write(root, {on_disk: "old"})
    assert call("read_file", path=typed).text == "old"
    assert call("edit_file", path=typed, old="old", new="new").ok
    assert (root / on_disk).read_text() == "new"
    assert file_tools(root)[0].meaning_of({"path": typed})["path"] == on_disk


def test_a_lookalike_name_is_not_guessed_and_opens_no_secret(root, call):
    write(root, {"a\u202fb": "", "a\xa0b": "", ".env": "secret"})
    assert "a\\u202fb" in call("read_file", path="a b").error_info["suggestion"]
    assert call("read_file", path=".e\u200bnv").error_info["code"] == "permission_denied"
