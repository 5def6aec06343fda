"""Makes text that is safe to store and send: valid Unicode, with no API key in it."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

REDACTED = "[redacted API key]"
NOT_FROM_USER = "[Not from the user.]"  # begins what the runtime says in the user's role
YES, NO = ("y", "yes", "是", "好"), ("n", "no", "否", "不")  # as a person types them

# Local servers take placeholders such as "ollama" or "sk-no-key-required". They are no secrets.
_SHORTEST_KEY = 12
_PLACEHOLDER = re.compile(r"no[-_]key|not[-_](needed|required)|placeholder|your[-_]", re.IGNORECASE)
_keys: tuple[str, ...] = ()
_encoder = json.JSONEncoder(ensure_ascii=False, default=str)  # `dumps` would make one each time


def as_text(value: Any) -> str:
    """Return a string as it is, and any other JSON value as JSON."""
    return value if isinstance(value, str) else _encoder.encode(value)


def as_data(text: str) -> Any:
    """Return the JSON object or list that a person has typed, or else the text as it is."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, dict | list) else text


def call_line(tool: str, arguments: Mapping[str, Any], show: Callable[[Any], str] = repr) -> str:
    """Write a tool call as Python code."""
    return f"{tool}({', '.join(f'{name}={show(value)}' for name, value in arguments.items())})"


def fenced(text: str) -> str:
    """Put text into a Markdown code block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip(chr(10))}\n{fence}"


def repair_surrogates(text: str) -> str:
    """Join the halves of each surrogate pair, and replace a lone half, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean(text: str) -> str:
    """Return the text as the log stores it."""
    return redact(repair_surrogates(text))


def keep_secret(key: str | None) -> None:
    """Register an API key, so that `redact` removes it from now on."""
    global _keys
    if key and len(key) >= _SHORTEST_KEY and key not in _keys and not _PLACEHOLDER.search(key):
        _keys = tuple(sorted((*_keys, key), key=len, reverse=True))


def redact(text: str) -> str:
    """Replace each registered API key with a marker."""
    for key in _keys:
        text = text.replace(key, REDACTED)
    return text
