"""Full-text search (SQLite FTS5) and keyword matching, for Chinese and for spaced languages.

FTS5's own tokenizers take a run of Chinese for one word, or need three characters. So text is cut
here into overlapping pairs, which finds two-character words with no dictionary.
"""

import re
import sqlite3
import threading
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

TOKENIZER = "porter unicode61 remove_diacritics 2"

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002ffff"
_RUN = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_FILLER = re.compile(
    r"an?|and|are|as|at|be|by|can|do|does|for|from|how|i|in|is|it|me|my|of|on|or|please|s|that|the"
    r"|this|to|was|what|when|where|which|who|with|you|什么|怎么|一下|请问|帮我|可以|这个|那个"
)
_MAX_QUERY_TERMS = 64
T = TypeVar("T")

# A letter or digit of a script that puts spaces between its words.
_LETTER = re.compile(
    "[^\\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002ffff]"
)


def terms(text: str, singles: bool = False) -> list[str]:
    """Words, and pairs of Chinese characters. With `singles`, each character too."""
    found = []
    for run, word in _RUN.findall(unicodedata.normalize("NFKC", text)):
        if word:
            parts = _CAMEL.split(word)
            found += [part.lower() for part in ([word, *parts] if parts[1:] else parts)]
        else:
            found += [run[i : i + 2] for i in range(len(run) - 1)]
            found += run if singles or len(run) == 1 else ()
    return found


def indexed(text: str) -> str:
    """Text as it goes into an FTS5 table."""
    return " ".join(terms(text, singles=True))


def query_terms(query: str) -> list[str]:
    """What to look for. Terms hold only letters and digits, so none can be FTS5 syntax."""
    found = list(dict.fromkeys(terms(query[:4000])))
    return [term for term in found if not is_filler(term)][:_MAX_QUERY_TERMS]


def is_filler(term: str) -> bool:
    return bool(_FILLER.fullmatch(term))


def any_of(wanted: Sequence[str]) -> str:
    return " OR ".join(f'"{term}"' for term in wanted)


class TextIndex:
    """Searches a list of texts, in memory."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(f"CREATE VIRTUAL TABLE texts USING fts5(text, tokenize='{TOKENIZER}')")
        rows = enumerate(map(indexed, texts))
        self._db.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", rows)

    def search(self, query: str, limit: int = 10) -> list[int]:
        """The positions of the texts that share a term with the query, the best first."""
        if not (wanted := query_terms(query)):
            return []
        sql = "SELECT rowid FROM texts WHERE texts MATCH ? ORDER BY rank, rowid LIMIT ?"
        with self._lock:
            return [row for (row,) in self._db.execute(sql, (any_of(wanted), limit))]

    def __del__(self) -> None:
        self._db.close()


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def best_match(text: str, choices: Iterable[tuple[T, Iterable[str]]]) -> T | None:
    """Return the choice with the longest keyword in the text. On a tie, the first wins."""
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
