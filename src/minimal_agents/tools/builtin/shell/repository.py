"""Finds the git repository around a workspace, of which commands need more than the workspace."""

import contextlib
from pathlib import Path

from ..files.workspace import Workspace
from .toolchains import real


def surrounding(workspace: Workspace) -> Workspace | None:
    """Return the repository of which the workspace is a subfolder, with the same secrets hidden."""
    top = workspace.repository()
    return None if top == workspace.root else workspace.beside(top)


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
