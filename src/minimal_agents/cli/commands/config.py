"""The `config` command: each setting's value, and where it comes from."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import msgspec

from ...contracts.text import redact
from ...folder.settings import ADDED_TO, Settings, dotenv_of
from ...paths import home
from ..defaults import VARIABLES, from_environment
from ..output import one_line, print_result, say
from ..settings import Layer, layers_for, log_of, settings_for, store_for

_HIDDEN = "(hidden)"
_SECRET_FIELDS = ("api_key", "env", "headers", "args")  # any of their values may be a key
_SECRET_NAME = re.compile("(?i)(key|token|secret|password|authorization)$")  # as in model options
_URL = re.compile(r"(\w+://|)(?:[^/]*@)?([^/?#]*)(.*)", re.DOTALL)


def show(arguments: Namespace) -> None:
    events = log_of(store_for(arguments), arguments.session) if arguments.session else []
    settings, layers = settings_for(arguments, events)[0], layers_for(arguments, events)[0]
    rows = [
        {"name": name, "value": _without_secrets(name, msgspec.to_builtins(value)), "source": where}
        for name, value, where in _values(settings, layers)
    ]
    shown = [row for row in rows if row["source"] != "default" or row["value"] not in (None, {})]
    lines = (f"{r['name']:16} {one_line(_text(r['value']), 200)}  ({r['source']})" for r in shown)
    print_result(arguments, rows, "\n".join(lines))
    if not (home() / "config.yaml").exists():
        say(f"Your own defaults can go in {home() / 'config.yaml'}.")


def _values(settings: Settings, layers: list[Layer]) -> Iterator[tuple[str, Any, str]]:
    """Yield each name, value and source. Each rule and each server is a value of its own."""
    environment = from_environment()
    for name in (field.name for field in fields(Settings)):
        value = getattr(settings, name)
        setters = [layer for layer in reversed(layers) if layer.values.get(name) is not None]
        if name in (*ADDED_TO, "mcp_servers", "sub_agents"):
            for item in value:
                yield name, item, next(s.source for s in setters if item in s.values[name])
        elif value is None and name in environment:
            path = dotenv_of(variable := VARIABLES[name])
            yield name, environment[name], variable + (f" in {path}" if path else "")
        elif setters and value is not None:
            yield name, str(value) if name in ("folder", "workspace") else value, setters[0].source
        elif value != ():
            defaults = {"mode": "ask", "strategy": settings.way_of_working}
            defaults |= {"menu": "short" if settings.folder else "auto"}
            defaults |= {"model": "local:", "workspace": str(settings.workspace)}
            yield name, defaults.get(name, value), "default"


def _without_secrets(name: str, value: Any) -> Any:
    if name in _SECRET_FIELDS and value:
        return dict.fromkeys(value, _HIDDEN) if isinstance(value, dict) else _HIDDEN
    if isinstance(value, str) and _SECRET_NAME.search(name):
        return _HIDDEN
    if name == "command" and value and (words := value.split(" ", 1))[1:]:
        value = f"{words[0]} {_HIDDEN}"  # it has arguments
    if isinstance(value, dict):
        given = ((key, item) for key, item in value.items() if item or item == 0)
        return {key: _without_secrets(key, item) for key, item in given if item is not False}
    if isinstance(value, list | tuple):
        return [_without_secrets(name, item) for item in value]
    if name in ("url", "base_url") and value and (url := _URL.match(value)):
        path = url[3].partition("?")[0] if name == "base_url" else ""  # an MCP path may be a key
        value = url[1] + url[2] + path + "..." * (path != url[3])
    return redact(value) if isinstance(value, str) else value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
