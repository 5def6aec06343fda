"""Finds the git repository around a workspace, of which commands need more than the workspace."""

import contextlib
import os
from pathlib import Path

from ..files.listings import is_ignored
from ..files.workspace import Workspace
from .toolchains import real


def surrounding(workspace: Workspace) -> Workspace | None:
    """Return the repository of which the workspace is a subfolder, with the same secrets hidden.

    A repository that ignores the workspace, or that holds the whole home folder, is not its own.
    """
    root = workspace.root
    top = next((p for p in (root, *root.parents) if os.path.lexists(p / ".git")), root)
    hidden = [real(root / os.path.expanduser(entry)) for entry in workspace.hidden]
    if top == root or real(Path.home()).is_relative_to(top) or is_ignored(root, top):
        return None
    if any(map(top.is_relative_to, hidden)) or not os.access(top, os.R_OK | os.X_OK):
        return None
    return workspace.beside(top)


def git_folders(top: Path) -> list[Path]:
    """Return where git keeps the data of a linked worktree or a submodule.

    A command may have written the `.git` file, so the folder that it names must confirm it.
    """
    with contextlib.suppress(OSError, ValueError):
        own = real(top / _line(top / ".git").removeprefix("gitdir: "))
        if any(own.is_relative_to(above / ".git/modules") for above in top.parents):
            return [own]
        if not own.is_relative_to(top) and real(own / _line(own / "gitdir")) == top / ".git":
            return [own.parent.parent] if own.parent.name == "worktrees" else []
    return []


def _line(file: Path) -> str:
    if not file.is_file():
        raise FileNotFoundError(file)
    return file.read_text("utf-8").strip()
