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

    provider: str = ""
    base_url: str = ""
    key_variables: tuple[str, ...] = ()  # empty for a server that users run themselves
    other_hosts: str = ""  # a pattern
    url_variable: str = ""  # where the vendor's own client looks for another base URL
    default_path: str = ""  # for a base URL that has none
    gateway: bool = False  # programs also reach it with another vendor's prefix and key variable
    # Users may set the rest.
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
    plain_results: bool = False  # no JSON wrapper, which a small model would copy into its answer
    answers_results: bool = False  # a user message may not follow a tool result directly
    short_ids: bool = False  # a call's id is nine letters or digits
    always_thinks: bool = False  # thinking cannot be disabled
    options: dict[str, Any] = {}  # default model options
    tool_fields: dict[str, Any] = {}  # added to each tool's definition
    headers: dict[str, str] = {}
    timeouts: dict[_Wait, _Seconds] = {}


_FIRST_SETTABLE = Profile.__struct_fields__.index("wire")


def _hosted(provider: str, base_url: str, keys: str = "", **fields: Any) -> Profile:
    variables = tuple((keys or f"{provider.upper()}_API_KEY").split())
    return Profile(provider, base_url and f"https://{base_url}", variables, **fields)


def _local(provider: Any, port: int, **fields: Any) -> Profile:
    url = f"http://127.0.0.1:{port}/v1"
    return Profile(provider, url, server=provider, plain_results=True, **fields)


_MISTRAL_HISTORY: dict[str, Any] = {"answers_results": True, "short_ids": True}
_ALL = [
    _hosted(
        "openai",
        "api.openai.com/v1",
        other_hosts=r".+\.api\.openai\.com",
        url_variable="OPENAI_BASE_URL",
        wire="responses",
        cap_field="max_completion_tokens",
    ),
    _hosted(
        "anthropic",
        "api.anthropic.com/v1",
        "ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN",
        url_variable="ANTHROPIC_BASE_URL",
        wire="messages",
    ),
    _hosted("deepseek", "api.deepseek.com/v1", reasoning_filler=" "),
    _hosted(
        "dashscope",
        "dashscope.aliyuncs.com/compatible-mode/v1",
        other_hosts=r"(dashscope-(intl|us)|.+\.maas)\.aliyuncs\.com",
    ),
    _hosted(
        "moonshot",
        "api.moonshot.cn/v1",
        other_hosts=r"api\.moonshot\.ai",
        schemas="simple",
        reasoning_filler=" ",
    ),
    _hosted(
        "zhipu",
        "open.bigmodel.cn/api/paas/v4",
        "ZHIPUAI_API_KEY ZHIPU_API_KEY ZAI_API_KEY",
        other_hosts=r"api\.z\.ai",
    ),
    _hosted(
        "gemini",
        "generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY GOOGLE_API_KEY",
        schemas="simple",
        signature_filler="skip_thought_signature_validator",
    ),
    # Without a cap, OpenRouter requires credit for the longest reply that the model can write.
    _hosted("openrouter", "openrouter.ai/api/v1", max_tokens=32_000),
    _hosted(
        "azure",
        "",  # each customer has a host
        "AZURE_OPENAI_API_KEY AZURE_API_KEY",
        other_hosts=r".+\.(openai|services\.ai|cognitiveservices)\.azure\.(com|us|cn)",
        url_variable="AZURE_OPENAI_ENDPOINT",
        default_path="/openai/v1",
        gateway=True,
    ),
    _hosted(
        "bedrock",
        "",  # each region has a host
        "AWS_BEARER_TOKEN_BEDROCK",
        other_hosts=r"bedrock-(runtime\.[\w-]+\.amazonaws\.com|mantle\.[\w-]+\.api\.aws)",
        url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        default_path="/openai/v1",
        gateway=True,
    ),
    _hosted(
        "volcengine",
        "ark.cn-beijing.volces.com/api/v3",
        "ARK_API_KEY VOLCENGINE_API_KEY",
        other_hosts=r"ark\.[\w-]+\.(volces|bytepluses)\.com",
        gateway=True,
    ),
    _hosted(
        "siliconflow", "api.siliconflow.cn/v1", other_hosts=r"api\.siliconflow\.com", gateway=True
    ),
    # MiniMax needs its thinking back, and only its Messages endpoint keeps that apart from text.
    _hosted("minimax", "api.minimax.io/anthropic", other_hosts=r"api\.minimaxi\.com", gateway=True),
    _hosted(
        "mistral", "api.mistral.ai/v1", gateway=True, returns_reasoning=False, **_MISTRAL_HISTORY
    ),
    _hosted("groq", "api.groq.com/openai/v1", gateway=True),
    _hosted("xai", "api.x.ai/v1", other_hosts=r".+\.api\.x\.ai", gateway=True),
    _hosted("together", "api.together.xyz/v1", other_hosts=r"api\.together\.ai", gateway=True),
    _local("ollama", 11434, url_variable="OLLAMA_HOST", default_path="/v1", schemas="simple"),
    _local("vllm", 8000),
    _local("llamacpp", 8080, schemas="grammar"),
    _local("lmstudio", 1234, schemas="grammar"),
]
PROFILES = {profile.provider: profile for profile in _ALL}
_OLLAMA_NAME = re.compile(r"mistral:(latest|instruct|text|v?\d)")  # a model and its tag
_ENDINGS = {  # of a base URL that names its wire format
    "chat": "(/chat/completions|/openai/deployments/[^/?]+)",
    "responses": "/responses",
    "messages": "(/anthropic(/v1)?|/v1/messages)",
}

# (the providers, or "" for any that is not local; a pattern in the model's name; fields).
# Later rows win. A window is that of the family's smallest member.
_FAMILIES: list[tuple[str, str, dict[str, Any]]] = [
    ("", r"gemini|kimi|moonshot", {"schemas": "simple", "names_results": True}),
    ("vllm", r"(mis|mix|devs|codes|minis|magis|pix)tral", _MISTRAL_HISTORY),
    ("openai azure", r"^(gpt-4o|gpt-4-turbo|gpt-[5-9]|o[1-9])", {"window": 128_000}),
    ("openai azure", r"^gpt-[5-9](?!.*(chat|spark))", {"window": 272_000}),
    ("openai azure", r"^gpt-(4\.1|5\.[4-9](?!.*(mini|nano|chat|codex)))", {"window": 900_000}),
    ("azure", r"^(gpt-[5-9]|o[1-9])", {"cap_field": "max_completion_tokens"}),
    ("azure", r"^gpt-(5\.[6-9]|[6-9]|.*codex)", {"wire": "responses"}),
    ("anthropic", r"^claude", {"window": 200_000}),
    ("anthropic", r"^claude-(fable|mythos|(opus|sonnet)-(4-[6-9]|[5-9]))", {"window": 1_000_000}),
    # Thinking counts against the cap. A long argument that is not streamed would look like silence.
    (
        "anthropic",
        r"^claude-[a-z]+-(4-[5-9]|[5-9])",
        {"max_tokens": 64_000, "tool_fields": {"eager_input_streaming": True}},
    ),
    ("anthropic", r"^claude-(fable|mythos)", {"always_thinks": True}),
    ("deepseek", r"^deepseek", {"window": 128_000}),
    ("deepseek", r"^deepseek-(flash|v[4-9])", {"window": 1_000_000}),
    ("deepseek", r"^deepseek-(chat|reasoner|v4-pro)", {"images": False}),
    ("dashscope", r"^qwen(3|-plus|-turbo|-flash)", {"window": 128_000}),
    ("moonshot", r"^kimi|-128k", {"window": 128_000}),
    # Without a cap, older models stop at about 1,024 tokens.
    ("moonshot", r"^kimi-(latest|k2(-|$))|^moonshot-v1", {"max_tokens": 16_384}),
    ("moonshot", r"^moonshot-v1-(8|32)k", {"max_tokens": 2048}),
    ("moonshot", r"^moonshot-v1", {"reasoning_filler": None}),
    ("zhipu", r"^glm-(4\.[5-9]|[5-9])(?![\d.]*v)", {"window": 128_000, "images": False}),
    ("zhipu", r"^glm-5\.[3-9]-flash", {"images": True}),
    ("gemini", r"gemini-([\d.]+-)?(pro-|flash-|pro$|flash$)(?!.*(image|tts))", {"window": 10**6}),
    ("openrouter", r"^(anthropic/claude|google/gemini|openai/gpt-[5-9])", {"window": 128_000}),
    ("openrouter", r"^~?anthropic/", {"options": {"cache_control": {"type": "ephemeral"}}}),
    ("volcengine", r"^doubao-seed-\d", {"window": 224_000, "max_tokens": 16_384}),
    ("minimax", r"^minimax-m[2-9]", {"window": 200_000}),
    ("minimax", r"^minimax-m2", {"images": False}),
    ("mistral", r"^(mistral-(large|medium|small)|devstral|codestral)-latest", {"window": 128_000}),
    ("groq", r"^(llama-3\.[13]|openai/gpt-oss)", {"window": 128_000, "images": False}),
    ("xai", r"^grok-([3-9]|code)", {"window": 128_000}),
]


def split_spec(spec: str) -> tuple[Profile | None, str]:
    """Return the profile that a spec's prefix names, if any, and the model's name."""
    prefix, colon, name = spec.partition(":")
    named = PROFILES.get(prefix.lower()) if colon and not _OLLAMA_NAME.match(spec) else None
    return named, name.strip() if named else spec


def site(url: str) -> str:
    """Return a URL's host and port without any password, or "" if the URL is malformed."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2].lower()
    except ValueError:
        return ""


def vendor_at(url: str) -> Profile | None:
    """Return the profile of the hosted vendor that serves this URL, if there is one."""
    host = site(url)
    for profile in _ALL if host else ():
        own = host == site(profile.base_url) or re.fullmatch(profile.other_hosts, host)
        if own and profile.key_variables:
            return profile
    return None


def profile_at(url: str, named: Profile | None = None) -> Profile:
    """Choose a profile for a URL. vLLM and llama.cpp use common ports, so they must be named."""
    by_port = {"11434": "ollama", "1234": "lmstudio"}.get(site(url).rpartition(":")[2], "")
    vendor = vendor_at(url)
    if named is PROFILES["openai"] and not vendor:  # "compatible" means Chat Completions
        named = None
    return _with_wire_of(url, vendor or named or PROFILES.get(by_port) or Profile())


def _with_wire_of(url: str, profile: Profile) -> Profile:
    for wire, ending in _ENDINGS.items():
        if re.search(rf"{ending}/*(\?|$)", url):
            return replace(profile, wire=wire)
    return profile


def resolve_profile(
    found: Profile, model: str, wanted: str | Mapping[str, object] | None, url: str = ""
) -> Profile:
    """Apply the model family's fields to the endpoint's profile, and then the user's fields."""
    if not isinstance(wanted, str | Mapping | None):
        raise ConfigError(f"A profile is a name or a mapping of fields, not {wanted!r:.60}.")
    own = {"name": wanted} if isinstance(wanted, str) else dict(wanted or {})
    if name := own.pop("name", None):
        if str(name).lower() not in PROFILES:
            raise ConfigError(f"There is no profile {name!r}; choose from {', '.join(PROFILES)}.")
        found, url = PROFILES[str(name).lower()], ""
    for providers, pattern, fields in _FAMILIES:
        here = found.provider in providers.split() if providers else not found.server
        if here and re.search(pattern, model.lower()):
            found = replace(found, **fields)
    found, settable = _with_wire_of(url, found), Profile.__struct_fields__[_FIRST_SETTABLE:]
    try:
        for field in own.keys() - set(settable):
            raise msgspec.ValidationError(f"it has no field {field!r}")
        return msgspec.convert(asdict(found) | own, Profile) if own else found
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The profile cannot be used: {error}. Its fields are name, {', '.join(settable)}."
        ) from None
