"""API keys that must never reach a log or a message."""

import re

REDACTED = "[redacted API key]"

# Local servers take placeholders such as "ollama" or "sk-no-key-required". They are no secrets.
_SHORTEST_KEY = 12
_PLACEHOLDER = re.compile(r"no[-_]key|not[-_](needed|required)|placeholder|your[-_]", re.IGNORECASE)
_keys: tuple[str, ...] = ()


def keep_secret(key: str | None) -> None:
    global _keys
    if key and len(key) >= _SHORTEST_KEY and key not in _keys and not _PLACEHOLDER.search(key):
        _keys = tuple(sorted((*_keys, key), key=len, reverse=True))


def redact(text: str) -> str:
    for key in _keys:
        text = text.replace(key, REDACTED)
    return text
