"""Builds the bubblewrap command line that confines a command to the workspace."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from ... import paths
from ...contracts.tools import ToolError, ToolErrorCode
from . import toolchains
from .toolchains import real
from .workspace import Workspace

# No --new-session: the caller starts one, and a second would leave the group that it kills.
_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_DEVICES = ("--proc", "/proc", "--dev", "/dev")
_NOT_TOOLCHAINS = ("/usr/src", "/usr/local/src", "/usr/local/etc")
_NOTICE = "# This file is hidden from commands, as it may hold secrets.\n"
_GIT_LAYOUT = re.compile(
    r"^\s*(\[[\w.-]+|(?:repositoryformatversion|filemode|ignorecase|symlinks|autocrlf|eol"
    r"|objectformat|refstorage|worktree)\s*=[\w ./-]*)",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_MOUNTS = 2_000  # bubblewrap takes 9,000 arguments


class Sandbox:
    def __init__(self, workspace: Workspace, network: bool, visible: Iterable[Path] = ()) -> None:
        self._visible = [path.absolute() for path in visible]
        self._workspace, self._root, self._network = workspace, workspace.root, network
        self._hidden = [real(self._root / os.path.expanduser(entry)) for entry in workspace.hidden]

    @cached_property
    def obstacle(self) -> str:
        """Why there is no sandbox here, or nothing if there is one."""
        if sys.platform != "linux":
            return "bubblewrap runs only on Linux"
        if not self._program:
            return "bubblewrap (bwrap) is not installed"
        trial = [self._program, *_ISOLATION, "--ro-bind", "/", "/", *_DEVICES, "/bin/sh", "-c", ":"]
        try:
            done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap cannot start ({error})"
        complaint = done.stderr.decode(errors="replace").strip()
        return f"bubblewrap cannot start ({complaint})" if done.returncode else ""

    @cached_property
    def _program(self) -> str:
        folders = os.pathsep.join(map(str, toolchains.search_path(self._root)))
        return shutil.which("bwrap", path=folders) or ""

    @cached_property
    def _toolchains(self) -> tuple[set[Path], set[Path]]:
        return self._locate([*toolchains.system(), *toolchains.on_path(self._root)])

    def _locate(self, wanted: Iterable[Path]) -> tuple[set[Path], set[Path]]:
        """Real paths, so that a mask has one place to cover, and the links that lead to them."""
        home, places, links = real(Path.home()), set[Path](), set[Path]()
        for path in set(wanted):
            place = real(path)
            too_wide = home.is_relative_to(place) or self._root.is_relative_to(place)
            if os.path.exists(place) and (not too_wide or place == Path("/usr")):
                places.add(place)
                links.update(toolchains.links_to(path))
        return _outermost(p for p in places if not p.is_relative_to(self._root)), links

    def prepare(self, cleanup: contextlib.ExitStack) -> list[str]:
        """What goes before one command. Close `cleanup` when the command has ended."""
        root, home, state = self._root, real(Path.home()), paths.home()
        state.mkdir(parents=True, exist_ok=True)
        stand_ins = Path(cleanup.enter_context(tempfile.TemporaryDirectory("", "masks-", state)))
        secrets, read_only = self._workspace.protected()
        secrets += [p for git in read_only if git.name == ".git" for p in _submodule_configs(git)]
        read_only += self._workspace.read_only  # which may not exist yet
        named = [*secrets, *self._hidden, state, *map(Path, _NOT_TOOLCHAINS)]
        # A hidden folder around the workspace hides only the neighbours.
        around = {p for p in map(real, named) if p in root.parents}
        hidden = _outermost(p for p in map(real, named) if p not in around and os.path.exists(p))
        places, links = self._locate([*toolchains.for_project(root), *self._visible])
        places = _outermost(p for p in places | self._toolchains[0] if not _under(p, hidden))
        locked = {
            p for p in map(real, read_only) if p.is_relative_to(root) and not _under(p, hidden)
        }
        if any(root.is_relative_to(real(p)) for p in read_only):
            locked = {root}
        locked = _outermost(locked)
        for path in locked:
            _reserve(path, cleanup)

        visible = {root, *places}
        masks = {p for p in hidden | around if _under(p, visible)}
        mounts: dict[Path, list[str | Path]] = {
            p: ["--tmpfs"] for p in (Path("/tmp"), home) if p.parent != p and not _under(p, visible)
        }
        for link in links | self._toolchains[1] | set(toolchains.links_to(Path.home())):
            if not _under(link, visible | hidden):
                mounts[link] = ["--symlink", os.readlink(link)]
        # A mount point cannot be renamed, so no protected path can be moved from under its rule.
        pins = {p for path in masks | locked for p in path.parents if p.is_relative_to(root)}
        mounts |= {p: ["--bind", p] for p in pins | {root} if not _under(p, locked)}
        mounts |= {p: ["--ro-bind", p] for p in places | locked}
        folders = {p for p in masks if p.is_dir()}
        mounts |= {p: ["--tmpfs"] for p in folders}
        for number, path in enumerate(masks - folders):
            (stand_ins / str(number)).write_text(_stand_in(path), "utf-8")
            mounts[path] = ["--ro-bind", stand_ins / str(number)]
        if len(mounts) > _MAX_MOUNTS:
            message = f"The sandbox can protect {_MAX_MOUNTS} paths, and here are {len(mounts)}."
            advice = "Ask the user to hide whole folders instead of their files."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)

        line: list[str | Path] = [self._program, *_ISOLATION, *_DEVICES]
        line += ["--share-net"] if self._network else []
        for path in sorted(mounts):  # parents first
            line += [*mounts[path], path]
        for path in (*folders, Path("/")):
            line += ["--remount-ro", path]
        return [*map(str, line), "--chdir", str(root), "--"]


def _under(path: Path, folders: set[Path]) -> bool:
    return not folders.isdisjoint((path, *path.parents))


def _outermost(found: Iterable[Path]) -> set[Path]:
    every = set(found)
    return {path for path in every if every.isdisjoint(path.parents)}


def _reserve(path: Path, cleanup: contextlib.ExitStack) -> None:
    """Only what exists can be mounted, so an empty folder holds a missing path's place."""
    for folder in (*reversed(path.parents), path):
        if not os.path.lexists(folder):
            folder.mkdir()
            cleanup.callback(_release, folder)
    if path.is_dir():
        _lock(path, cleanup, alone=False)


def _release(folder: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        _lock(folder, held, alone=True)  # removing it would unmount it for a command still running
        folder.rmdir()


def _lock(folder: Path, held: contextlib.ExitStack, *, alone: bool) -> None:
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _submodule_configs(git: Path) -> list[Path]:
    return [path for path in git.glob("modules/**/config") if (path.parent / "objects").is_dir()]


def _stand_in(path: Path) -> str:
    """Git needs a few settings to read a repository. Remotes and credentials stay behind."""
    if path.name != "config" or ".git" not in path.parts or not path.is_file():
        return _NOTICE
    kept = _GIT_LAYOUT.findall(path.read_text("utf-8", "replace"))
    return _NOTICE + "".join(f"{line}]\n" if line[0] == "[" else f"{line}\n" for line in kept)
