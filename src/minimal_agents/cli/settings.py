"""From flags, what a session remembers and the environment, to an agent."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..agents import ChecklistAgent, MinimalAgent, PlanAndExecuteAgent, ReActAgent
from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.store import Store, check_session_id
from ..core import AgentBase, AgentConfig, HelloAgentsLLM
from ..paths import home, resolved
from ..session.stores import open_store
from ..tools import Tool, builtin
from .output import say

_RULES = ("allow", "ask", "deny")
_LISTS = (*_RULES, "hide", "domain")  # a later flag adds to these, and replaces the others
_REMEMBERED = (
    *("workspace", "db", "model", "base_url", "mode", "max_turns", "strategy"),
    *("network", "sandbox", *_LISTS),
)
_TURNS = 50
_STRATEGIES: dict[str, type[AgentBase]] = {
    "minimal": MinimalAgent,
    "react": ReActAgent,
    "plan": PlanAndExecuteAgent,
    "checklist": ChecklistAgent,
}


def store_for(arguments: Namespace, create: bool = False) -> Store:
    if getattr(arguments, "session", None) is not None:
        check_session_id(arguments.session)
    given = arguments.store
    if given and not create and "://" not in given and not resolved(given).exists():
        raise ConfigError(f"There is no store at {given}; check --store.")
    return open_store(given or home() / "sessions.db")


def log_of(store: Store, session: str) -> list[ev.Event]:
    if events := store.read(session):
        return events
    raise ConfigError(f"There is no session {session!r}; `minimal-agents sessions` lists them.")


def settings_for(arguments: Namespace, events: list[ev.Event]) -> dict[str, Any]:
    """A flag, then what the session last used, then the environment."""
    remembered = (
        e.settings for e in reversed(events) if isinstance(e, ev.RunStarted | ev.RunResumed)
    )
    settings = dict(next(filter(None, remembered), {}))
    given = {k: v for k in _REMEMBERED if (v := getattr(arguments, k, None)) is not None}
    if "model" in given and "base_url" not in given and _names_its_server(given["model"]):
        settings.pop("base_url", None)
    if "base_url" in given and settings.get("model", "").startswith("local:"):
        del settings["model"]
    for key in given.keys() & _LISTS:
        given[key] = list(dict.fromkeys([*settings.get(key, ()), *given[key]]))
    settings = {"workspace": "."} | settings | given
    settings["workspace"] = str(resolved(settings["workspace"]))
    settings["db"] = [str(resolved(path)) for path in settings.get("db", ())]
    if re.match(r"([^/]*//)?[^/]*@", settings.get("base_url", "")):
        raise ConfigError("The base URL holds a password, which would be logged; use LLM_API_KEY.")
    if not settings.get("model"):
        settings["model"] = os.environ.get("LLM_MODEL_ID") or _default_model(settings)
    return settings


def _names_its_server(spec: str) -> bool:
    from ..providers.profiles import PROFILES

    return spec.partition(":")[0] in {"local", *PROFILES}


def _default_model(settings: dict[str, Any]) -> str:
    if settings.get("base_url") or os.environ.get("LLM_BASE_URL"):
        raise ConfigError("A base URL is set, but no model; name one with --model or LLM_MODEL_ID.")
    say("No model is configured, so the embedded one is used. Choose another with --model.")
    return "local:"


def agent_for(settings: dict[str, Any], store: Store) -> AgentBase:
    workspace = Path(settings["workspace"])
    if not workspace.is_dir():
        raise ConfigError(f"The workspace {workspace} is not a folder; check --workspace.")
    turns = settings.get("max_turns", _TURNS)
    config = AgentConfig(
        max_tool_iterations=turns,
        max_react_steps=turns,
        mode=settings.get("mode"),
        **{key: settings.get(key, ()) for key in _RULES},
    )
    return _STRATEGIES[settings.get("strategy", "minimal")](
        "assistant",
        HelloAgentsLLM(model=settings["model"], base_url=settings.get("base_url")),
        tools=_tools(settings, [*settings.get("hide", ()), *_our_own(store)]),
        config=config,
        store=store,
    )


def _tools(settings: dict[str, Any], hidden: list[str | Path]) -> Iterator[Tool]:
    workspace = settings["workspace"]
    yield builtin.CalculatorTool()
    yield from builtin.file_tools(workspace, hidden=hidden)
    network, sandbox = settings.get("network", False), settings.get("sandbox", True)
    yield builtin.command_tool(workspace, hidden=hidden, network=network, sandbox=sandbox)
    if settings["db"]:
        yield builtin.database_tool(*settings["db"])
    yield builtin.summary_tool()
    if settings.get("domain"):
        yield builtin.fetch_tool(settings["domain"])


def _our_own(store: Store) -> list[Path]:
    """State that no tool may see, even when it lies inside the workspace."""
    path = getattr(store, "path", None)
    files = [Path(f"{path}{end}") for end in ("", "-wal", "-shm", "-writers")] if path else []
    return [home(), *files]
