"""API keys that must never reach a log or a message."""

# Local servers take placeholders such as "ollama" or "not-needed". Those are words, not secrets.
_SHORTEST_KEY = 12
_keys: tuple[str, ...] = ()


def keep_secret(key: str | None) -> None:
    global _keys
    if key and len(key) >= _SHORTEST_KEY and key not in _keys:
        _keys = tuple(sorted((*_keys, key), key=len, reverse=True))


def redact(text: str) -> str:
    for key in _keys:
        text = text.replace(key, "[redacted]")
    return text
