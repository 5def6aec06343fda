"""The user's own config.yaml, an agent folder's .env, and the `config` command."""

import json
import os
from unittest import mock

import pytest

from minimal_agents.paths import home
from tests.support.command import in_process, served_by
from tests.support.model_server import ModelServer
from tests.support.scripts import call

SERVER = """
from mcp.server.fastmcp import FastMCP

mcp = FastMCP("stock")
mcp.tool(name="stock")(lambda: "17 left")
mcp.run()
"""


@pytest.fixture(autouse=True)
def bot(tmp_path, monkeypatch):
    for name in ("bot", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "bot/config.yaml").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "work")
    with mock.patch.dict(os.environ):
        yield tmp_path / "bot"


def config(*flags):
    rows = json.loads(in_process("config", "--json", *flags).stdout)
    return {row["name"]: (row["value"], row["source"]) for row in rows}


def test_the_users_model_rules_and_servers_join_the_built_in_tools():
    (home() / "shop.py").write_text(SERVER)
    script = [call("write_file", path="a", content="b"), call("mcp_stock")]
    with ModelServer(script) as server:
        text = f"model: mine\nbase_url: {server.url}\napi_key: home-key-123\nallow: [write_file]\n"
        text += "mcp_servers: [{name: shop, command: python3, args: [shop.py]}]"
        (home() / "config.yaml").write_text(text)
        waiting = json.loads(in_process("run", "go", "--json").stdout)
    assert os.path.exists("a") and waiting["pending"][0]["tool"] == "mcp_stock"
    assert server.requests[0]["model"] == "mine"
    assert server.headers[0]["Authorization"] == "Bearer home-key-123"


def test_each_source_outranks_the_next_and_config_names_it_without_secrets(bot):
    text = "model: home\napi_key: hush-1\ndeny: [a]\nmax_turns: 7\nsystem_prompt: Mine.\n"
    text += "profile: {options: {token: hush-5}}\nmcp_servers:\n- {command: npx s --key hush-6}\n"
    text += "- {url: 'https://u:a@hush-2@x.test/hush-3', headers: {A: hush-4}}\n"
    text += "- {url: 'u:hush-7@x.test'}"
    (mine := home() / "config.yaml").write_text(text)
    assert config()["model"] == ("home", str(mine))
    assert "hush" not in in_process("config").stdout + str(config())
    assert config()["mode"] == ("ask", "default")
    os.environ["LLM_MODEL_ID"] = "environment"
    assert config()["model"] == ("environment", "LLM_MODEL_ID")
    (bot / "config.yaml").write_text("model: folder\ndeny: [b]")
    found = config("--agent", bot)
    assert found["model"] == ("folder", str(bot / "config.yaml"))
    assert (found["max_turns"][0], found["system_prompt"][0]) == (7, None)
    assert "mcp_servers" not in found
    assert config("--agent", bot, "--model=flag")["model"] == ("flag", "flag")
    assert in_process("config", "--agent", bot, "--deny=c").stdout.count("deny ") == 3


@pytest.mark.parametrize("way", ["flag", "folder", "environment"])
def test_the_users_key_goes_to_no_other_server(bot, way):
    (home() / "config.yaml").write_text("model: m\napi_key: home-key-123\ndeny: [run_command]")
    with ModelServer(["ok"]) as server:
        (bot / "config.yaml").write_text(f"base_url: {server.url}" * (way == "folder"))
        os.environ["LLM_BASE_URL"] = server.url * (way == "environment")
        done = in_process("run", "hi", "--agent", bot, *served_by(server) * (way == "flag"))
    assert done.stdout == "ok\n" and "Warning" not in done.stderr
    assert "home-key" not in str(server.headers[0])


def test_a_folders_dotenv_is_read_and_the_workspaces_is_not(bot):
    (bot.parent / "work/.env").write_text("LLM_MODEL_ID=workspace")
    (bot / "config.yaml").write_text("name: ${WHO}\nsystem_prompt: ${KEPT}")
    os.environ["KEPT"] = "From the shell."
    with ModelServer(["ok"]) as server:
        text = f"WHO=bot\nKEPT=no\nLLM_BASE_URL={server.url}\nexport LLM_MODEL_ID='m'\n"
        (bot / ".env").write_text(text + "LLM_API_KEY=dot-key-123", "utf-8-sig")
        assert config()["model"] == ("local:", "default")
        assert config("--agent", bot)["model"] == ("m", f"LLM_MODEL_ID in {bot / '.env'}")
        in_process("run", "hi", "--agent", bot)
    assert server.requests[0]["messages"][0]["content"] == "From the shell."
    assert server.headers[0]["Authorization"] == "Bearer dot-key-123"


def test_a_home_skill_is_offered_only_to_an_agent_with_its_tools(bot):
    skills = {"poems": "Rhyme.", "deploy": "```sh\nmake\n```", "mail": "---\ntools: send\n---\nGo."}
    for name, text in skills.items():
        (folder := bot.parent / ".claude/skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(text)
    with ModelServer(["ok"] * 3) as server:
        for flags in ([], ["--agent", bot], ["--agent", bot, "--skill=deploy"]):
            assert "Warning" not in in_process("run", "hi", *flags, *served_by(server)).stderr
    plain, folder, chosen = (request["messages"][0]["content"] for request in server.requests)
    assert [name for name in skills if f"- {name}:" in plain] == ["poems", "deploy"]
    assert [name for name in skills if f"- {name}:" in folder] == ["poems"]
    assert "make" in chosen
    assert "lacks the tool run_command" in in_process("skills", "--agent", bot).stdout
