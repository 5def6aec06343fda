"""Builds the bubblewrap command line that confines a command to the workspace."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from .... import paths
from ....contracts.tools import ToolError, ToolErrorCode
from ....stores.sqlite.database import open_files
from ..files.markers import lock_folder, marked, remove_leftovers
from ..files.workspace import Workspace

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

_SYSTEM = "usr bin sbin lib lib32 lib64 nix/store"
# By name, because the rest of /etc holds passwords and keys, which root can read.
_ETC = (
    "alternatives ld.so.* passwd group nsswitch.conf hosts resolv.conf localtime timezone "
    "os-release protocols services mime.types magic terminfo fonts java* python3* perl "
    "ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates pki/ca-trust pki/tls/certs "
    "pki/tls/cert.pem crypto-policies"
)
_UNDER_HOME = (
    ".local/lib .local/share/mise/installs .rustup/toolchains .rustup/settings.toml "
    ".cargo/registry go/pkg/mod"
)
_INSTALLED = "bin sbin lib lib64 libexec include share pyvenv.cfg ssl/cacert.pem ssl/cert.pem"
_SHIMMED = "bin libexec plugins installs versions version pyenv.d rbenv.d"
_MAX_LINKS = 40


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
        stderr = done.stderr.decode(errors="replace").strip()
        return f"bubblewrap cannot start ({stderr})" if done.returncode else ""

    @cached_property
    def _program(self) -> str:
        folders = os.pathsep.join(map(str, _search_path(self._root)))
        return shutil.which("bwrap", path=folders) or ""

    @cached_property
    def _toolchains(self) -> tuple[set[Path], set[Path]]:
        system = [*_matches(Path("/"), _SYSTEM), *_matches(Path("/etc"), _ETC)]
        return self._locate([*system, *_installed_programs(self._root)])

    def _locate(self, wanted: Iterable[Path]) -> tuple[set[Path], set[Path]]:
        """Real paths, so that a mask has one place to cover, and the links that lead to them."""
        home, places, links = real(Path.home()), set[Path](), set[Path]()
        for path in set(wanted):
            place = real(path)
            too_wide = home.is_relative_to(place) or self._root.is_relative_to(place)
            if os.path.exists(place) and (not too_wide or place == Path("/usr")):
                places.add(place)
                links.update(_links_to(path))
        return _outermost(p for p in places if not p.is_relative_to(self._root)), links

    def prepare(self, cleanup: contextlib.ExitStack) -> list[str]:
        """Return the arguments to put before one command. Close `cleanup` when it has ended."""
        root, home, state = self._root, real(Path.home()), paths.home()
        state.mkdir(parents=True, exist_ok=True)
        mask_files = Path(cleanup.enter_context(tempfile.TemporaryDirectory("", "masks-", state)))
        secrets, read_only = self._workspace.protected()
        secrets += [p for git in read_only if git.name == ".git" for p in _submodule_configs(git)]
        read_only += self._workspace.read_only  # which may not exist yet
        named = [*secrets, *self._hidden, *open_files(), state, *map(Path, _NOT_TOOLCHAINS)]
        # A hidden folder around the workspace hides only the neighbours.
        around = {p for p in map(real, named) if p in root.parents}
        hidden = _outermost(p for p in map(real, named) if p not in around and os.path.exists(p))
        python = [p for folder in project_programs(root) for p in _python(folder / "python")]
        outside = [p for p in python if not real(p).is_relative_to(root)]
        places, links = self._locate([*outside, *self._visible])
        places = _outermost(p for p in places | self._toolchains[0] if not _under(p, hidden))
        locked = {
            p for p in map(real, read_only) if p.is_relative_to(root) and not _under(p, hidden)
        }
        if any(root.is_relative_to(real(p)) for p in read_only):
            locked = {root}
        locked = _outermost(locked)
        cleanup.callback(remove_leftovers)
        for path in locked:
            _reserve(path, cleanup)

        visible = {root, *places}
        masks = {p for p in hidden | around if _under(p, visible)}
        mounts: dict[Path, list[str | Path]] = {
            p: ["--tmpfs"] for p in (Path("/tmp"), home) if p.parent != p and not _under(p, visible)
        }
        for link in links | self._toolchains[1] | set(_links_to(Path.home())):
            if not _under(link, visible | hidden):
                mounts[link] = ["--symlink", os.readlink(link)]
        # A mount point cannot be renamed, so no protected path can be moved from under its rule.
        pins = {p for path in masks | locked for p in path.parents if p.is_relative_to(root)}
        mounts |= {p: ["--bind", p] for p in pins | {root} if not _under(p, locked)}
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
            cleanup.enter_context(marked("placeholder", folder, keep=True))
            folder.mkdir()
    if path.is_dir():
        lock_folder(path, cleanup, exclusive=False)  # so that nobody removes it meanwhile


def _submodule_configs(git: Path) -> list[Path]:
    return [path for path in git.glob("modules/**/config") if (path.parent / "objects").is_dir()]


def _mask_text(path: Path) -> str:
    """Git needs a few settings to read a repository. Remotes and credentials stay behind."""
    if path.name != "config" or ".git" not in path.parts or not path.is_file():
        return _NOTICE
    kept = _GIT_LAYOUT.findall(path.read_text("utf-8", "replace"))
    return _NOTICE + "".join(f"{line}]\n" if line[0] == "[" else f"{line}\n" for line in kept)


def _installed_programs(root: Path) -> list[Path]:
    """Find the folders that Python and the programs on PATH need, and nothing beside them."""
    found = [*_matches(Path.home(), _UNDER_HOME), *_python(Path(sys.executable))]
    folders = {Path(sys.executable).parent, *_search_path(root)}
    for folder in list(folders):
        found.append(folder)
        if real(folder) not in (Path("/usr/bin"), Path("/usr/sbin")):
            links = [e for e in folder.glob("*") if os.path.islink(e) and os.path.isfile(e)]
            found += links
            folders.update(real(link).parent for link in links)
    for folder in folders:
        prefix = folder.parent
        # Beside ~/bin and ~/.local/bin lie personal files, not the rest of an installation.
        if root.is_relative_to(real(prefix)) or prefix in (Path.home(), Path.home() / ".local"):
            continue
        if folder.name == "shims":
            found += _matches(prefix, _SHIMMED)
        elif folder.name in ("bin", "sbin") and not real(prefix).is_relative_to(root):
            found += [*_matches(prefix, _INSTALLED), *_python(folder / "python")]
    return found


def _search_path(root: Path) -> list[Path]:
    """The folders on PATH that no command can have written to."""
    folders = [Path(entry) for entry in os.get_exec_path() if os.path.isabs(entry)]
    return [
        folder
        for folder in folders
        if os.path.isdir(folder)
        and not any(step.is_relative_to(root) for step in (*_links_to(folder), real(folder)))
    ]


def project_programs(root: Path) -> list[Path]:
    return _matches(root, ".venv/bin venv/bin .venv/Scripts venv/Scripts node_modules/.bin")


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _links_to(path: Path) -> Iterator[Path]:
    """Every symbolic link that is followed on the way to a path."""
    for _ in range(_MAX_LINKS):
        link = next((p for p in (*reversed(path.parents), path) if os.path.islink(p)), None)
        if link is None:
            return
        yield real(link.parent) / link.name
        path = link.parent / os.readlink(link) / path.relative_to(link)


def _python(program: Path) -> list[Path]:
    # A command can point the link anywhere, so only a true Python installation is believed.
    folder = real(program).parent
    if folder.name != "bin" or not _matches(folder.parent, "lib*/python3*/os.py lib/pypy3*/os.py"):
        return []
    if folder.parent in (Path.home(), Path.home() / ".local"):
        return [program, folder, folder.parent / "lib"]
    return [program, *_matches(folder.parent, _INSTALLED)]


def _matches(folder: Path, patterns: str) -> list[Path]:
    try:
        return [path for pattern in patterns.split() for path in folder.glob(pattern)]
    except OSError:
        return []
