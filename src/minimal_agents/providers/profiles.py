"""What is particular to a vendor or a server, as data."""

from urllib.parse import urlsplit

from msgspec import Struct


class Profile(Struct, frozen=True):
    """The defaults suit a server that we know nothing about."""

    base_url: str = ""
    key_variable: str = ""  # empty for a server that users run themselves
    starts_thinking: bool = False  # the chat template opens <think> in the prompt


PROFILES = {
    "openai": Profile("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "deepseek": Profile("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "dashscope": Profile("https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_API_KEY"),
    "moonshot": Profile("https://api.moonshot.cn/v1", "MOONSHOT_API_KEY"),
    "zhipu": Profile("https://open.bigmodel.cn/api/paas/v4", "ZHIPUAI_API_KEY"),
    "gemini": Profile("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": Profile("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "ollama": Profile("http://127.0.0.1:11434/v1"),
    "vllm": Profile("http://127.0.0.1:8000/v1"),
    "llamacpp": Profile("http://127.0.0.1:8080/v1"),
    "lmstudio": Profile("http://127.0.0.1:1234/v1"),
}


def site(url: str) -> str:
    """The host and port, without any password. Empty if the URL cannot be read."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2].lower()
    except ValueError:
        return ""


def vendor_at(url: str) -> Profile | None:
    """The hosted vendor that serves this URL."""
    hosted = (profile for profile in PROFILES.values() if profile.key_variable)
    return next((profile for profile in hosted if site(profile.base_url) == site(url)), None)
