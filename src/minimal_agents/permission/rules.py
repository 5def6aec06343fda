"""A rule names calls: `write_file`, `mcp_*`, `zone:files(path=docs/*)` or `run_command(git *)`."""

import fnmatch
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.text import as_text
from ..contracts.tools import Gated

_RULE = re.compile(r"(?P<zone>zone:)?(?P<name>[^\s()]+)(?:\((?P<pattern>.+)\))?", re.DOTALL)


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
        """A pattern is for the argument that it names, or else for the first."""
        if self.pattern is None:
            return True
        name, _, pattern = self.pattern.partition("=")
        if name not in arguments:
            name, pattern = next(iter(arguments), ""), self.pattern
        return name in arguments and _matches(pattern, as_text(arguments[name]))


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
