"""The readable text of a web page."""

import contextlib
import re
from html.parser import HTMLParser
from urllib.parse import urljoin

from .encoding import decode

_DECLARED = re.compile(rb"""(?i)<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""")
# Pages that declare these mean their supersets, or (Latin-1) are a server's untouched default.
_MEANT = {"gb2312": "gb18030", "gbk": "gb18030", "x-gbk": "gb18030", "iso-8859-1": ""}
_UNSEEN = {"script", "style", "template", "svg", "nav"}
_BLOCK = re.compile(r"p|div|br|hr|li|tr|d[dt]|h\d|pre|title|table|section|article|blockquote")


def page_text(raw: bytes, kind: str, charset: str | None, url: str) -> str | None:
    """None for binary data."""
    if not (guess := decode(raw)):
        return None
    text, declared = guess[0], _DECLARED.search(raw[:4096])
    for label in (charset or "", declared[1].decode() if declared else ""):
        with contextlib.suppress(LookupError, ValueError):
            if not guess[1].startswith("utf"):  # valid UTF-8 outranks a label
                text = raw.decode(_MEANT.get(label.lower(), label))
                break
    if "html" not in kind and not re.match(r"(?i)\s*<(!doctype )?html", text):
        return text
    reader = _Reader(url)
    reader.feed(text)
    reader.close()
    return "\n".join(line.rstrip() for line in "".join(reader.parts).split("\n") if line.strip())


class _Reader(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.parts = ["\n"]
        self._url, self._link = url, ""
        self._open = dict.fromkeys([*_UNSEEN, "pre"], 0)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._edge(tag, 1)
        if tag in ("td", "th") and self.parts[-1] != "\n":
            self.handle_data(" | ")
        elif tag == "a" and (href := dict(attrs).get("href")) and not href.startswith("#"):
            with contextlib.suppress(ValueError):
                self._link = urljoin(self._url, href)

    def handle_endtag(self, tag: str) -> None:
        self._edge(tag, -1)
        if tag == "a":
            self.handle_data(f" ({self._link})" if self._link.startswith("http") else "")
            self._link = ""

    def handle_data(self, data: str) -> None:
        if not self._open["pre"]:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self.parts[-1][-1] in " \n" else data
        if data and not any(self._open[tag] for tag in _UNSEEN):
            self.parts.append(data)

    def _edge(self, tag: str, step: int) -> None:
        if tag in self._open:
            self._open[tag] = max(0, self._open[tag] + step)
        if _BLOCK.fullmatch(tag):
            self.parts.append("\n")
