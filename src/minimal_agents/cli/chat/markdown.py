"""Renders a model's Markdown while it is still being written."""

import re

from markdown_it import MarkdownIt
from rich.markdown import Markdown

from ..output import escape_controls

# With HTML on, `List<int>` would lose its type, and an entity could spell a control character.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable("entity")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})")
_CONTINUES = re.compile(r"\s|[-*+\d]")  # an indented line, or a list's next item


def rendered(text: str) -> Markdown:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(escape_controls(text))
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # keep the model's line breaks
                child.type = "hardbreak"
    return markdown


def complete_blocks(text: str) -> int:
    """Return the length of the complete blocks in a growing text. More text cannot change them."""
    whole = position = 0
    fence, after_blank = "", False
    for line in text.splitlines(keepends=True):
        if after_blank and not fence and not _CONTINUES.match(line):
            whole = position
        fence, after_blank = _fence_after(line, fence), not line.strip()
        position += len(line)
    return whole


def tail(text: str, count: int) -> str:
    """Return the last lines, with the opening fence if they begin inside a code block."""
    lines, fence, opening = text.splitlines(keepends=True), "", ""
    for line in lines[:-count]:
        opening = opening if fence else line
        fence = _fence_after(line, fence)
    return (opening if fence else "") + "".join(lines[-count:])


def _fence_after(line: str, fence: str) -> str:
    if not (found := _FENCE.match(line)):
        return fence
    return found[1] if not fence else "" if line.strip().startswith(fence) else fence
