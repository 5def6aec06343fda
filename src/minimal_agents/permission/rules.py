"""A rule names calls: `write_file`, `mcp_*`, `zone:files(path=docs/*)` or `run_command(git *)`."""

import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.text import as_text
from ..contracts.tools import Gated

_RULE = re.compile(r"(?P<zone>zone:)?(?P<name>[^\s()]+)(?:\((?P<pattern>.+)\))?", re.DOTALL)
_WILDCARD = re.compile(r"(?<!\\)\*")
_PROGRAM_PATH = re.compile(r"[^ =]*/[^=]*")
_INNER_SPACE = "\0"  # stands for a space inside a word; no command can hold this character


@dataclass(frozen=True)
class Rule:
    text: str
    name: str
    of_zone: bool
    pattern: str | None

    def covers(self, tool: Gated) -> bool:
        names = [tool.zone] if self.of_zone else [tool.name, *tool.also_called]
        return any(_matches(self.name, name) for name in names)

    def fits(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the pattern matches the text of its argument."""
        if self.pattern is None:
            return True
        name, pattern = self._subject(arguments)
        forms = {pattern, pattern.replace("\\ ", " ")} if name == "command" else {pattern}
        return name in arguments and any(_matches(f, as_text(arguments[name])) for f in forms)

    def fits_words(self, arguments: Mapping[str, Any], words: Sequence[str]) -> bool:
        """Like `fits` for one simple command, but a space in the pattern must separate words."""
        name, pattern = self._subject(arguments)
        if self.pattern is None or name != "command":
            return self.fits(arguments)
        text = " ".join(
            word if _spells_out(pattern, word, place) else word.replace(" ", _INNER_SPACE)
            for place, word in enumerate(words)
        )
        return _matches(pattern, text) or _matches(pattern.replace("\\ ", _INNER_SPACE), text)

    def _subject(self, arguments: Mapping[str, Any]) -> tuple[str, str]:
        """Return the argument that the pattern names, or else the first, and its pattern."""
        name, _, pattern = (self.pattern or "").partition("=")
        if name in arguments:
            return name, pattern
        return next(iter(arguments), ""), self.pattern or ""


def _spells_out(pattern: str, word: str, place: int) -> bool:
    """Whether the pattern's plain spaces may stand for those inside this word.

    They may in a program's path, and in the arguments of a pattern with no wildcard, which is how
    chat stores a quoted argument. Before a wildcard, joining words would change what follows them.
    """
    if place == 0:
        return bool(_PROGRAM_PATH.fullmatch(word)) and f"{pattern} ".startswith(f"{literal(word)} ")
    return not _WILDCARD.search(pattern) and f" {literal(word)} " in f" {pattern} "


def read_rule(text: str) -> Rule:
    found = _RULE.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found:
        raise ConfigError(
            f"{text!r} is not a rule. Write a tool's name or zone:NAME, with a pattern if you "
            "like, as in run_command(git *) or write_file(path=docs/*)."
        )
    return Rule(found[0], found["name"], bool(found["zone"]), found["pattern"])


def literal(text: str) -> str:
    """A pattern that matches this text alone."""
    return text.replace("*", r"\*")


def _matches(pattern: str, text: str) -> bool:
    bare = pattern.endswith(" *") and _compiled(pattern[:-2]).match(text)  # `git *` covers `git`
    return bool(bare or _compiled(pattern).match(text))


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    only_stars = re.sub(r"[\[?]|\\\*", lambda special: f"[{special[0][-1]}]", pattern)
    return re.compile(fnmatch.translate(only_stars))
