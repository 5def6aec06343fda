import json
import socket
import sys
import time
import urllib.error
from datetime import date
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent
from minimal_agents.contracts.errors import ConfigError, ModelError
from minimal_agents.contracts.messages import Message
from minimal_agents.contracts.model import Request
from minimal_agents.contracts.tools import ToolSpec
from minimal_agents.core.llm import model_of
from minimal_agents.providers.embedded import model as embedded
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


@pytest.fixture
def smollm3(tiny_llama, tmp_path, monkeypatch):
    """The tiny model as a SmolLM3, whose template prints the date and the tools but no calls."""
    from minimal_agents.providers.embedded.convert import check_convertible, convert

    files = {name: json.loads(text) for name, text in tiny_llama.items() if name.endswith("json")}
    files["config.json"] |= {"model_type": "smollm3", "max_position_embeddings": 16384}
    files["tokenizer.json"]["pre_tokenizer"]["pretokenizers"][0]["type"] = "Split"
    opening = "{{ strftime_now('%d') }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    template = files["tokenizer_config.json"]
    template["chat_template"] = opening + template["chat_template"]
    files["generation_config.json"] = {"temperature": 0.5, "top_k": 7}
    for name, value in files.items():
        (tmp_path / name).write_text(json.dumps(value))
    (tmp_path / "model.safetensors").write_bytes(tiny_llama["model.safetensors"])
    check_convertible(tmp_path, "tiny")
    convert(tmp_path, tmp_path / "smollm3.gguf")
    monkeypatch.setenv("MINIMAL_AGENTS_CACHE", str(tmp_path))
    monkeypatch.setattr(embedded, "_servers", {})
    yield tmp_path / "smollm3.gguf"
    for server in embedded._servers.values():
        server.stop()


async def sampling_of(model):
    """The values with which llama.cpp samples a reply."""
    await model.respond(Request([Message("user", "Hi")], options={"max_tokens": 1}), print)
    used = (await model._connect())[0].call("/slots")[0]["params"]
    return [round(used[name], 2) for name in ("temperature", "top_k", "presence_penalty")]


async def test_the_makers_sampling_advice_comes_from_the_file_or_its_name(smollm3):
    assert await sampling_of(EmbeddedModel(str(smollm3))) == [0.5, 7, 0]
    qwen = smollm3.rename(smollm3.with_name("Qwen3-4B-Q4_K_M.gguf"))
    assert await sampling_of(EmbeddedModel(str(qwen))) == [0.7, 20, 1.5]


async def test_a_prefix_that_holds_the_date_is_saved_once_a_day(smollm3, monkeypatch):
    class Day(date):
        today = classmethod(lambda cls: date(2030, 1, day))

    monkeypatch.setattr(embedded, "date", Day)
    tools = [ToolSpec("clock", "The time.", {"type": "object", "properties": {}})]
    model, request = EmbeddedModel(str(smollm3)), Request([Message("user", "Time?")], tools)
    for day in (1, 1, 2, 2):
        reply = await model.respond(replace(request, options={"max_tokens": 1}), print)
        assert reply.calling == "constrained"
        assert len(list((smollm3.parent / "prefixes").iterdir())) == day


@pytest.mark.parametrize(
    ("profile", "setting", "window"),
    [(None, 4096, 8192), (None, 10**9, 16384), ({"window": 1024}, 9000, 1024)],
)
async def test_the_window_can_be_set_up_to_the_models_own(smollm3, profile, setting, window):
    llm = HelloAgentsLLM(f"local:{smollm3}", profile=profile, max_tokens=1)
    await MinimalAgent("t", llm, config=AgentConfig(context_window=setting)).session().send("Hi")
    assert await model_of(llm).window() == window
    assert len(embedded._servers) == 1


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
