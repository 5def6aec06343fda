"""Reads a YAML file into dataclasses. Every fault names the file, the line and a fix."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from ..contracts.errors import ConfigError
from ..contracts.text import keep_secret
from ..permission.rules import read_rule
from ..yaml_text import Keys, parse_yaml, read_text
from .settings import Amount, Count, Limits, Permissions, Route, Server, Settings

_SECTIONS = {"limits": Limits, "permissions": Permissions}
_PASTED = "mcpServers"
_RULE_KEYS = {(*at, key) for at in ((), ("permissions",)) for key in ("allow", "ask", "deny")}
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_UNSET = ("", "~", "null")
_SWITCH = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_WANTED = {bool: "true or false", Count: "a whole number from 1 up", Amount: "a number from 0 up"}


def load_settings(folder: Path) -> Settings:
    path = folder / "config.yaml"
    if not path.exists():
        raise ConfigError(f"There is no {path}. `minimal-agents init DIR` makes an agent folder.")
    settings: Settings = read_as(Settings, path)
    keep_secret(settings.api_key)
    databases = tuple(str(folder / os.path.expanduser(name)) for name in settings.databases)
    servers = tuple(
        replace(server, name=server.name or f"server{number}")
        for number, server in enumerate(settings.mcp_servers, 1)
    )
    return replace(settings, folder=folder, databases=databases, mcp_servers=servers)


def read_as(kind: Any, path: Path) -> Any:
    reader = _Reader(_fix_pasted_json(read_text(path)), str(path))
    return reader.read(kind, reader.document.data or "", ())


def _fix_pasted_json(text: str) -> str:
    """Make a pasted `mcpServers` JSON block valid YAML: add a key, and replace leading tabs."""
    if not re.search(r"(?m)^\w", text):
        return text
    text = re.sub(rf'(?m)^(?=\{{\s*"{_PASTED}")', f"{_PASTED}: ", text)
    return re.sub(r"(?m)^\t+(?=[\]}])", " ", text)


def hint(name: str, known: Collection[str]) -> str:
    swapped = [word for word in known if sorted(word) == sorted(name)]
    near = swapped or difflib.get_close_matches(name, known, 1)
    return f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(known) or 'none'}."


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        # The wanted type decides what a value means, so a keyword such as 3.10 stays as written.
        self.document = parse_yaml(text, source, strings=True)
        self._guessed = parse_yaml(text, source).data
        self._servers: set[str] = set()

    def read(self, kind: Any, value: Any, keys: Keys) -> Any:
        if get_origin(kind) in (Union, UnionType):
            kind = get_args(kind)[0]
        if kind is Any:
            return self._expand(reduce(getitem, keys, self._guessed), keys)
        if kind is Route and not isinstance(value, dict):
            return Route(keywords=self.read(tuple[str, ...], value, keys))
        if isinstance(kind, type) and is_dataclass(kind):
            return self._record(kind, value, keys)
        if get_origin(kind) is dict:
            pairs = self._mapping(value, keys).items()
            return {key: self.read(get_args(kind)[1], item, (*keys, key)) for key, item in pairs}
        if get_origin(kind) is tuple:
            return self._list(get_args(kind)[0], value, keys)
        return self._scalar(kind, value, keys)

    def _list(self, kind: Any, value: Any, keys: Keys) -> tuple[Any, ...]:
        if isinstance(value, list):
            return tuple(self.read(kind, item, (*keys, i)) for i, item in enumerate(value))
        if kind is Server and isinstance(value, dict) and _PASTED in value:
            return self._list(kind, value[_PASTED], (*keys, _PASTED))
        if isinstance(value, dict) and "name" in getattr(kind, "__dataclass_fields__", ()):
            named = ((name, self._mapping(item, (*keys, name))) for name, item in value.items())
            return tuple(self.read(kind, {"name": n, **item}, (*keys, n)) for n, item in named)
        if isinstance(value, dict):
            raise self._error("must be a list, as in [a, b].", keys)
        return () if value in _UNSET else (self.read(kind, value, keys),)

    def _record(self, kind: type, value: Any, keys: Keys) -> Any:
        values = self._fields(kind, value, keys)
        for field in fields(kind):
            if field.name not in values and field.default is field.default_factory is MISSING:
                raise self._error(f"needs the key {field.name}.", keys)
        for number, pattern in enumerate(values.get("patterns", ())):
            try:
                re.compile(pattern)
            except re.error as error:
                fault = f"has a bad pattern: {error}. Write (?P<argument>...)."
                raise self._error(fault, (*keys, "patterns", number)) from None
        if kind is Server and values.get("name"):
            if values["name"] in self._servers:
                raise self._error(f"has two servers named {values['name']}. Rename one.", keys)
            self._servers.add(values["name"])
        return kind(**values)

    def _fields(self, kind: type, value: Any, keys: Keys) -> dict[str, Any]:
        known = {f.name: f.type for f in fields(kind) if f.name not in ("folder", "workspace")}
        extra = (*_SECTIONS, _PASTED) if kind is Settings else ()
        values: dict[str, Any] = {}
        for key, item in self._mapping(value, keys).items():
            here = (*keys, key)
            if key not in known and key not in extra:
                if _PASTED in keys and not difflib.get_close_matches(key, known, 1, 0.85):
                    continue  # a setting of the program that the block was copied from
                raise self._error(f"is not a key here. {hint(key, [*known, *extra])}", here)
            if item in _UNSET:
                continue
            name = "mcp_servers" if key == _PASTED else key
            if key in _SECTIONS:
                found = self._fields(_SECTIONS[key], item, here)
            else:
                found = {name: self.read(known[name], item, here)}
            for name, read in found.items():
                if name in values and not isinstance(read, tuple):
                    raise self._error(f"sets {name} a second time. Keep one.", here)
                if read != "":
                    values[name] = values[name] + read if name in values else read
        return values

    def _mapping(self, value: Any, keys: Keys) -> dict[str, Any]:
        if isinstance(value, dict) or value in _UNSET:
            return value if isinstance(value, dict) else {}
        raise self._error('must hold "key: value" lines, with a space after the colon.', keys)

    def _scalar(self, kind: Any, value: Any, keys: Keys) -> Any:
        if not isinstance(value, str):
            raise self._error("must be one value. Put quotes around text with brackets.", keys)
        text = self._expand(value, keys)
        try:
            if {keys[:1], keys[:2]} & _RULE_KEYS:
                read_rule(text)
            plain = _SWITCH.get(text.lower(), text) if kind is bool else text
            return msgspec.convert(plain, kind, strict=False)
        except ConfigError as error:
            raise self.document.error(str(error), *keys) from None
        except msgspec.ValidationError:
            choice = get_origin(kind) is Literal
            fix = hint(text, get_args(kind)) if choice else f"Write {_WANTED.get(kind, kind)}."
            raise self._error(f"cannot be {value!r:.60}. {fix}", keys) from None

    def _expand(self, value: Any, keys: Keys) -> Any:
        def fill(found: re.Match[str]) -> str:
            escaped, name, default = found.groups()
            if escaped:
                return found[0][1:]
            if default is None and name not in os.environ:
                fix = f"Set it, or write ${{{name}:-default}}, or $${{{name}}} for that text."
                raise self._error(f"uses the variable {name}, which is not set. {fix}", keys)
            text = os.environ.get(name) or default or ""
            keep_secret(text if _SECRET_NAME.search(name) else None)
            return text

        if isinstance(value, list):
            return [self._expand(item, keys) for item in value]
        if isinstance(value, dict):
            return {key: self._expand(item, keys) for key, item in value.items()}
        return _VARIABLE.sub(fill, value) if isinstance(value, str) else value

    def _error(self, fault: str, keys: Keys) -> ConfigError:
        name = ".".join(key for key in keys if isinstance(key, str)) or "The file"
        return self.document.error(f"{name} {fault}", *keys)
