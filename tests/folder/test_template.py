import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from minimal_agents.folder import AgentFolder
from tests.support.command import command, served_by
from tests.support.model_server import ModelServer

PROGRAM = """
import asyncio, json
from agent import run_agent, build_graph, load_config, scan_tools, scan_skills

async def main():
    graph = await build_graph(load_config(), scan_skills(), None, scan_tools())
    print(json.dumps(await run_agent("计算 6 乘 7", graph)))

asyncio.run(main())
"""


def python(*arguments, **options):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, encoding="utf-8", **options)


def test_init_never_overwrites(folder):
    (folder / "config.yaml").write_text("name: mine")
    (folder / "agent.py").unlink()
    done = command("init", folder)
    assert (done.returncode, "config.yaml" in done.stderr) == (2, True)
    assert (folder / "config.yaml").read_text() == "name: mine"
    assert not (folder / "agent.py").exists()


def test_a_program_imports_the_agent(folder, monkeypatch):
    with ModelServer(["A sum.", '{"expression": "6*7"}', "It is 42."]) as server:
        monkeypatch.setenv("LLM_MODEL_ID", "scripted")
        monkeypatch.setenv("LLM_BASE_URL", server.url)
        done = python("-c", PROGRAM, cwd=folder)
    assert done.returncode == 0, done.stderr
    expected = {"reply": "It is 42.", "thinking": "A sum.", "skill": "math_tutor"}
    assert expected.items() <= json.loads(done.stdout).items()
    assert "42" in server.requests[-1]["messages"][-1]["content"]


def test_the_chat_is_one_conversation_with_the_servers_connected(folder):
    with ModelServer(["Time.", "Noon.", "Thanks.", "Welcome."]) as server:
        done = python(folder / "agent.py", "--mcp", *served_by(server), input="现在几点\n\n谢谢\n")
    assert (done.returncode, done.stdout) == (0, "Noon.\nWelcome.\n")
    assert "> mcp_get_current_time()" in done.stderr
    assert "Noon." in str(server.requests[-1]["messages"])


def test_a_failed_case_is_named_and_fails_the_run(folder):
    (folder / "config.yaml").write_text("")
    (folder / "cases.yaml").write_text("- {input: a, contains: A}\n- {input: b, tools: calculator}")
    with ModelServer(lambda body: body["messages"][-1]["content"]) as server:
        done = python(folder / "agent.py", "--test", *served_by(server))
    assert done.returncode == 1
    assert done.stdout.splitlines()[:2] == ["ok   a", "FAIL b"]


def test_cases_that_need_a_server_are_skipped_unless_it_is_connected(folder):
    cases = "- {input: 现在几点, tools: mcp_get_current_time}\n- {input: a uuid}\n- {input: hello}"
    (folder / "cases.yaml").write_text(cases, "utf-8")
    with ModelServer(lambda body: "Fine.") as server:
        line = [folder / "agent.py", "--test", "--no-examples", *served_by(server)]
        whole = python(*line, "--mcp")
        (folder / "mcp_server.py").write_text("open('started', 'w')")
        partial = python(*line)
    assert (whole.returncode, partial.returncode) == (0, 0)
    assert "3 of 3 passed (100%)." in whole.stdout
    assert (
        "skip 现在几点\n    It needs the MCP tool mcp_get_current_time. Add --mcp" in partial.stdout
    )
    assert "1 of 1 passed (100%), 2 skipped." in partial.stdout
    assert not (folder / "started").exists()


def test_without_the_package_the_script_says_how_to_get_it(folder):
    done = python("-I", "-S", folder / "agent.py")
    assert done.returncode == 1
    assert "pip install" in done.stderr and "Traceback" not in done.stderr


def test_notes_are_searched_in_chinese(folder):
    (folder / "notes" / "报销.txt").write_bytes(
        "别的事。\r\n\r\n报销要在周五前提交。".encode("gbk")
    )
    found = AgentFolder(folder).scan_tools().execute_tool("search_knowledge", "怎么报销")
    assert "周五前" in found.text.splitlines()[0] + found.text.splitlines()[-1]


class Weather(BaseHTTPRequestHandler):
    def do_GET(self):
        now = {"temperature_2m": 3.5, "relative_humidity_2m": 80, "wind_speed_10m": 9}
        body = {}
        if self.path.startswith("/v1/search?name=%E5%8C%97%E4%BA%AC&"):
            body = {"results": [{"name": "北京", "latitude": 39.9, "longitude": 116.4}]}
        elif self.path.startswith("/v1/forecast?latitude=39.9&longitude=116.4&current="):
            body = {"current": now | {"weather_code": 61}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def test_the_weather_is_looked_up_and_an_outage_is_explained(folder, monkeypatch):
    tools = AgentFolder(folder).scan_tools()
    with HTTPServer(("127.0.0.1", 0), Weather) as service:
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPEN_METEO_BASE_URL", f"http://127.0.0.1:{service.server_port}")
        found, unknown = (tools.execute_tool("get_weather", city) for city in ("北京", "Xyz"))
        service.shutdown()
    assert '"rain"' in found.to_message() and "3.5" in found.to_message()
    assert "No city is named Xyz" in unknown.text
    assert "Is the network up?" in tools.execute_tool("get_weather", "北京").text


def test_the_tools_of_a_server_that_was_not_started_are_not_called_missing(folder):
    (folder / "skills" / "clock.yaml").write_text("tools: [mcp_get_current_time, absent]")
    with ModelServer([]) as server:
        said = python(folder / "agent.py", *served_by(server), input="").stderr
    assert "absent" in said and "mcp_get_current_time" not in said
