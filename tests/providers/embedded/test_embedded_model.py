import json
import socket
import sys
import time
import urllib.error
from urllib.parse import urlsplit

import pytest

from minimal_agents.contracts.errors import ConfigError, ModelError
from minimal_agents.contracts.messages import Message
from minimal_agents.contracts.model import Request
from minimal_agents.providers.embedded.model import EmbeddedModel, Server

ASK = """
import asyncio, json, sys
from minimal_agents.contracts.messages import Message
from minimal_agents.contracts.model import Request
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.providers.embedded.model import EmbeddedModel
from minimal_agents.threads import block_on

tools = [ToolSpec("clock", "The time.", {"type": "object", "properties": {}})]
request = Request([Message("user", "Time?")], tools, {"max_tokens": 4})
reply = block_on(EmbeddedModel(sys.argv[1]).respond(request, lambda _: None))
print(json.dumps([reply.calling, reply.usage.cached_tokens / reply.usage.input_tokens]))
"""
HOLD = """
import sys, time
from pathlib import Path
from minimal_agents.providers.embedded.model import Server
print(Server("tiny", Path(sys.argv[1]), Path()).url, flush=True)
time.sleep(100)
"""


@pytest.fixture
def model_file(tiny_llama, tmp_path):
    from minimal_agents.providers.embedded.convert import convert

    for name, content in tiny_llama.items():
        (tmp_path / name).write_bytes(content)
    convert(tmp_path, tmp_path / "小 model.gguf")
    return tmp_path / "小 model.gguf"


def test_the_prefix_is_read_once_across_processes_and_quietly(model_file, python, tmp_path):
    def ask():
        answer, noise = python(ASK, str(model_file)).communicate()
        assert noise == ""
        calling, cached = json.loads(answer)
        assert calling == "constrained" and cached > 0.8
        (saved,) = (tmp_path / "cache" / "prefixes").iterdir()
        return saved

    saved = ask()
    written = saved.stat().st_ino
    assert ask().stat().st_ino == written
    saved.write_bytes(b"damaged")
    assert ask().stat().st_size > 1000


async def test_models_share_a_server_and_replace_one_that_died(model_file):
    one, other = EmbeddedModel(str(model_file)), EmbeddedModel(str(model_file))
    assert await one.window() == 2048
    server, _ = await one._connect()
    assert (await other._connect())[0] is server
    server.stop()
    request = Request([Message("user", "Hi")], options={"max_tokens": 1})
    assert (await other.respond(request, lambda _: None)).usage.input_tokens > 0


def test_the_server_is_on_loopback_and_wants_its_key(model_file, tmp_path):
    server = Server("tiny", model_file, tmp_path)
    assert urlsplit(server.url).hostname == "127.0.0.1"
    server.key = "wrong"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        server.call("/completion", {"prompt": "a", "n_predict": 1})
    server.stop()


def test_the_server_ends_when_its_program_is_killed(model_file, python):
    with python(HOLD, str(model_file)) as program:
        port = urlsplit(program.stdout.readline().strip()).port
        socket.create_connection(("127.0.0.1", port)).close()
        program.kill()
    with pytest.raises(ConnectionError):
        for _ in range(600):
            socket.create_connection(("127.0.0.1", port)).close()
            time.sleep(0.05)


async def test_a_file_of_another_kind_is_refused(tiny_llama, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    with pytest.raises(ConfigError, match="not a GGUF file"):
        await EmbeddedModel(str(tmp_path / "page.gguf")).window()


async def test_a_cut_file_is_one_sentence(model_file, capfd):
    model_file.write_bytes(model_file.read_bytes()[:-5000])
    with pytest.raises(ModelError, match=r"^llama.cpp cannot load .*corrupted.*another model\.$"):
        await EmbeddedModel(str(model_file)).window()
    assert capfd.readouterr() == ("", "")


async def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"minimal-agents\[local\]"):
        await EmbeddedModel().window()


def test_a_missing_windows_runtime_is_named(tmp_path, monkeypatch):
    (tmp_path / "xllamacpp.py").write_text("raise ImportError('DLL load failed while importing x')")
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ModelError, match=r"Visual C\+\+"):
        Server("m", tmp_path / "m.gguf", tmp_path)
