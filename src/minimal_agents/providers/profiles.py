"""Profiles: the settings that differ between vendors, servers and model families."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import asdict, replace

from ..contracts.errors import ConfigError

_Tokens = Annotated[int, msgspec.Meta(gt=0)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]
_Wait = Literal["connect", "first_token", "silence", "stall", "total_pause"]


class Profile(msgspec.Struct, frozen=True):
    """How to talk to one server and model. The defaults suit an unknown server."""

    base_url: str = ""
    key_variable: str = ""  # empty for a server that users run themselves
    wire: Literal["chat", "responses", "messages"] = "chat"
    server: Literal["", "ollama", "vllm", "llamacpp", "lmstudio"] = ""  # which info API it has
    window: _Tokens | None = None
    max_tokens: _Tokens | None = None  # the output cap to send when the user sets none
    cap_field: str = "max_tokens"
    images: bool = True
    schemas: Literal["whole", "simple", "grammar"] = "whole"
    starts_thinking: bool = False  # the chat template opens <think> in the prompt
    returns_reasoning: bool = True
    reasoning_filler: str | None = None  # for assistant messages whose reasoning we lack
    signature_filler: str | None = None  # likewise for Gemini's thought signature
    null_content: bool = False  # null, not "", beside tool calls
    names_results: bool = False  # a tool message has a `name`, which OpenAI does not define
    headers: dict[str, str] = {}
    timeouts: dict[_Wait, _Seconds] = {}


def _hosted(base_url: str, name: str, **fields: Any) -> Profile:
    return Profile(f"https://{base_url}", f"{name}_API_KEY", **fields)


PROFILES = {
    "openai": _hosted(
        "api.openai.com/v1", "OPENAI", wire="responses", cap_field="max_completion_tokens"
    ),
    "anthropic": _hosted("api.anthropic.com/v1", "ANTHROPIC", wire="messages"),
    "deepseek": _hosted("api.deepseek.com/v1", "DEEPSEEK", reasoning_filler=" "),
    "dashscope": _hosted("dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE"),
    "moonshot": _hosted("api.moonshot.cn/v1", "MOONSHOT", schemas="simple", reasoning_filler=" "),
    "zhipu": _hosted("open.bigmodel.cn/api/paas/v4", "ZHIPUAI"),
    "gemini": _hosted(
        "generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI",
        schemas="simple",
        signature_filler="skip_thought_signature_validator",
    ),
    "openrouter": _hosted("openrouter.ai/api/v1", "OPENROUTER"),
    "ollama": Profile("http://127.0.0.1:11434/v1", server="ollama", schemas="simple"),
    "vllm": Profile("http://127.0.0.1:8000/v1", server="vllm"),
    "llamacpp": Profile("http://127.0.0.1:8080/v1", server="llamacpp", schemas="grammar"),
    "lmstudio": Profile("http://127.0.0.1:1234/v1", server="lmstudio", schemas="grammar"),
}
_OTHER_SITES = {
    "dashscope-intl.aliyuncs.com": "dashscope",
    "dashscope-us.aliyuncs.com": "dashscope",
    "api.moonshot.ai": "moonshot",
    "api.z.ai": "zhipu",
}
_ENDINGS = {  # of a base URL that names its wire format
    "chat": "/chat/completions",
    "responses": "/responses",
    "messages": "(/anthropic(/v1)?|/v1/messages)",
}

# (the provider, or "" for any; a pattern in the model's name; fields). Later rows win.
# Windows are on the low side, which only makes compaction start sooner.
_FAMILIES: list[tuple[str, str, dict[str, Any]]] = [
    ("", r"gemini|kimi|moonshot", {"schemas": "simple", "names_results": True}),
    ("openai", r"^(gpt-4o|gpt-4\.1|gpt-4-turbo|gpt-[5-9]|o[1-9])", {"window": 128_000}),
    ("anthropic", r"^claude", {"window": 200_000}),
    ("deepseek", r"^deepseek", {"window": 128_000}),
    ("deepseek", r"^deepseek-(flash|v[4-9])", {"window": 1_000_000}),
    ("deepseek", r"^deepseek-(chat|reasoner|v4-pro)", {"images": False}),
    ("dashscope", r"^qwen(3|-plus|-turbo|-flash)", {"window": 128_000}),
    ("moonshot", r"^kimi|-128k", {"window": 128_000}),
    ("moonshot", r"^moonshot-v1", {"reasoning_filler": None}),
    ("zhipu", r"^glm-(4\.[5-9]|[5-9])(?![\d.]*v)", {"window": 128_000, "images": False}),
    ("gemini", r"gemini-[\d.]+-(pro|flash)(?!.*(image|tts))", {"window": 1_000_000}),
    ("openrouter", r"^(anthropic/claude|google/gemini|openai/gpt-[5-9])", {"window": 128_000}),
]


def site(url: str) -> str:
    """Return a URL's host and port without any password, or "" if the URL is malformed."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2].lower()
    except ValueError:
        return ""


def vendor_at(url: str) -> Profile | None:
    """Return the profile of the hosted vendor that serves this URL, if there is one."""
    hosted = (profile for profile in PROFILES.values() if profile.key_variable)
    found = next((profile for profile in hosted if site(profile.base_url) == site(url)), None)
    return found or PROFILES.get(_OTHER_SITES.get(site(url), ""))


def profile_at(url: str, named: Profile | None = None) -> Profile:
    """Choose a profile for a URL. vLLM and llama.cpp use common ports, so they must be named."""
    by_port = {"11434": "ollama", "1234": "lmstudio"}.get(site(url).rpartition(":")[2], "")
    vendor = vendor_at(url)
    if named is PROFILES["openai"] and not vendor:  # "compatible" means Chat Completions
        named = None
    profile = vendor or named or PROFILES.get(by_port) or Profile()
    for wire, ending in _ENDINGS.items():
        if re.search(rf"{ending}/*(\?|$)", url):
            return replace(profile, wire=wire)
    return profile


def resolve_profile(
    found: Profile, model: str, wanted: str | Mapping[str, object] | None
) -> Profile:
    """Apply the model family's fields to the endpoint's profile, and then the user's fields."""
    if not isinstance(wanted, str | Mapping | None):
        raise ConfigError(f"A profile is a name or a mapping of fields, not {wanted!r:.60}.")
    own = {"name": wanted} if isinstance(wanted, str) else dict(wanted or {})
    if name := own.pop("name", None):
        if str(name).lower() not in PROFILES:
            raise ConfigError(f"There is no profile {name!r}; choose from {', '.join(PROFILES)}.")
        found = PROFILES[str(name).lower()]
    for provider, pattern, fields in _FAMILIES:
        here = PROFILES[provider].base_url == found.base_url if provider else not found.server
        if here and re.search(pattern, model.lower()):
            found = replace(found, **fields)
    settable = Profile.__struct_fields__[2:]
    try:
        for field in own.keys() - set(settable):
            raise msgspec.ValidationError(f"it has no field {field!r}")
        return msgspec.convert(asdict(found) | own, Profile) if own else found
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The profile cannot be used: {error}. Its fields are name, {', '.join(settable)}."
        ) from None
