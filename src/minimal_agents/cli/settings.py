"""The command's store, and its settings from flags, the session's log and config files."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.store import Store
from ..paths import home, resolved
from ..permission.always import project_rules, rules_file
from ..runtime.runner import check_session_id
from ..stores.opening import open_store

if TYPE_CHECKING:
    from ..folder.settings import Settings
    from ..memory import Memory


def store_for(arguments: Namespace, create: bool = False) -> Store:
    if getattr(arguments, "session", None) is not None:
        check_session_id(arguments.session)
    given = arguments.store
    if given and not create and "://" not in given and not resolved(given).exists():
        raise ConfigError(f"There is no store at {given}; check --store.")
    return open_store(given or home() / "sessions.db")


def memory_at(workspace: Path, store: Store | None) -> "Memory":
    """The project is the workspace, and the repo is the git repository around it."""
    from ..folder.briefing import repository_of
    from ..memory import Memory

    project = workspace.resolve()
    repo = repository_of(project) or project
    return Memory(store, user=Path.home().name, project=str(project), repo=str(repo))


def log_of(store: Store, session: str) -> list[ev.Event]:
    if events := store.read(session):
        return events
    raise ConfigError(f"There is no session {session!r}; `minimal-agents sessions` lists them.")


def read_script(path: str) -> str:
    from ..tools.builtin import code_tool
    from ..yaml_text import read_text

    code_tool()  # it says so if the extra is missing
    if not (code := read_text(resolved(path))).strip():
        raise ConfigError(f"The script {path} is empty.")
    return code


def last_settings(events: Sequence[ev.Event]) -> dict[str, Any]:
    """Return what the command last logged in a session."""
    past = (e.settings for e in reversed(events) if isinstance(e, ev.RunStarted | ev.RunResumed))
    return next(filter(None, past), {})


def with_menu(
    settings: "Settings", logged: Mapping[str, Any] = {}
) -> tuple["Settings", dict[str, Any]]:
    """Choose the menu, and return the entry that logs the choice.

    A session keeps its menu while its model stays the same, so that its requests begin alike and
    a replay asks no server. One that began before there were menus has the short one.
    """
    from ..folder.menu import menu_for

    model = settings.model or os.environ.get("LLM_MODEL_ID")
    basis = [model, settings.context_window, settings.calling, settings.menu]
    earlier = logged.get("chosen_menu", {"menu": "short", "for": [*basis[:-1], None]})
    kept = logged and earlier["for"] == basis
    menu = earlier["menu"] if kept else menu_for(replace(settings, model=model))
    return replace(settings, menu=menu), {"chosen_menu": {"menu": menu, "for": basis}}


def settled(
    settings: "Settings",
    flags: dict[str, Any],
    events: Sequence[ev.Event],
    announce: Callable[[str], None],
    resumes: bool,
) -> tuple["Settings", dict[str, Any]]:
    """Choose a session's model, menu and strategy. Return them with the flags to log."""
    from ..folder.assembly import with_model

    if not settings.model:
        settings = with_model(settings, announce)
        flags = flags | {"model": settings.model}
    settings, chosen = with_menu(settings, last_settings(events))
    if resumes:  # a run must resume with its original strategy, whatever config.yaml says now
        began = last_settings([event for event in events if isinstance(event, ev.RunStarted)])
        settings = replace(settings, strategy=began.get("began_as", settings.strategy))
    return settings, flags | chosen | {"began_as": settings.way_of_working}


class Layer(NamedTuple):
    source: str
    values: Mapping[str, Any]


def settings_for(
    arguments: Namespace, events: Sequence[ev.Event] = ()
) -> tuple["Settings", dict[str, Any]]:
    """Return the settings, and the flags to log in the session. Each config is read afresh."""
    from ..folder.settings import Settings, layered

    (defaults, config, project, *_), flags = layers_for(arguments, events)
    settings = Settings(**layered(defaults.values, config.values))
    settings = settings.overridden(project.values).overridden(flags)
    folder = Path(flags["folder"]) if "folder" in flags else None
    return replace(settings, folder=folder, workspace=Path(flags["workspace"])), flags


def layers_for(
    arguments: Namespace, events: Sequence[ev.Event] = ()
) -> tuple[list[Layer], dict[str, Any]]:
    """Return the sources of settings, the weakest first, and the flags to log in the session."""
    from ..folder.settings import Settings, layered, read_folder
    from .defaults import user_defaults

    names = [field.name for field in fields(Settings)]
    remembered = {k: v for k, v in last_settings(events).items() if k in names}
    given = {k: v for k in names if (v := getattr(arguments, k, None)) is not None}
    for key in given.keys() & {"databases", "add_dirs"}:
        given[key] = [str(resolved(path)) for path in given[key]]
    merged = layered({"workspace": "."} | remembered, given)
    flags = {key: value for key, value in merged.items() if value is not None}
    for key in flags.keys() & {"workspace", "folder"}:
        flags[key] = str(resolved(flags[key]))
    if re.match(r"([^/]*//)?[^/]*@", flags.get("base_url", "")):
        raise ConfigError("The base URL holds a password, which would be logged; use LLM_API_KEY.")
    if not (workspace := Path(flags["workspace"])).is_dir():
        raise ConfigError(f"The workspace {workspace} is not a folder; check --workspace.")
    folder = Path(flags["folder"]) if "folder" in flags else None
    config = read_folder(folder) if folder else {}
    return [
        Layer(str(home() / "config.yaml"), user_defaults(folder, layered(config, flags))),
        Layer(str(folder / "config.yaml") if folder else "", config),
        Layer(str(rules_file(workspace)), {"allow": project_rules(workspace)}),
        Layer("the session", remembered),
        Layer("flag", given),
    ], flags
