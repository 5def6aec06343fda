"""Reads YAML that people wrote: plain data only, within limits, with the line of every key."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from .contracts.errors import ConfigError
from .decoding import decode

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 40, 100_000

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9_]{0,30})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_FIXES = {
    "nesting depth": "Flatten it.",
    "mapping values are not": 'Put quotes around a value that holds ": ", or fix the indentation.',
    "escape": "Put text with backslashes in single quotes.",
    "hexdecimal": "Put text with backslashes in single quotes.",
    "quoted scalar": "Close the quote.",
    "flow": "Close the bracket, and put quotes around items that hold brackets or ${...}.",
    "expected ':'": 'Write "key: value", with an ASCII colon and a space after it.',
    "cannot start any token": "Put quotes around the value.",
}
_PASTED = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^```": "Remove the ``` lines around the YAML.",
    r"(^ *|[:-])[\xa0\u3000]": "Replace the no-break or full-width space here with a plain one.",
}

Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class YamlDocument:
    data: Any  # dicts with text keys, lists, text, numbers, booleans and None
    source: str
    lines: dict[Keys, int] = field(default_factory=dict, repr=False)

    def line(self, *keys: str | int) -> int:
        """The line of a key path such as ("servers", 0, "name"), or of its nearest parent."""
        paths = (keys[:length] for length in range(len(keys), -1, -1))
        return next((self.lines[path] for path in paths if path in self.lines), 1)

    def error(self, message: str, *keys: str | int) -> ConfigError:
        return ConfigError(f"{self.source}, line {self.line(*keys)}: {message}")


def read_yaml(path: str | Path, *, strings: bool = False) -> YamlDocument:
    return parse_yaml(read_text(path), str(path), strings=strings)


def read_text(path: str | Path) -> str:
    """Read a text file of up to 1 MB in any common encoding, with plain newlines."""
    try:
        if not Path(path).is_file():  # opening a pipe would wait for ever
            raise ConfigError(f"{path} is not a file. Check the path.")
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 2**20} MB. Split it.")
    if (decoded := decode(raw)) is None:
        raise ConfigError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return re.sub(r"\r\r?\n|\r", "\n", decoded.text.lstrip("\ufeff").removesuffix("\x1a"))


def parse_yaml(text: str, source: str = "the text", *, strings: bool = False) -> YamlDocument:
    """Only true and false are booleans: yes, no, 007 and dates stay text. `strings` keeps all."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source} is larger than {MAX_BYTES // 2**20} MB. Split it.")
    if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise ConfigError(f"{source}, line {line}: remove the control character {odd[0]!a}.")
    try:
        return _Builder(yaml.parse(text, _PARSER), source, strings).document()
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, (error.problem, error.context)))
        unclosed = re.search("quoted|flow|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        line = mark.line + 1 if mark else 1
        fix = next((f for sign, f in _FIXES.items() if sign in problem), "Check the indentation.")
        near = "\n".join(text.split("\n")[max(0, line - 2) : line])
        fix = next((f for sign, f in _PASTED.items() if re.search(sign, near, re.MULTILINE)), fix)
        raise ConfigError(f"{source}, line {line}: {problem}. {fix}") from None


class _Builder:
    """Works from the parser's events, so a limit is met before anything large is built."""

    def __init__(self, events: Iterator[Any], source: str, strings: bool) -> None:
        self._events, self._source, self._strings = events, source, strings
        self._lines: dict[Keys, int] = {}
        self._anchors: dict[str, Any] = {}
        self._values = self._characters = 0

    def document(self) -> YamlDocument:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                if not self._lines:
                    data = self._value(event, ())
                elif getattr(event, "value", None) != "":
                    raise self._error(event, "a second document starts here. Remove the ---.")
        return YamlDocument(data, self._source, self._lines)

    def _value(self, event: Any, path: Keys) -> Any:
        self._lines.setdefault(path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no anchor. Put it in quotes.")
            return self._copy(self._anchors[event.anchor], event, len(path))
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(event, f"the tag {event.tag} is not allowed. Write plain data.")
        self._count(event, len(path))
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = (
                event.value if self._strings or event.style or event.tag else _typed(event.value)
            )
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, i)) for i, item in enumerate(self._children())]
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: Keys) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key in self._children():
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error(key, "a key must be text. Put quotes around {{...}}.")
            if key.value in found:
                raise self._error(key, f"{key.value} is given twice. Keep one.")
            self._lines[(*path, key.value)] = getattr(key.start_mark, "line", 0) + 1
            found[key.value] = self._value(next(self._events), (*path, key.value))
        merged = found.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self._error(key, "<< takes a mapping, such as *defaults.")
            found = base | found
        return found

    def _copy(self, value: Any, alias: Any, depth: int) -> Any:
        self._characters += len(value) if isinstance(value, str) else 0
        self._count(alias, depth)
        if isinstance(value, dict):
            return {key: self._copy(item, alias, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, alias, depth + 1) for item in value]
        return value

    def _count(self, event: Any, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._error(event, f"it nests more than {MAX_DEPTH} levels deep. Flatten it.")
        if self._values > MAX_VALUES or self._characters > 10 * MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or 10 MB"
            raise self._error(event, f"it expands past {limit}. Use fewer aliases, or split it.")

    def _error(self, event: Any, message: str) -> ConfigError:
        return ConfigError(f"{self._source}, line {event.start_mark.line + 1}: {message}")


def _typed(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        return (float if any(number.groups()) else int)(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)
