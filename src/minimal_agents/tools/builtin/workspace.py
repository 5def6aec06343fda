"""The one folder that file tools may see, less its secrets."""

import contextlib
import difflib
import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ...contracts.errors import ConfigError
from ...contracts.observation import ToolError, ToolErrorCode
from .encoding import decode

MAX_FILE_BYTES = 32 * 2**20
SECRETS = (
    ".env .env.* *.env .envrc !.env.example !.env.sample !.env.template "
    "id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem !cacert.pem *.key *.p12 *.pfx *.ppk *.jks "
    ".ssh .gnupg .aws .netrc .npmrc .pypirc .pgpass .git-credentials **/.git/config"
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/]{40}|[\w-]+: )")
_OPEN_FLAGS = sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))
_NEAR_MATCH_SCAN = 5_000
_KEY_SCAN_BYTES = 2**20
_INSTALLED = re.compile(r"(?:^|/)(?:site-packages|node_modules)/")


class Patterns:
    """Lines in the syntax of .gitignore."""

    def __init__(self, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec

        rules: list[Any] = []
        endings = ["(?!)"]
        for line in lines:
            try:
                parsed = GitIgnoreSpec.from_lines([line]).patterns
            except (ValueError, re.error):
                continue  # as git does
            if parsed and parsed[0].include is not None:
                rules += parsed
                last = line.strip().removeprefix("!").rstrip("/").rpartition("/")[2]
                odd = re.search(r"\\|\[[\[^]|^\s", last) or line[0].isspace()
                endings.append(fnmatch.translate("*" if odd else last))
        self._spec = GitIgnoreSpec(rules)
        self._ending = re.compile("|".join(endings))

    def verdict(self, path: str) -> bool | None:
        """Whether the last part of a path is matched, or None if no line speaks of it."""
        # One look at the name spares most entries the rule-by-rule check.
        if not self._ending.match(path.rstrip("/").rpartition("/")[2]):
            return None
        return self._spec.check_file(path).include


Ignores = tuple[tuple[str, Patterns], ...]


class Workspace:
    """Paths given out are relative, with forward slashes, and a folder's ends in one."""

    def __init__(
        self,
        root: str | Path,
        hidden: Sequence[str | Path] = (),
        read_only: Sequence[str | Path] = (),
    ) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self.root.is_dir():
            raise ConfigError(f"The workspace {root} is not a folder. Name one that exists.")
        self.hidden = hidden = [hidden] if isinstance(hidden, str | Path) else hidden
        read_only = [read_only] if isinstance(read_only, str | Path) else read_only
        self._read_only = [self._real(os.path.expanduser(entry)) for entry in read_only]
        self._keys: dict[str, tuple[str, bool]] = {}  # by path: its stamp, and whether it holds one
        # Compared in lower case, because many file systems ignore case.
        patterns = [entry.lower() for entry in hidden if isinstance(entry, str)]
        self._secrets = Patterns([*SECRETS.split(), *patterns])
        self._hidden_paths = {
            real.relative_to(self.root).as_posix().lower()
            for entry in hidden
            if (real := self._real(os.path.expanduser(entry))).is_relative_to(self.root)
        }

    def resolve(self, path: str) -> Path:
        """The real location of a path that the model may use, whether or not it exists."""
        if "\0" in path or len(path) > 4096:
            raise ToolError(ToolErrorCode.INVALID_PARAM, "That is not a possible path.")
        if not os.path.lexists(self.root / path):
            path = path.strip().replace("\\", "/")
        written = Path(os.path.normpath(self.root / os.path.expanduser(path)))
        # On Windows, merely resolving a path on another drive can contact a server.
        real = self._real(written) if written.drive == self.root.drive else written
        if not real.is_relative_to(self.root):
            advice = "Use a relative path inside the workspace. list_files shows them."
            message = f"{path} is outside the workspace."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message, suggestion=advice)
        if self._is_hidden(real) or (
            written.is_relative_to(self.root) and self._is_hidden(written)
        ):
            raise _hidden(path)
        return real

    def writable(self, path: str) -> Path:
        """Like `resolve`, for something that the model may change."""
        real = self.resolve(path)
        # Windows drops a name's last dots and spaces, and reads what follows a colon as a stream.
        names = (part.partition(":")[0].rstrip(". ") for part in self.relative(real).split("/"))
        folded = Path(str(real).lower())
        if any(name.lower() == ".git" for name in names) or any(
            folded.is_relative_to(str(entry).lower()) for entry in self._read_only
        ):
            message, advice = f"{path} is read-only.", "Leave it, or ask the user to change it."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message, suggestion=advice)
        return real

    def protected(self) -> tuple[list[Path], list[Path]]:
        """The existing paths that a command must not see, and those that it must not change."""
        hidden: list[Path] = []
        read_only = [self.root for path in self._read_only if self.root.is_relative_to(path)]
        read_only += [path for path in self._read_only if self.root in path.parents]
        for path, entry, secret, ignored in self.everything():
            if entry.name == ".git":
                if (real := self._real(path)).is_relative_to(self.root):
                    read_only.append(real)
                    hidden.append(real / "config")
            elif secret:
                if self.root in (real := self._real(path)).parents:
                    hidden.append(real)
            elif not (ignored and _INSTALLED.search(path)) and self._holds_key(entry):
                hidden.append(self.root / path)
        return _existing(hidden), _existing(read_only)

    def everything(self) -> Iterator[tuple[str, os.DirEntry[str], bool, bool]]:
        """Each path and entry, whether it is hidden or `.git` (so not entered), and if ignored."""
        waiting = deque([("", Ignores(), False)])
        while waiting:
            prefix, ignores, within_ignored = waiting.popleft()
            try:
                with os.scandir(self.root / prefix) as scan:
                    entries = {entry.name: entry for entry in scan}
            except OSError:
                continue
            if ".gitignore" in entries and not within_ignored:
                ignores = self._with_gitignore(ignores, prefix)
            for name, entry in entries.items():
                is_folder = entry.is_dir(follow_symlinks=False)
                path = prefix + name + "/" * is_folder
                closed = name == ".git" or self._hides(path)
                ignored = within_ignored or _ignored(path, ignores)
                if is_folder and not closed and self._real(path) == self.root / path:
                    waiting.append((path, ignores, ignored))
                yield prefix + name, entry, closed, ignored

    def find(self, path: str) -> Path:
        """Like `resolve`, for something that must exist."""
        real = self.resolve(path)
        if os.path.exists(real):
            return real
        known = list(islice(self.walk(self.root), _NEAR_MATCH_SCAN))
        by_name: dict[str, list[str]] = {}
        for entry in known:
            by_name.setdefault(entry.rstrip("/").rpartition("/")[2].lower(), []).append(entry)
        names = difflib.get_close_matches(real.name.lower(), by_name)
        near = [entry for name in names for entry in by_name[name]][:5]
        advice = f"{'Near matches' if near else 'The workspace has'}: "
        advice += ", ".join(near or known[:10]) or "no files"
        raise ToolError(ToolErrorCode.NOT_FOUND, f"{path} does not exist.", suggestion=advice)

    def relative(self, real: Path) -> str:
        return real.relative_to(self.root).as_posix()

    def read(self, real: str | Path, label: str) -> tuple[str, str]:
        """A resolved file's text, with plain line ends, and its encoding."""
        return as_text(self.read_bytes(real, label), label)

    def read_bytes(self, real: str | Path, label: str) -> bytes:
        status = os.stat(real)
        if not stat.S_ISREG(status.st_mode):
            kind = (
                "a folder: use list_files" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            )
            raise _unreadable(f"{label} is {kind}.")
        if status.st_size > MAX_FILE_BYTES:
            limit = MAX_FILE_BYTES // 2**20
            raise _unreadable(f"{label} has {status.st_size} bytes, over the limit of {limit} MiB.")
        return contents(real)

    def walk(self, folder: Path) -> Iterator[str]:
        """What is under a folder, shallowest first. Links to folders are not entered."""
        prefix, ignores = "", Ignores()
        for part in folder.relative_to(self.root).parts:
            ignores, prefix = self._with_gitignore(ignores, prefix), f"{prefix}{part}/"
        waiting = deque([(prefix, ignores)])
        while waiting:
            prefix, ignores = waiting.popleft()
            try:
                with os.scandir(self.root / prefix) as scan:
                    entries = {entry.name: entry for entry in scan if entry.name != ".git"}
            except OSError:
                continue
            if ".gitignore" in entries:
                ignores = self._with_gitignore(ignores, prefix)
            for name, entry in sorted(entries.items()):
                is_folder = entry.is_dir(follow_symlinks=False)
                path = prefix + name + "/" * is_folder
                if self._hides(path) or _ignored(path, ignores):
                    continue
                if is_folder or entry.is_symlink():  # a Windows junction passes for a folder
                    real = self._real(path)
                    if not real.is_relative_to(self.root) or self._is_hidden(real):
                        continue
                if is_folder:
                    waiting.append((path, ignores))
                yield path

    def _holds_key(self, entry: os.DirEntry[str]) -> bool:
        with contextlib.suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISREG(status.st_mode) and status.st_size <= _KEY_SCAN_BYTES:
                if self._keys.get(entry.path, ("",))[0] != (now := stamp(status)):
                    self._keys[entry.path] = now, holds_key(contents(entry.path))
                return self._keys[entry.path][1]
        return False

    def _real(self, path: str | Path) -> Path:
        # Twice, because after a loop of links `realpath` leaves the rest of a path unresolved.
        return Path(os.path.realpath(os.path.realpath(self.root / path)))

    def _hides(self, path: str) -> bool:
        path = path.lower()
        return path.rstrip("/") in self._hidden_paths or bool(self._secrets.verdict(path))

    def _is_hidden(self, location: Path) -> bool:
        parts = location.relative_to(self.root).parts
        parents = ("/".join(parts[:depth]) + "/" for depth in range(1, len(parts)))
        own = self.relative(location) + "/" * os.path.isdir(location)
        return any(map(self._hides, (*parents, own)))

    def _with_gitignore(self, ignores: Ignores, prefix: str) -> Ignores:
        try:
            text, _ = self.read(self.root / prefix / ".gitignore", ".gitignore")
        except (OSError, ToolError):
            return ignores
        return ((prefix, Patterns(text.split("\n"))), *ignores)


def contents(real: str | Path) -> bytes:
    with open(os.open(real, os.O_RDONLY | _OPEN_FLAGS), "rb", buffering=0) as file:
        return file.readall()


def as_text(raw: bytes, label: str) -> tuple[str, str]:
    if (decoded := decode(raw)) is None:
        raise _unreadable(f"{label} is a binary file of {len(raw)} bytes, not text.")
    text, encoding = decoded
    if _PRIVATE_KEY.search(text):
        raise _hidden(label)
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def holds_key(raw: bytes) -> bool:
    raw = raw.replace(b"\0", b"")  # UTF-16
    return b"PRIVATE KEY" in raw and bool(_PRIVATE_KEY.search(raw.decode("latin-1")))


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def replace_file(real: Path, raw: bytes, mode: int | None = None) -> None:
    """Write all of it or none. An existing file keeps its owner, and its mode if none is given."""
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError, AttributeError):  # a new file, or not ours to give
                status = real.stat()
                mode = stat.S_IMODE(status.st_mode) if mode is None else mode
                os.chown(draft, status.st_uid, status.st_gid)
            if mode is not None:
                draft.chmod(mode)
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _existing(paths: list[Path]) -> list[Path]:
    return sorted(set(filter(os.path.exists, paths)))


def _ignored(path: str, ignores: Ignores) -> bool:
    for prefix, patterns in ignores:  # the nearest file decides
        if (verdict := patterns.verdict(path[len(prefix) :])) is not None:
            return verdict
    return False


def _hidden(path: str) -> ToolError:
    return ToolError(ToolErrorCode.PERMISSION_DENIED, f"{path} is hidden, as it may hold secrets.")


def _unreadable(message: str) -> ToolError:
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion="Choose a text file.")
