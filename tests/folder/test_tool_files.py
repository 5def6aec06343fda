from minimal_agents.folder import AgentFolder


def scan(folder, **files):
    (folder / "tools").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / "tools" / f"{name}.py").write_text(text)
    return AgentFolder(folder).scan_tools()


def test_tool_files_that_import_each_other_share_one_module(tmp_path):
    box = scan(
        tmp_path,
        add="from .cart import ITEMS\ndef add(): ITEMS.append(1)\nTOOLS = [add]",
        cart="ITEMS = []\ndef count(): return len(ITEMS)\nTOOLS = [count]",
    )
    box.execute_tool("add", {})
    assert box.execute_tool("count", {}).text == "1"


def test_a_file_that_imports_a_broken_one_is_reported_until_that_is_mended(tmp_path):
    box = scan(tmp_path, a="1 / 0", b="from .a import *\nTOOLS = []")
    assert [fault.name for fault in box.errors] == ["a", "b"]
    assert scan(tmp_path, a="TOOLS = []").errors == []
