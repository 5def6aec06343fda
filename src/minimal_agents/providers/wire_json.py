"""JSON at msgspec's speed, with a slower way for the broken text that it refuses."""

import json
from typing import Any

import msgspec


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # half a surrogate pair, as in a file name that is not UTF-8
        return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def decode(data: bytes | str) -> Any:
    """The value, or None if this is not JSON."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        text = data if isinstance(data, str) else data.decode(errors="replace")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def whole_characters(text: str) -> str:
    """Join the halves of an emoji that came in two chunks, and replace a half left alone."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )
