"""JSON through msgspec, and through the standard library for broken text that msgspec refuses."""

import json
from typing import Any

import msgspec


def encode(value: Any) -> bytes:
    """Return a value as UTF-8 JSON."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # half a surrogate pair, as in a file name that is not UTF-8
        return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def decode(data: bytes | str) -> Any:
    """Return the JSON value, or None if the data is not JSON."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        text = data if isinstance(data, str) else data.decode(errors="replace")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
