import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.providers.connect import locate
from minimal_agents.providers.profiles import PROFILES, Profile, resolve_profile

AZURE = "https://mine.openai.azure.com/openai"


def profile(spec, base_url=None, wanted=None):
    name, endpoint, found = locate(spec, base_url, None, {})
    return resolve_profile(found, name, wanted, endpoint.base_url)


@pytest.mark.parametrize("name", sorted(PROFILES.keys() - {"vllm", "llamacpp", "azure", "bedrock"}))
def test_a_profile_is_recognised_from_its_base_url(name):
    assert profile("m", PROFILES[name].base_url) == profile(f"{name}:m")
    assert profile(f"{name}:m").provider == name


@pytest.mark.parametrize(
    ("spec", "base_url", "field", "expected"),
    [
        ("m", "http://127.0.0.1:8080/v1", "server", ""),
        ("llamacpp:m", "http://127.0.0.1:9/v1", "server", "llamacpp"),
        ("openai:gpt-4o", None, "wire", "responses"),
        ("openai:gpt-4o", "https://gateway.invalid/v1", "wire", "chat"),
        ("m", "https://api.deepseek.com/anthropic", "wire", "messages"),
        ("m", "https://gateway.invalid/v1/messages", "wire", "messages"),
        ("m", "https://gateway.invalid/responses?api-version=1", "wire", "responses"),
        ("m", "https://api.openai.com/v1/chat/completions", "wire", "chat"),
        ("deepseek:deepseek-flash", None, "images", True),
        ("deepseek:deepseek-chat", None, "images", False),
        ("kimi-k2", "https://api.moonshot.ai/v1", "reasoning_filler", " "),
        ("openrouter:moonshotai/Kimi-K2", None, "schemas", "simple"),
        ("lmstudio:kimi-k2", None, "schemas", "grammar"),
        ("deepseek:deepseek-chat", None, "window", 128_000),
        ("ollama:deepseek-r1", None, "window", None),
        ("zhipu:glm-4.6", None, "images", False),
        ("zhipu:glm-5.3-flash", None, "images", True),
        ("gpt-6", "https://eu.api.openai.com/v1", "wire", "responses"),
        ("gpt-6", "https://api.openai.com.invalid/v1", "provider", ""),
        ("gpt-5.6-terra", f"{AZURE}/v1", "wire", "responses"),
        ("gpt-5.6-terra", f"{AZURE}/v1", "window", 900_000),
        ("gpt-6", f"{AZURE}/deployments/mine?api-version=1", "wire", "chat"),
        ("azure:deepseek-v4", f"{AZURE}/v1", "wire", "chat"),
        ("m", "https://a.cn-beijing.maas.aliyuncs.com/v1", "provider", "dashscope"),
        ("m", "https://bedrock-runtime.eu-west-1.amazonaws.com", "provider", "bedrock"),
        ("minimax:MiniMax-M3", None, "wire", "messages"),
        ("MiniMax-M3", "https://api.minimaxi.com/v1", "wire", "chat"),
        ("vllm:mistralai/Devstral-Small", None, "short_ids", True),
        ("anthropic:claude-opus-5", None, "window", 1_000_000),
        ("anthropic:claude-haiku-4-5", None, "window", 200_000),
        ("openai:gpt-5.4-mini", None, "window", 272_000),
        ("gemini:gemini-flash-latest", None, "window", 1_000_000),
        ("gemini:gemini-2.5-flash-image", None, "window", None),
        ("moonshot:kimi-k2-0905-preview", None, "max_tokens", 16_384),
        ("zhipu:glm-4.6v", None, "images", True),
    ],
)
def test_the_endpoint_and_the_model_family_decide_together(spec, base_url, field, expected):
    assert getattr(profile(spec, base_url), field) == expected


def test_the_user_has_the_last_word():
    assert profile("m", wanted="vllm") == PROFILES["vllm"]
    assert profile("m", wanted={"images": False}) == Profile(images=False)
    mine = profile("deepseek-chat", wanted={"name": "deepseek", "window": 9000})
    assert (mine.window, mine.reasoning_filler) == (9000, " ")


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("olama", "choose from openai"),
        ({"windw": 1}, "no field 'windw'.*window"),
        ({"base_url": "x"}, "no field"),
        ({"window": -1}, r"\$.window"),
        ({"wire": "grpc"}, "grpc"),
        ({"timeouts": {"first": 1}}, "first"),
        (7, "name or a mapping"),
    ],
)
def test_a_wrong_profile_is_refused_with_the_reason(wanted, words):
    with pytest.raises(ConfigError, match=words):
        profile("m", wanted=wanted)
