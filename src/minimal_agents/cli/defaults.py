"""The user's own defaults: config.yaml under MINIMAL_AGENTS_HOME, which all else outranks."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..folder.settings import Limits, Model, Permissions, provider_of, read_config
from ..paths import home

VARIABLES = {"model": "LLM_MODEL_ID", "base_url": "LLM_BASE_URL", "api_key": "LLM_API_KEY"}
# These describe one server, and the key must reach no other.
_OF_THE_SERVER = {"base_url", "api_key", "profile", "fallbacks", "calling", "context_window"}
# An agent folder takes the user's model, limits and rules, and keeps its own prompt and tools.
_FOR_ANY_AGENT = {field.name for kind in (Model, Limits, Permissions) for field in fields(kind)}
_FOR_ANY_AGENT = _FOR_ANY_AGENT - {"domains", "add_dirs"} | {"prices", "memory"}


def from_environment() -> dict[str, str]:
    return {key: os.environ[name] for key, name in VARIABLES.items() if os.environ.get(name)}


def user_defaults(folder: Path | None, above: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that apply beneath the environment and the settings `above`."""
    if folder == home() or not (home() / "config.yaml").exists():
        return {}
    defaults, environment = read_config(home()), from_environment()
    chosen = environment | {key: value for key, value in above.items() if value}
    if _names_another_server(chosen, defaults):
        dropped = _OF_THE_SERVER | ({"model"} if provider_of(defaults) == "local" else set())
    else:
        dropped = set()
    dropped |= environment.keys()
    kept = _FOR_ANY_AGENT if folder else defaults.keys()
    return {key: value for key, value in defaults.items() if key in kept - dropped}


def _names_another_server(chosen: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    if "base_url" in chosen:
        return bool(chosen["base_url"] != defaults.get("base_url"))
    if "model" not in chosen or provider_of(chosen) == provider_of(defaults):
        return False
    return bool(provider_of(chosen)) or "base_url" not in defaults
