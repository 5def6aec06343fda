"""Parses a model's Markdown into a tree that the page builds elements from. It never makes HTML."""

import contextlib
import re
import time
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

Tree = list[Any]  # each item is text, or [tag, attributes, *items]

MAX_CHARACTERS = 200_000  # a longer text is shown as it is
_MAX_DEPTH = 60
_MAX_SECONDS = 1  # of CPU time; a model that repeats `[` could take 20
_WEB_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^\s*`\[\\][^*`\[\\\n]*+)(?<!\s)\*\*")
_WIDE_PUNCTUATION = re.compile(r"[\u2018-\u201d\u3001-\u303f\uff01-\uff65]")


def _check_time(state: StateInline, silent: bool) -> bool:
    if time.thread_time() > state.env["deadline"]:
        raise TimeoutError
    return False


def _bold_with_wide_punctuation(state: StateInline, silent: bool) -> bool:
    """Read `**注意：**这` as bold. CommonMark wants a space after it, and Chinese has none."""
    found = _BOLD.match(state.src, state.pos, state.posMax)
    if not (found and _WIDE_PUNCTUATION.search(found[1][0] + found[1][-1])):
        return False
    if not silent:
        state.push("strong_open", "strong", 1)
        state.push("text", "", 0).content = found[1]
        state.push("strong_close", "strong", -1)
    state.pos = found.end()
    return True


_parser = MarkdownIt("js-default")  # CommonMark with tables and strikethrough; HTML stays text
_parser.inline.ruler.before("newline", "time", _check_time)
_parser.inline.ruler.before("emphasis", "wide_bold", _bold_with_wide_punctuation)


@lru_cache(maxsize=256)
def tree_of(text: str) -> Tree:
    """Parse CommonMark with tables. A picture becomes a link, so that nothing is fetched."""
    if len(text) <= MAX_CHARACTERS:
        with contextlib.suppress(TimeoutError):
            return _tree(_parser.parse(text, {"deadline": time.thread_time() + _MAX_SECONDS}))
    return [["pre", {}, text]]


def _tree(blocks: list[Token]) -> Tree:
    nested: list[Tree] = [[]]
    for block in blocks:
        for token in block.children or [block]:
            if token.hidden:  # the paragraph of a tight list's item
                continue
            if token.nesting < 0:
                nested.pop()
            elif token.nesting == 0:
                nested[-1].append(_leaf(token))
            elif len(nested) > _MAX_DEPTH:
                nested.append(nested[-1])
            else:
                nested[-1].append(element := _element(token))
                nested.append(element)
    return nested[0]


def _element(token: Token) -> Tree:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    if align := str(token.attrs.get("style", "")).removeprefix("text-align:"):
        return [token.tag, {"align": align}]
    return [token.tag, {"start": token.attrs["start"]} if "start" in token.attrs else {}]


def _link(address: str) -> Tree:
    return ["a", {"href": address}] if _WEB_LINK.match(address) else ["span", {"title": address}]


def _leaf(token: Token) -> Tree | str:
    match token.type:
        case "fence" | "code_block":
            return ["pre", {"language": token.info.strip()}, token.content.removesuffix("\n")]
        case "code_inline":
            return ["code", {}, token.content]
        case "image":
            address = str(token.attrs["src"])
            return [*_link(address), token.content or address[:200]]
        case "softbreak" | "hardbreak" | "hr":
            return [token.tag, {}]
    return token.content
