"""Text as people save it."""

import codecs
import contextlib
import re

_SAMPLE = 65_536
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_CONTROL = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")
_HIGH = re.compile(rb"[\x80-\xff]")
_ACCENT = re.compile(
    rb"(?<![\x80-\xff])(?:[\x80-\xff]|(?<=[A-Za-z])[\x80-\xff]{2}|[\x80-\xff]{2}(?=[a-z]))"
    rb"(?![\x80-\xff])"
)


def decode(raw: bytes) -> tuple[str, str] | None:
    """The text, without its byte order mark, and the encoding's name. None for binary data."""
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw[len(mark) :].decode(encoding, "replace"), encoding
    sample = raw[:_SAMPLE]
    if b"\0" in sample:
        return _with_zero_bytes(raw, sample)
    with contextlib.suppress(UnicodeError):
        return raw.decode(), "utf-8"
    if raw.startswith(b"%PDF-") or len(_CONTROL.findall(sample.decode("latin-1"))) * 50 > len(
        sample
    ):
        return None
    encoding = _guess(raw)
    return raw.decode(encoding, "replace"), encoding


def _with_zero_bytes(raw: bytes, sample: bytes) -> tuple[str, str] | None:
    """Zero bytes are padding from an export, UTF-16 without its mark, or a sign of binary data."""
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    encodings = ["utf-8"] if (even + odd) * 4 < len(sample) else []
    if max(even, odd) > 4 * min(even, odd) + 1:
        encodings.append("utf-16-le" if odd > even else "utf-16-be")
    for encoding in encodings:
        with contextlib.suppress(UnicodeError):
            text = raw.decode(encoding).replace("\0", "")
            if not _CONTROL.search(text):
                return text, encoding
    return None


def _guess(raw: bytes) -> str:
    """General detectors misjudge short files, so the two common cases are settled first."""
    first = _HIGH.search(raw)
    sample = raw[max(0, first.start() - 100) if first else 0 :][:_SAMPLE]
    loose = sample.decode("utf-8", "replace")
    if loose.count("\ufffd") * 5 < _non_ascii(loose):
        return "utf-8"  # with a few damaged bytes
    # Western text has accents singly, among plain letters. Chinese has runs of high bytes.
    if sum(map(len, _ACCENT.findall(sample))) * 2 > len(_HIGH.findall(sample)):
        return "cp1252"
    try:
        chinese = codecs.getincrementaldecoder("gb18030")().decode(sample)
    except UnicodeError:
        chinese = ""
    common = chinese.encode("gb2312", "ignore").decode("gb2312")
    if _non_ascii(common) > 0.7 * _non_ascii(chinese):
        return "gb18030"
    from charset_normalizer import from_bytes

    best = from_bytes(raw[: 16 * _SAMPLE]).best()
    return best.encoding if best else "gb18030" if chinese else "cp1252"


def _non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))
