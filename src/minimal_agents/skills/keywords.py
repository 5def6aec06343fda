"""Finds keywords in a message."""

import re
import unicodedata
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

# A letter or digit of a script that puts spaces between its words.
_LETTER = re.compile(
    "[^\\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002ffff]"
)


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def best_match(text: str, choices: Iterable[tuple[T, Iterable[str]]]) -> T | None:
    """The choice with the longest keyword in the text; of equals, the first."""
    text, best, longest = normalise(text), None, 0
    for choice, keywords in choices:
        for keyword in map(normalise, keywords):
            if len(keyword) > longest and keyword in text and _stands_alone(keyword, text):
                best, longest = choice, len(keyword)
    return best


def _stands_alone(keyword: str, text: str) -> bool:
    before = f"(?<!{_LETTER.pattern})" if _LETTER.match(keyword[0]) else ""
    after = f"(?!{_LETTER.pattern})" if _LETTER.match(keyword[-1]) else ""
    return re.search(before + re.escape(keyword) + after, text) is not None
