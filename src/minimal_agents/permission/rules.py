"""A rule names calls: `write_file`, `mcp_*`, `zone:files(path=docs/*)` or `run_command(git *)`.

A level of access may follow the name, as in `run_command:network(pip install *)`.
"""

import difflib
import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..contracts.errors import ConfigError
from ..contracts.text import as_text
from ..contracts.tools import Gated
from . import braces
from .access import ELEVATED, LEVELS, access_of, includes

_RULE = re.compile(
    rf"(?P<zone>zone:)?(?P<name>[^\s()]+?)(?::(?P<access>{'|'.join(LEVELS)}))?"
    r"(?:\((?P<pattern>.+)\))?",
    re.DOTALL,
)
_WILDCARD = re.compile(r"(?<!\\)\*")
_PROGRAM_PATH = re.compile(r"[^ =]*/[^=]*")
_INNER_SPACE = "\0"  # stands for a space inside a word; no command can hold this character
_CONDITION = re.compile(r"\s*(\w+)(\s*(?:[<>!]=?|==)|\s+=|=)(.*)", re.DOTALL)
_FURTHER_ARGUMENT = re.compile(r"(?:,|\band\b)\s*(\w+)\s*[=<>]")
_NUMBER_PATTERN = re.compile(r"[-+*.\de]+")
_PATH_ARGUMENT = re.compile(r"path|file|folder|dir", re.IGNORECASE)
_ROUTE = re.compile(r"(?<![^/])\[+[\w.=-]+\]+")  # web frameworks name folders [id] or [[...slug]]
_OPEN_SCHEMA = ("additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref")
_ONLY_TEXT = (
    "a pattern matches the text of one argument, as in name=value, and only * is special. "
    "It cannot compare."
)


@dataclass(frozen=True)
class Rule:
    text: str
    name: str
    of_zone: bool
    pattern: str | None
    is_guard: bool = False  # a deny or ask rule, whose pattern is also read as a glob
    access: str = ""

    def covers(self, tool: Gated) -> bool:
        names = [tool.zone] if self.of_zone else [tool.name, *tool.also_called]
        return any(_matches(self.name, name) for name in names)

    def reaches(self, tool: Gated, arguments: Mapping[str, Any]) -> bool:
        """Whether the rule is for this call's level of access.

        A deny or ask rule binds its level and those above. An allow rule reaches `network` or
        `full` only by naming it, so that a rule written for the sandbox never opens it.
        """
        if (access := access_of(tool, arguments)) is None:
            return not self.access
        if self.is_guard:
            return any(includes(a, self.access or "read") for a in (access, arguments["access"]))
        named = access in ELEVATED and self.pattern == f"access={access}"
        return named or includes(self.access or "write", access)

    def fits(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the pattern matches the text of its argument."""
        if self.pattern is None:
            return True
        name, pattern = self._subject(arguments)
        if name not in arguments:
            return False
        text, forms = as_text(arguments[name]), self._choices(pattern)
        if name == "command":
            forms |= {form.replace("\\ ", " ") for form in forms}
        as_glob = self.is_guard and _PATH_ARGUMENT.search(name)
        return any(_matches(f, text) or (as_glob and _matches_as_glob(f, text)) for f in forms)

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

    def _choices(self, pattern: str) -> set[str]:
        return {pattern, *braces.expand(pattern)} if self.is_guard else {pattern}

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


def read_rule(text: str, is_guard: bool = False) -> Rule:
    found = _RULE.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found:
        raise ConfigError(
            f"{text!r} is not a rule. Write a tool's name or zone:NAME, with a pattern if you "
            "like, as in run_command(git *) or write_file(path=docs/*)."
        )
    access = found["access"] or ""
    rule = Rule(found[0], found["name"], bool(found["zone"]), found["pattern"], is_guard, access)
    try:
        rule._choices(rule.pattern or "")
    except ValueError as error:
        raise ConfigError(f"The rule {rule.text} cannot be used. {error}") from None
    return rule


class Described(Gated, Protocol):
    def get_schema(self) -> dict[str, Any]: ...


def why_never_matches(rule: Rule, tools: Sequence[Described], complete: bool) -> str:
    """Say why a rule can match no call of these tools, or return "" if it may match one.

    If the list is not `complete`, an unknown name counts only when it resembles a known one.
    """
    if covered := [tool for tool in tools if rule.covers(tool)]:
        faults = [_fault_of_pattern(rule, tool) for tool in covered]
        return faults[0] if all(faults) else ""
    if rule.name.startswith("mcp") and not any(tool.zone == "mcp" for tool in tools):
        return ""  # no server is connected, so the names of its tools are unknown
    known = {tool.zone if rule.of_zone else tool.name for tool in tools}
    near = difflib.get_close_matches(rule.name, known, n=1, cutoff=0.6 if complete else 0.8)
    if not (near or complete):
        return ""
    kind = "in that zone" if rule.of_zone else "with that name"
    return f"the agent has no tool {kind}." + "".join(f" Did you mean {name}?" for name in near)


def _fault_of_pattern(rule: Rule, tool: Described) -> str:
    if rule.access and not hasattr(tool, "access_level"):
        return f"{tool.name} has no levels of access."
    if rule.pattern is None:
        return ""
    schema = tool.get_schema()
    fields, is_open = schema.get("properties", {}), any(map(schema.get, _OPEN_SCHEMA))
    if not (fields or is_open):
        return f"{tool.name} has no arguments. Leave out the brackets."
    name, pattern = rule._subject(fields)
    if condition := _CONDITION.fullmatch(rule.pattern):
        word, operator, rest = condition.groups()
        if operator != "=":
            if word in fields or (name != "command" and _NUMBER_PATTERN.fullmatch(rest.strip())):
                return _ONLY_TEXT
        elif word not in fields:
            if is_open or (name == "command" and word.isupper()):  # a command may set a variable
                return ""
            return f"{tool.name} has no argument {word}. It has: {', '.join(fields)}."
    if any(word in fields for word in _FURTHER_ARGUMENT.findall(pattern)):
        return _ONLY_TEXT
    field = fields.get(name)
    forms = field.get("anyOf", [field]) if isinstance(field, dict) else [{}]
    default = (
        [{"const": field["default"]}] if isinstance(field, dict) and "default" in field else []
    )
    if any(_may_match(c, form) for c in rule._choices(pattern) for form in (*forms, *default)):
        return ""
    if set(pattern) & set("<>=!"):
        return _ONLY_TEXT
    return f"no value of {name} is written as {pattern}."


def _may_match(pattern: str, schema: Any) -> bool:
    """Whether the pattern can match the text of a value that fits the schema."""
    match schema:
        case {"enum": options}:
            pass
        case {"const": only}:
            options = [only]
        case {"type": "boolean" | "null" as kind}:
            options = [True, False] if kind == "boolean" else [None]
        case {"type": "integer" | "number"}:
            return bool(_NUMBER_PATTERN.fullmatch(pattern.removesuffix(" *")))
        case _:
            return True
    return any(_matches(pattern, as_text(option)) for option in options)


def literal(text: str) -> str:
    """A pattern that matches this text alone."""
    return text.replace("*", r"\*")


def _matches(pattern: str, text: str) -> bool:
    bare = pattern.endswith(" *") and _compiled(pattern[:-2]).match(text)  # `git *` covers `git`
    return bool(bare or _compiled(pattern).match(text))


def _matches_as_glob(pattern: str, path: str) -> bool:
    """Match with `?`, `[abc]`, a leading `./`, and a `**/` that may stand for no folder."""
    pattern = re.sub(r"\\([][()*?])", r"[\1]", pattern.removeprefix("./")).replace("[^", "[!")
    first, *others = re.split(r"(?<![^/])\*\*/", pattern)
    forms = {first}
    for part in others:
        forms = {form + folders + part for form in forms for folders in ("", "*/")}
    forms |= {_ROUTE.sub(lambda name: name[0].replace("[", "[[]"), form) for form in forms}
    return any(fnmatch.fnmatchcase(path, form) or _matches(form, path) for form in forms)


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    only_stars = re.sub(r"[\[?]|\\\*", lambda special: f"[{special[0][-1]}]", pattern)
    return re.compile(fnmatch.translate(only_stars))
