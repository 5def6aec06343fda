"""Copies of a workspace, with only what a file tool would list."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..contracts.errors import ConfigError
from ..tools.builtin.files.disk import contents, holds_key
from ..tools.builtin.files.workspace import Workspace

MAX_ENTRIES, MAX_MEGABYTES = 20_000, 200


class Original:
    def __init__(self, workspace: Workspace) -> None:
        self._root, size = workspace.root, 0
        self._names: list[str] = []
        for name in workspace.walk(self._root):
            path = self._root / name
            plain = path.is_file() and not path.is_symlink()
            size += path.stat().st_size if plain else 0
            if len(self._names) >= MAX_ENTRIES or size > MAX_MEGABYTES * 2**20:
                raise ConfigError(
                    f"Each case gets a copy of {self._root}, which holds more than {MAX_ENTRIES:,} "
                    f"files or {MAX_MEGABYTES} MB. Name a smaller --workspace, or --hide some."
                )
            if not plain or (os.access(path, os.R_OK) and not holds_key(contents(path))):
                self._names.append(name)

    def copy_to(self, root: Path) -> None:
        for name in self._names:
            source, copy = self._root / name, root / name
            if source.is_symlink():  # made relative, or it could lead back to the original
                target = os.path.relpath(os.path.realpath(source), source.parent)
                copy.symlink_to(target, source.is_dir())
            elif source.is_dir():
                copy.mkdir()
            elif source.is_file():
                shutil.copy2(source, copy)


def write_files(root: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode(errors="replace"))
