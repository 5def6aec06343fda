"""Builds the bubblewrap command line that confines a command to the workspace."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from .... import paths
from ....contracts.tools import ToolError, ToolErrorCode
from ....permission.access import Access
from ....stores.sqlite.database import open_files
from ..files.markers import lock_folder, marked, remove_leftovers
from ..files.workspace import Paths, Workspace
from .toolchains import (
    installed_programs,
    links_to,
    project_programs,
    python_installation,
    real,
    search_path,
    system_folders,
)

# No --new-session: the caller starts one, and a second would leave the group that it kills.
_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_DEVICES = ("--proc", "/proc", "--dev", "/dev")
_TRIAL = ("--ro-bind", "/", "/", *_DEVICES, "/bin/sh", "-c", ":")
_NOT_TOOLCHAINS = ("/usr/src", "/usr/local/src", "/usr/local/etc")
_NOTICE = "# This file is hidden from commands, as it may hold secrets.\n"
_GIT_LAYOUT = re.compile(
    r"^\s*(\[[\w.-]+|(?:repositoryformatversion|filemode|ignorecase|symlinks|autocrlf|eol"
    r"|objectformat|refstorage|worktree)\s*=[\w ./-]*)",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_MOUNTS = 2_000  # bubblewrap takes 9,000 arguments

_Mounts = dict[Path, list[str | Path]]  # by place in the sandbox: the arguments that go before it


class Sandbox:
    """`repository` surrounds the workspace, and `git` holds the data of a linked worktree."""

    def __init__(
        self,
        workspace: Workspace,
        network: bool,
        visible: Paths = (),
        repository: Workspace | None = None,
        git: Iterable[Path] = (),
    ) -> None:
        visible = [visible] if isinstance(visible, str | Path) else visible
        self._visible = [Path(os.path.expanduser(path)).absolute() for path in visible]
        self._git = list(git)
        self._workspace, self._root, self._network = workspace, workspace.root, network
        self._hidden = [real(self._root / os.path.expanduser(entry)) for entry in workspace.hidden]
        self._repository = repository
        self.folders = [workspace, *workspace.extra, *([repository] if repository else [])]
        self._roots = [folder.root for folder in self.folders]

    @cached_property
    def obstacle(self) -> str:
        """Why there is no sandbox here, or nothing if there is one."""
        if sys.platform != "linux":
            return "bubblewrap runs only on Linux"
        if not self._program:
            return "bubblewrap (bwrap) is not installed"
        trial = [self._program, *_ISOLATION, *_TRIAL]
        try:
            done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap cannot start ({error})"
        stderr = done.stderr.decode(errors="replace").strip()
        return f"bubblewrap cannot start ({stderr})" if done.returncode else ""

    @cached_property
    def _program(self) -> str:
        return self._which("bwrap")

    def _which(self, name: str) -> str:
        """Find a program that no command can have written."""
        return shutil.which(name, path=os.pathsep.join(map(str, search_path(self._roots)))) or ""

    @cached_property
    def _toolchains(self) -> tuple[set[Path], set[Path]]:
        return self._locate([*system_folders(), *installed_programs(self._roots)])

    def _locate(self, wanted: Iterable[Path]) -> tuple[set[Path], set[Path]]:
        """Real paths, so that a mask has one place to cover, and the links that lead to them."""
        home, places, links = real(Path.home()), set[Path](), set[Path]()
        for path in set(wanted):
            place = real(path)
            too_wide = home.is_relative_to(place) or self._root.is_relative_to(place)
            if os.path.exists(place) and (not too_wide or place == Path("/usr")):
                places.add(place)
                links.update(links_to(path))
        return _outermost(p for p in places if not p.is_relative_to(self._root)), links

    def is_online(self, access: Access) -> bool:
        return access == "network" or (self._network and access != "read")

    def open_localhost(self) -> "Localhost | None":
        """Make a network namespace for commands to share, if this system lets them enter one."""
        if not (nsenter := self._which("nsenter")):
            return None
        localhost = Localhost(self._program, nsenter)
        trial = [*localhost.prefix, self._program, *_ISOLATION, "--share-net", *_TRIAL]
        if subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True).returncode:
            localhost.close()
            return None
        return localhost

    def prepare(
        self,
        cleanup: contextlib.ExitStack,
        access: Access = "write",
        lasting: Path | None = None,
        localhost: "Localhost | None" = None,
        files: Mapping[Path, Path] = {},
        folders: Iterable[Path] = (),
    ) -> list[str]:
        """Return the arguments to put before one command. Close `cleanup` when it has ended.

        Home and `/tmp` are kept in the folder `lasting`. `folders` are shown read-only, and so
        are `files`, each at the place that is its key.
        """
        mounts, sealed = self._mounts(cleanup, access, folders)
        if lasting:
            sealed |= _keep_between_commands(mounts, sealed, lasting, access, self._root)
        mounts |= {place: ["--ro-bind", source] for place, source in files.items()}
        online = self.is_online(access)
        line: list[str | Path] = [*localhost.prefix] if localhost and not online else []
        line += [self._program, *_ISOLATION, *_DEVICES]
        line += ["--share-net"] if online or localhost else []
        for path in sorted(mounts):  # parents first
            line += [*mounts[path], path]
        for path in (*sealed, Path("/")):
            line += ["--remount-ro", path]
        return [*map(str, line), "--chdir", str(self._root), "--"]

    def _mounts(
        self, cleanup: contextlib.ExitStack, access: Access, shown: Iterable[Path]
    ) -> tuple[_Mounts, set[Path]]:
        """Return the mounts, and the masked folders, which become read-only after the others."""
        home, state = real(Path.home()), paths.home()
        state.mkdir(parents=True, exist_ok=True)
        mask_files = Path(cleanup.enter_context(tempfile.TemporaryDirectory("", "masks-", state)))
        roots = set(self._roots)
        # Installing in one package of a repository changes the lock file and packages at its top.
        wider = self._repository if access != "network" else None
        writable = {f.root for f in self.folders if f is not wider and access != "read"}
        secrets, read_only = self._protected(access)
        named = [*secrets, *self._hidden, *open_files(), state, *map(Path, _NOT_TOOLCHAINS)]
        # A hidden folder around the workspace hides only the neighbours.
        around = {p for p in map(real, named) if any(p in top.parents for top in roots)}
        hidden = _outermost(p for p in map(real, named) if p not in around and os.path.exists(p))
        programs = [folder for top in roots for folder in project_programs(top)]
        python = [p for folder in programs for p in python_installation(folder / "python")]
        outside = [p for p in python if not _under(real(p), roots)]
        places, links = self._locate([*outside, *self._visible, *self._git, *shown])
        places = _outermost(
            p for p in places | self._toolchains[0] if not _under(p, hidden | roots)
        )
        locked = {p for p in map(real, read_only) if _under(p, writable) and not _under(p, hidden)}
        locked |= {top for top in writable if _under(top, set(map(real, read_only)))}
        locked = _outermost(locked)
        cleanup.callback(remove_leftovers)
        for path in locked:
            _reserve(path, cleanup)

        visible = roots | places
        masks = {p for p in hidden | around if _under(p, visible)}
        mounts: _Mounts = {
            p: ["--tmpfs"] for p in (Path("/tmp"), home) if p.parent != p and not _under(p, visible)
        }
        for link in links | self._toolchains[1] | set(links_to(Path.home())):
            if not _under(link, visible | hidden):
                mounts[link] = ["--symlink", os.readlink(link)]
        mounts |= {p: ["--ro-bind", p] for p in roots - writable}
        # A mount point cannot be renamed, so no protected path can be moved from under its rule.
        pins = {p for path in masks | locked | roots for p in path.parents if _under(p, writable)}
        mounts |= {p: ["--bind", p] for p in pins | writable if not _under(p, locked)}
        mounts |= {p: ["--ro-bind", p] for p in places | locked}
        folders = {p for p in masks if p.is_dir()}
        mounts |= {p: ["--tmpfs"] for p in folders}
        for number, path in enumerate(masks - folders):
            (mask_files / str(number)).write_text(_mask_text(path), "utf-8")
            mounts[path] = ["--ro-bind", mask_files / str(number)]
        if len(mounts) > _MAX_MOUNTS:
            message = f"The sandbox can protect {_MAX_MOUNTS} paths, and here are {len(mounts)}."
            advice = "Ask the user to hide whole folders instead of their files."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        return mounts, folders

    def _protected(self, access: Access) -> tuple[list[Path], list[Path]]:
        secrets, read_only = [git / "config" for git in self._git], list[Path]()
        for folder in self.folders:
            found = folder.protected(self._roots, hide_special=access == "read")
            secrets += found[0]
            read_only += found[1]
        for git in (*self._git, *(path for path in read_only if path.name == ".git")):
            secrets += _submodule_configs(git)
        return secrets, read_only + self._workspace.read_only  # which may not exist yet


class Localhost:
    """A network namespace with only a loopback device, in which commands reach a job's port.

    A process holds it open until its input closes, so it ends with ours at the latest.
    """

    def __init__(self, bwrap: str, nsenter: str) -> None:
        line = [bwrap, "--unshare-user", "--unshare-net", "--ro-bind", "/", "/"]
        line += ["/bin/sh", "-c", "echo $$; read _"]
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(
            line, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env={}, start_new_session=True
        )
        assert self._holder.stdout
        target = self._holder.stdout.readline().decode().strip()
        self.prefix = [nsenter, f"--target={target}", "--user", "--net", "--preserve-credentials"]

    def close(self) -> None:
        self._holder.communicate(b"\n")


def _keep_between_commands(
    mounts: _Mounts, masked: set[Path], lasting: Path, access: Access, root: Path
) -> set[Path]:
    """Replace the empty home and `/tmp` by folders in `lasting`. Return those to make read-only.

    Each folder on the way to a mount point is a mount of its own. So a command cannot put a link
    in its place, which bubblewrap would follow while it sets up the next command.
    """
    empty = {path for path, how in mounts.items() if how == ["--tmpfs"]} - masked
    kept = set(empty)
    for path in mounts:
        nearest = next((p for p in path.parents if p in mounts), None)
        if nearest in empty:
            kept.update(p for p in path.parents if p.is_relative_to(nearest))
    names = {path.name for path in (*mounts, *kept)}
    for place in kept:
        source = lasting / hashlib.sha256(os.fsencode(place)).hexdigest()[:16]
        source.mkdir(exist_ok=True)
        source.chmod(0o700)
        for entry in (source / name for name in names.intersection(os.listdir(source))):
            inner = place / entry.name
            in_the_way = entry.is_symlink() or (inner.is_dir() and not entry.is_dir())
            if in_the_way and (inner in mounts or inner in kept):
                entry.unlink(missing_ok=True)
        mounts[place] = ["--bind", source]
    # A command that nobody was asked about must not leave settings in home for later ones.
    if access == "read":
        return kept - {Path("/tmp")}
    return (kept - empty) & set(root.parents)  # a write beside the workspace must not seem to work


def _under(path: Path, folders: set[Path]) -> bool:
    return not folders.isdisjoint((path, *path.parents))


def _outermost(found: Iterable[Path]) -> set[Path]:
    every = set(found)
    return {path for path in every if every.isdisjoint(path.parents)}


def _reserve(path: Path, cleanup: contextlib.ExitStack) -> None:
    """Only what exists can be mounted, so an empty folder holds a missing path's place."""
    for folder in (*reversed(path.parents), path):
        if not os.path.lexists(folder):
            cleanup.enter_context(marked("placeholder", folder, keep=True))
            folder.mkdir()
    if path.is_dir():
        lock_folder(path, cleanup, exclusive=False)  # so that nobody removes it meanwhile


def _submodule_configs(git: Path) -> list[Path]:
    return [path for path in git.glob("modules/**/config") if (path.parent / "objects").is_dir()]


def _mask_text(path: Path) -> str:
    """Git needs a few settings to read a repository. Remotes and credentials stay behind."""
    if (
        path.name != "config"
        or not any(p.endswith(".git") for p in path.parts)
        or not path.is_file()
    ):
        return _NOTICE
    kept = _GIT_LAYOUT.findall(path.read_text("utf-8", "replace"))
    return _NOTICE + "".join(f"{line}]\n" if line[0] == "[" else f"{line}\n" for line in kept)
