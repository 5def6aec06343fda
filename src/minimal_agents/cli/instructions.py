"""Reads a project's instructions for agents, from AGENTS.md or CLAUDE.md."""

import os
from pathlib import Path

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolError
from ..folder.assembly import hidden
from ..folder.settings import Settings
from ..tools.builtin.files.disk import hidden_error, holds_key
from ..tools.builtin.files.workspace import Workspace
from ..tools.builtin.shell.repository import surrounding
from ..yaml_text import read_text
from .output import say

_MAX_CHARACTERS = 32_000  # of all the files together


def instructions(settings: Settings, store: object) -> list[str]:
    """Return each file's text under its name, the outermost first.

    The short menu has only the workspace's own AGENTS.md. Past the limit, nearer files win.
    """
    try:
        own = Workspace(settings.workspace, hidden(settings, store))
    except ConfigError:  # the workspace is itself hidden, which an agent with no file tools allows
        return []
    full = settings.menu == "full"
    around = surrounding(own) if full else None  # as much of the repository as commands see
    here, top = own.root, (around or own).root
    names = ("AGENTS.md", "CLAUDE.md") if full else ("AGENTS.md",)
    sections, left, seen = list[str](), _MAX_CHARACTERS, set[Path]()
    for folder in (p for p in (here, *here.parents) if p.is_relative_to(top)):
        if not (path := next((folder / n for n in names if os.path.exists(folder / n)), None)):
            continue
        name = Path(os.path.relpath(path, here)).as_posix()
        try:  # a symlink must not reveal a hidden file, or one outside the repository
            real = (around or own).resolve(str(path))
            for inner in (p for p in (path, real) if p.is_relative_to(here)):
                if real.is_relative_to(here):  # the user's patterns start at the workspace
                    own.resolve(str(inner))
            text = "" if real in seen else read_text(real)
            if holds_key(text.encode(errors="replace")):
                raise hidden_error(name)
        except (ConfigError, ToolError) as error:
            say(f"Warning: {name} is left out. {error}")
            continue
        if len(text) > left:
            say(f"Warning: only the first {left:,} characters of {name} are used.")
        if used := text[:left].strip():
            sections.insert(0, f"From {name}:\n{used}")
        left -= min(len(text), left)
        seen.add(real)
    return sections
