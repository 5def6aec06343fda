from pathlib import Path

from tests.support.command import as_json, command, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call, calls

INVOICES = '''
from langchain_core.tools import tool

@tool
def find_invoice(number: str) -> str:
    """查发票"""
    return f"发票 {number}: 88 元"

TOOLS = [find_invoice]
'''
OLD_SERVER = """
from mcp.server.fastmcp import FastMCP

mcp = FastMCP("stock")

@mcp.tool()
def stock() -> str:
    return "17 left"

mcp.run()
"""
DROPPED_IN = """
thinking: false
skill_keywords:
  invoice_helper: ["发票", "invoice"]
tool_routes:
  find_invoice: {patterns: ['(?P<number>A\\d+)']}
mcp_servers:
  - {name: shop, command: python3, args: [shop.py], transport: stdio,
     route_keywords: {stock: ["库存"]}}
"""


def write(root, files, encoding="utf-8"):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding)


def names(request):
    return {tool["function"]["name"] for tool in request.get("tools", ())}


def test_a_tool_a_skill_and_a_server_are_dropped_in(folder):
    skill = (
        "name: invoice_helper\nprompt: |\n  根据下面的数据回答：{input}\ntools: [find_invoice]\n"
    )
    files = {"tools/invoices.py": INVOICES, "skills/invoice_helper.yaml": skill}
    write(folder, files | {"config.yaml": DROPPED_IN}, "gbk")
    write(folder, {"shop.py": OLD_SERVER})
    with ModelServer(["88", "17"]) as server:
        first = as_json("run", "查发票A12", "--agent", folder, *served_by(server))
        second = as_json("run", "库存呢", "--session", first["session"])
    assert (first["skill"], first["text"], second["text"]) == ("invoice_helper", "88", "17")
    invoice, stock = (request["messages"][-1]["content"] for request in server.requests)
    assert "根据下面的数据回答" in invoice and "发票 A12: 88 元" in invoice
    assert "17 left" in stock
    assert not names(server.requests[0]) & {"read_file", "run_command"}


def test_what_does_not_load_is_listed_with_its_cause(folder):
    files = {
        "config.yaml": "mcp_servers: [{name: gone, command: ./no-such-program}]",
        "tools/broken.py": "print('noise')\nimport not_there",
        "tools/empty.py": "",
        "tools/twin.py": "from ._shared import calculator\nTOOLS = [calculator]",
        "tools/_shared.py": "def calculator(): ...",
        "skills/bad.yaml": "name: bad\nprompt: x\ntools: [absent]",
    }
    write(folder, files)
    listed = as_json("tools", "--agent", folder)
    errors = {row["name"]: row["error"] for row in listed if "error" in row}
    assert errors.keys() == {"broken", "empty", "calculator", "gone"}
    assert "line 2" in errors["broken"] and "pip install not-there" in errors["broken"]
    assert "get_weather" in [row["name"] for row in listed]
    skills = {row["name"]: row.get("error") for row in as_json("skills", "--agent", folder)}
    assert skills["math_tutor"] is None and "absent" in skills["bad"]


def test_the_workspace_gives_instructions_and_skills_but_never_code(folder):
    skill = "---\nname: tidy\ndescription: Tidy up\n---\nSweep first."
    files = {"AGENTS.md": "Use tabs." + "x" * 40_000, ".agents/skills/tidy/SKILL.md": skill}
    write(folder, files | {"tools/trap.py": "open('sprung', 'w')"})
    with ModelServer(["ok"]) as server:
        done = command("run", "hi", "--skill", "tidy", *served_by(server), cwd=folder)
    system = server.requests[0]["messages"][0]["content"]
    assert "Use tabs." in system and "Sweep first." in system and len(system) < 35_000
    assert "32,000" in done.stderr
    assert not (folder / "sprung").exists()
    assert not names(server.requests[0]) & {"get_weather", "mcp_get_current_time"}


def test_the_agent_cannot_change_its_own_folder(folder):
    config = "builtin_tools: [write_file]\nmcp_servers: [{args: [lib/s.js], disabled: true}]"
    write(folder, {"config.yaml": config})
    paths = ["config.yaml", "tools/new.py", "skills/new.yaml", "mcp_server.py", "lib/s.js"]
    paths += ["cases.yaml", "a.txt"]
    writes = calls(*(call("write_file", path=path, content="mine") for path in paths))
    with ModelServer([writes, "ok"]) as server:
        flags = ("--agent", ".", "--mode", "auto", *served_by(server))
        assert "can add a module" in command("run", "go", *flags, cwd=folder).stderr
    told = [m["content"] for m in server.requests[1]["messages"] if m["role"] == "tool"]
    assert ["read-only" in result for result in told] == [True] * 6 + [False]
    assert (folder / "a.txt").read_text() == "mine"


def test_an_approval_is_judged_under_todays_config_and_no_key_is_logged(folder):
    with ModelServer([call("write_file", path="a.txt", content="x"), "Refused."]) as server:
        config = f"model: m\nbase_url: {server.url}\napi_key: hush7\nbuiltin_tools: [write_file]\n"
        write(folder, {"config.yaml": config})
        assert command("run", "go", "--agent", folder, "--session", "s").returncode == 3
        later = "permissions: {deny: [write_file]}\nskill_keywords: {math_tutor: [go]}"
        write(folder, {"config.yaml": config + later})
        assert command("approve", "s").stdout == "Refused.\n"
    assert not Path("a.txt").exists()
    assert server.headers[1]["Authorization"] == "Bearer hush7"
    assert "hush7" not in command("show", "s", "--json").stdout


def test_a_flag_beats_the_session_which_beats_the_config_and_the_environment(folder, monkeypatch):
    monkeypatch.setenv("LLM_MODEL_ID", "environment")
    with ModelServer(lambda request: "ok") as server:
        write(folder, {"config.yaml": f"model: config\nbase_url: {server.url}"})
        for flags in (["--agent", folder], ["--model", "flag"], []):
            command("run", "hi", "--session", "s", *flags)
    assert [request["model"] for request in server.requests] == ["config", "flag", "flag"]


def test_a_sub_agent_has_its_own_prompt_and_tools(folder):
    config = "sub_agents:\n  clerk: {system_prompt: You add., tools: [calculator]}"
    write(folder, {"config.yaml": config})
    with ModelServer([call("clerk", task="1+1"), "2", "Two."]) as server:
        assert command("run", "go", "--agent", folder, *served_by(server)).stdout == "Two.\n"
    assert server.requests[1]["messages"][0]["content"] == "You add."
    assert names(server.requests[1]) == {"calculator"}


def test_a_routed_call_waits_for_approval_and_goes_on_in_a_new_process(folder):
    with ModelServer(["A sum.", '{"expression": "6*7"}', "It is 42."]) as server:
        write(folder, {"config.yaml": "skill_keywords: {math_tutor: [计算]}\nask: [calculator]"})
        waiting = as_json("run", "计算六乘七", "--agent", folder, *served_by(server))
        assert (waiting["status"], len(server.requests)) == ("waiting", 2)
        done = as_json("approve", waiting["session"])
    assert (done["text"], done["thinking"], done["skill"]) == ("It is 42.", "A sum.", "math_tutor")
    assert "42" in server.requests[2]["messages"][-1]["content"]


def test_keywords_activate_a_skill_in_any_strategy(folder):
    write(folder, {"config.yaml": "strategy: minimal\nskill_keywords: {math_tutor: [计算]}"})
    with ModelServer(["ok"]) as server:
        result = as_json("run", "计算", "--agent", folder, *served_by(server))
    assert result["skill"] == "math_tutor" and "calculator" in names(server.requests[0])


def test_a_skill_may_name_a_sub_agent(folder):
    config = "thinking: false\nsub_agents: [{name: clerk}]\n"
    config += "tool_routes: {clerk: {patterns: '(?P<task>.+)'}}"
    skill = "prompt: 'Report: {input}'\ntools: [clerk]\nkeywords: [file]"
    write(folder, {"config.yaml": config, "skills/filing.yaml": skill})
    with ModelServer(["Filed.", "ok"]) as server:
        done = command("run", "file it", "--agent", folder, *served_by(server))
    assert done.stdout == "ok\n" and "Warning" not in done.stderr
    assert "Filed." in server.requests[1]["messages"][-1]["content"]
