"""Turns a user's bytes into text. No other module guesses an encoding."""

import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

# With more candidates, more short files get a wrong guess. Each of the East Asian encodings is the
# widest of its family: gb18030 also reads GBK, cp932 reads Shift JIS and cp949 reads EUC-KR.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CANDIDATES = (*_UNICODE, "gb18030", "big5hkscs", "cp932", "cp949", "cp1252", "cp1251")
_NON_ASCII_WORD = re.compile(rb"(?<![!-\xff])[!-~]*+[\x80-\xff][!-\xff]*")


class Decoded(NamedTuple):
    text: str  # without a byte order mark or NUL characters; invalid bytes become U+FFFD
    encoding: str  # the name of a Python codec

    @property
    def notice(self) -> str:
        """A line to append to a tool result that names the encoding, or nothing for UTF-8."""
        return "" if self.encoding.startswith("utf-8") else f"\n[Encoding: {self.encoding}]"


def decode(raw: bytes, encoding: str | None = None) -> Decoded | None:
    """Decode with the given encoding, or else with chardet's guess. Return None for binary data.

    Raises `LookupError` or `ValueError` if `encoding` is not the name of a text encoding.
    """
    if not (encoding := encoding or guess_encoding([raw])):
        return None
    text = raw.decode(encoding, "replace")
    return Decoded(text.removeprefix("\ufeff").replace("\0", ""), encoding)


def guess_encoding(parts: Iterable[bytes]) -> str | None:
    """Ask chardet about bytes that come in parts, each of whole lines. None means binary data."""
    import chardet

    rest = iter(parts)
    sample = next(rest, b"")
    if b"\0" not in sample and not sample.startswith((b"\xff\xfe", b"\xfe\xff")):
        # Only the words that are not ASCII, since chardet overlooks a few of them in a long text.
        mixed = (part for part in chain([sample], rest) if not part.isascii())
        words = (word[0] for part in mixed for word in _NON_ASCII_WORD.finditer(part))
        sample = b" ".join(islice(words, 5_000))
    return chardet.detect(sample, include_encodings=_CANDIDATES, compat_names=False)["encoding"]
