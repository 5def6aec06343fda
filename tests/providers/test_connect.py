import subprocess
import sys
import textwrap

import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.providers.connect import connect, locate
from minimal_agents.providers.profiles import PROFILES
from tests.support.model_server import ModelServer

DEEPSEEK, OPENAI = PROFILES["deepseek"].base_url, PROFILES["openai"].base_url
OTHER = "https://gateway.invalid/v1"
GROQ, OLLAMA = PROFILES["groq"].base_url, PROFILES["ollama"].base_url
AZURE = "https://mine.openai.azure.com"
MOVED = {"ANTHROPIC_BASE_URL": OTHER, "ANTHROPIC_API_KEY": "gateway"}
ANTHROPIC = PROFILES["anthropic"].base_url
TOKEN = {"ANTHROPIC_BASE_URL": OTHER, "ANTHROPIC_AUTH_TOKEN": "token"}
VENDORS = {"DEEPSEEK_API_KEY": "deep", "OPENAI_API_KEY": "open"}
GENERAL = {"LLM_BASE_URL": OTHER, "LLM_API_KEY": "general"}


@pytest.mark.parametrize(
    ("spec", "base_url", "environment", "expected"),
    [
        ("deepseek:chat", None, VENDORS, ("chat", DEEPSEEK, "deep")),
        ("deepseek:chat", None, {"LLM_API_KEY": "general"}, ("chat", DEEPSEEK, "general")),
        ("deepseek:chat", OTHER, VENDORS, ("chat", OTHER, "deep")),
        ("deepseek:chat", None, VENDORS | GENERAL, ("chat", OTHER, "general")),
        ("chat", DEEPSEEK, VENDORS | GENERAL, ("chat", DEEPSEEK, "deep")),
        ("qwen3:8b", None, GENERAL, ("qwen3:8b", OTHER, "general")),
        ("ollama:qwen3:8b", None, VENDORS, ("qwen3:8b", PROFILES["ollama"].base_url, "")),
        ("gpt-4o-mini", None, VENDORS, ("gpt-4o-mini", OPENAI, "open")),
        ("openai:m", None, {"OPENAI_BASE_URL": DEEPSEEK} | VENDORS, ("m", DEEPSEEK, "open")),
        ("anthropic:m", None, MOVED, ("m", OTHER, "gateway")),
        ("anthropic:m", None, MOVED | {"LLM_BASE_URL": DEEPSEEK}, ("m", OTHER, "gateway")),
        ("anthropic:m", OTHER, {"ANTHROPIC_AUTH_TOKEN": "token"}, ("m", OTHER, "token")),
        ("gemini:m", OTHER, {"GOOGLE_API_KEY": "google"}, ("m", OTHER, "google")),
        ("m", "https://api.z.ai/v4", {"ZAI_API_KEY": "z"}, ("m", "https://api.z.ai/v4", "z")),
        ("ollama:m", None, {"OLLAMA_HOST": "0.0.0.0"}, ("m", OLLAMA, "")),
        ("ollama:m", None, {"OLLAMA_HOST": "a.invalid:9"}, ("m", "http://a.invalid:9/v1", "")),
        ("ollama:m", None, {"OLLAMA_HOST": "https://gateway.invalid/"}, ("m", OTHER, "")),
        ("azure:m", None, {"AZURE_OPENAI_ENDPOINT": f"{AZURE}/"}, ("m", f"{AZURE}/openai/v1", "")),
        ("m", AZURE, {"AZURE_OPENAI_API_KEY": "blue"}, ("m", f"{AZURE}/openai/v1", "blue")),
        ("groq:m", None, {"GROQ_API_KEY": "groq"}, ("m", GROQ, "groq")),
        ("openai:m", GROQ, VENDORS, ("m", GROQ, "open")),
        ("openai:m", None, GENERAL | {"LLM_BASE_URL": GROQ}, ("m", GROQ, "general")),
        ("mistral:7b", OLLAMA, {"MISTRAL_API_KEY": "no"}, ("mistral:7b", OLLAMA, "")),
        ("mistral:latest", None, GENERAL, ("mistral:latest", OTHER, "general")),
        ("anthropic:m", None, TOKEN, ("m", OTHER, "token")),
        ("anthropic:m", OTHER, TOKEN, ("m", OTHER, "token")),
        # In the rest, a key stays away from a host that it was not set for.
        ("m", None, TOKEN | {"LLM_BASE_URL": ANTHROPIC}, ("m", ANTHROPIC, "")),
        ("anthropic:m", None, TOKEN | {"LLM_BASE_URL": ANTHROPIC}, ("m", ANTHROPIC, "")),
        ("anthropic:m", ANTHROPIC, TOKEN, ("m", ANTHROPIC, "")),
        ("anthropic:m", OLLAMA, TOKEN, ("m", OLLAMA, "")),
        ("deepseek:chat", None, VENDORS | {"LLM_BASE_URL": OTHER}, ("chat", OTHER, "")),
        ("gpt-4o", OTHER, VENDORS, ("gpt-4o", OTHER, "")),
        ("m", "https://else.invalid", GENERAL, ("m", "https://else.invalid", "")),
        ("openai:m", DEEPSEEK, {"OPENAI_API_KEY": "open"}, ("m", DEEPSEEK, "")),
        ("openai:m", None, GENERAL | {"LLM_BASE_URL": DEEPSEEK}, ("m", OPENAI, "")),
        ("xai:m", GROQ, {"XAI_API_KEY": "x"}, ("m", GROQ, "")),
        ("deepseek-chat", None, VENDORS, ("deepseek-chat", "", "")),
    ],
)
def test_a_spec_finds_its_server_and_the_key_for_it(spec, base_url, environment, expected):
    name, endpoint, _ = locate(spec, base_url, None, environment)
    assert (name, endpoint.base_url, endpoint.key) == expected


def test_the_variable_of_anthropic_means_its_format_on_any_host():
    environment = {"ANTHROPIC_BASE_URL": "https://openrouter.ai/api"}
    assert locate("anthropic:m", None, None, environment)[2].wire == "messages"


def test_azure_without_a_server_names_the_variable():
    with pytest.raises(ConfigError, match="AZURE_OPENAI_ENDPOINT"):
        locate("azure:m", None, None, {})


def test_a_key_given_as_an_argument_wins():
    assert locate("deepseek:chat", None, " mine\n", VENDORS | GENERAL)[1].key == "mine"


@pytest.mark.parametrize("spec", ["", "deepseek:"])
def test_a_spec_without_a_model_is_refused(spec):
    with pytest.raises(ConfigError, match="names no model"):
        connect(spec)


def test_aiohttp_loads_at_the_first_call_and_every_kind_of_loop_ends_quietly():
    program = """
        import asyncio, gc, sys
        from minimal_agents.contracts.messages import Message
        from minimal_agents.contracts.model import Request
        from minimal_agents.providers.connect import connect
        from minimal_agents.threads import block_on

        model = connect("m", base_url=sys.argv[1], api_key="none")
        assert "aiohttp" not in sys.modules
        ask = lambda: model.respond(Request([Message("user", "hi")]), lambda delta: None)
        closed, left_open = asyncio.new_event_loop(), asyncio.new_event_loop()
        for run in (asyncio.run, closed.run_until_complete, block_on, asyncio.run):
            print(run(ask()).content)
        closed.close()
        print(left_open.run_until_complete(ask()).content)
        gc.collect()
    """
    with ModelServer(lambda body: "ok") as server:
        command = [sys.executable, "-c", textwrap.dedent(program), server.url]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stderr, done.stdout.split()) == ("", ["ok"] * 5)
