"""The one folder that file tools may see, less its secrets."""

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
    "id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx *.ppk *.jks "
    ".ssh .gnupg .aws .netrc .npmrc .pypirc .pgpass .git-credentials **/.git/config"
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/]{40}|[\w-]+: )")
_OPEN_FLAGS = sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))
_NEAR_MATCH_SCAN = 5_000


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

    def __init__(self, root: str | Path, hidden: Sequence[str | Path] = ()) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self.root.is_dir():
            raise ConfigError(f"The workspace {root} is not a folder. Name one that exists.")
        hidden = [hidden] if isinstance(hidden, str | Path) else hidden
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
        status = os.stat(real)
        if not stat.S_ISREG(status.st_mode):
            kind = (
                "a folder: use list_files" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            )
            raise _unreadable(f"{label} is {kind}.")
        if status.st_size > MAX_FILE_BYTES:
            limit = MAX_FILE_BYTES // 2**20
            raise _unreadable(f"{label} has {status.st_size} bytes, over the limit of {limit} MiB.")
        with open(os.open(real, os.O_RDONLY | _OPEN_FLAGS), "rb", buffering=0) as file:
            raw = file.readall()
        if (decoded := decode(raw)) is None:
            raise _unreadable(f"{label} is a binary file of {len(raw)} bytes, not text.")
        text, encoding = decoded
        if _PRIVATE_KEY.search(text):
            raise _hidden(label)
        return text.replace("\r\n", "\n").replace("\r", "\n"), encoding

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


def _ignored(path: str, ignores: Ignores) -> bool:
    for prefix, patterns in ignores:  # the nearest file decides
        if (verdict := patterns.verdict(path[len(prefix) :])) is not None:
            return verdict
    return False


def _hidden(path: str) -> ToolError:
    return ToolError(ToolErrorCode.PERMISSION_DENIED, f"{path} is hidden, as it may hold secrets.")


def _unreadable(message: str) -> ToolError:
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion="Choose a text file.")
