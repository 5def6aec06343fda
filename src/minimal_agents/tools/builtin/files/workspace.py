"""The folder that tools may use: what is inside it, hidden, read-only or ignored by git."""

import contextlib
import difflib
import os
import re
import stat
import time
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ....contracts.errors import ConfigError
from ....contracts.tools import ToolError, ToolErrorCode
from ....paths import home
from ....stores.sqlite.database import open_files
from ..store_files import StoreFinder, belongs_to_store
from .disk import contents, hidden_error, holds_key, stamp
from .globs import SPECIAL, Patterns, compile_guard
from .listings import SETTLED_NS, Item, Listing, Place, inherited_ignores, is_ignored, times_of
from .markers import remove_leftovers

Paths = Sequence[str | Path]

SECRETS = (
    ".env .env.* *.env .envrc !.env.example !.env.sample !.env.template "
    "id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem !cacert.pem *.key *.p12 *.pfx *.ppk *.jks "
    ".ssh .gnupg .aws .netrc .npmrc .pypirc .pgpass .git-credentials **/.git/config"
)
_NEAR_MATCH_SCAN = 5_000
_KEY_SCAN_BYTES = 2**20
# A name in escaped brackets, such as \[id\]. Any other backslash separates folders, as on Windows.
_ESCAPED = re.compile(r"(?:\\[\[(])+[^\\/\])]+(?:\\[\])])+")
_INSTALLED = re.compile(r"(?:^|/)(?:site-packages|node_modules)/")
# Characters that look like a plain one, or like nothing, and that people and models do not type.
_LOOKALIKES = str.maketrans(
    dict.fromkeys("\xa0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " ")
    | dict.fromkeys("\u2018\u2019\u02bc", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
    | dict.fromkeys("\xad\u200b\u200e\u200f\u202a\u202c\u2060\ufe0f\ufeff", "")
)


class Workspace:
    """Paths given out are relative, with forward slashes, and a folder's ends in one.

    `extra` names more folders that tools may use in the same way (`--add-dir`). Paths in those
    are given out whole.
    """

    def __init__(
        self, root: str | Path, hidden: Paths = (), read_only: Paths = (), extra: Paths = ()
    ) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self.root.is_dir():
            raise ConfigError(f"The workspace {root} is not a folder. Name one that exists.")
        hidden = [hidden] if isinstance(hidden, str | Path) else hidden
        # Whoever can write our own state can forge what a rewind puts back, and where.
        self.hidden = hidden = list(dict.fromkeys([*hidden, home()]))
        read_only = [read_only] if isinstance(read_only, str | Path) else list(read_only)
        self.read_only = [self._real(os.path.expanduser(entry)) for entry in read_only]
        self._read_only_globs = [
            entry
            for entry, real in zip(read_only, self.read_only, strict=True)
            if SPECIAL.search(str(entry).removeprefix(str(self.root))) and not os.path.lexists(real)
        ]
        self._locked = compile_guard("read_only", self._read_only_globs, self.root)
        self._inner = ""  # the workspace that this folder was added to, which has its own rules
        self._listings: dict[str, tuple[object, Listing]] = {}  # each with the state that it is of
        self._keys: dict[str, tuple[str, bool]] = {}  # by path: its stamp, and whether it holds one
        # Compared in lower case, because many file systems ignore case.
        patterns = [entry.lower() for entry in hidden if isinstance(entry, str)]
        self._secrets = Patterns([*SECRETS.split(), *patterns])
        # Kept apart, so that a `!` pattern read as a glob reveals nothing that `_secrets` hides.
        self._hidden_globs = compile_guard("hidden", hidden, self.root)
        self._hidden_paths = {
            real.relative_to(self.root).as_posix().lower()
            for entry in hidden
            if (real := self._real(os.path.expanduser(entry))).is_relative_to(self.root)
        }
        if "." in self._hidden_paths:
            raise ConfigError(
                f"The workspace {self.root} is itself hidden, or is MINIMAL_AGENTS_HOME. "
                "Work in another folder."
            )
        self.extra: list[Workspace] = []
        for folder in sorted({Path(os.path.realpath(os.path.expanduser(e))) for e in extra}):
            if not folder.is_dir():
                raise ConfigError(f"Cannot add {folder}, as it is not a folder.")
            if _is_secret(folder) or any(map(folder.is_relative_to, self._hidden_places())):
                raise ConfigError(f"Cannot add {folder}, as it is hidden.")
            if not folder.is_relative_to(self._owner(folder).root):
                self.extra.append(self.beside(folder))
        remove_leftovers()

    def beside(self, folder: Path) -> "Workspace":
        """Return another folder, in which the same paths and patterns are hidden or read-only."""
        patterns = [entry for entry in self.hidden if isinstance(entry, str)]
        read_only = [*self.read_only, *self._read_only_globs]
        other = Workspace(folder, [*patterns, *self._hidden_places()], read_only)
        other._read_only_globs, other._inner = [], str(self.root)  # this one warns of them
        return other

    def _hidden_places(self) -> list[Path]:
        return [self._real(os.path.expanduser(entry)) for entry in self.hidden]

    def _owner(self, path: Path) -> "Workspace":
        """Return the extra folder that holds a path, or else this one."""
        return next((f for f in (self, *self.extra) if path.is_relative_to(f.root)), self)

    def repository(self) -> Path:
        """Return the top of the git repository around the workspace, or else the workspace.

        A repository that ignores the workspace, or that holds the home folder, does not count.
        """
        root = self.root
        top = next((p for p in (root, *root.parents) if os.path.lexists(p / ".git")), root)
        if top == root or self._real(Path.home()).is_relative_to(top) or is_ignored(root, top):
            return root
        is_hidden = any(map(top.is_relative_to, self._hidden_places()))
        return root if is_hidden or not _searchable(top) else top

    def _shares_repository(self, real: Path) -> bool:
        top = self.repository()
        return real.is_relative_to(top) and not _is_secret(Path("/", real.relative_to(top)))

    def resolve(self, path: str) -> Path:
        """The real location of a path that the model may use, whether or not it exists."""
        if "\0" in path or len(path) > 4096:
            raise ToolError(ToolErrorCode.INVALID_PARAM, "That is not a possible path.")
        if not os.path.lexists(self.root / path):
            path = _ESCAPED.sub(lambda name: name[0].replace("\\", ""), path)
            path = path.strip().replace("\\", "/")
        written = Path(os.path.normpath(self.root / os.path.expanduser(path)))
        place = self._owner(written)
        if written.is_relative_to(place.root) and not os.path.lexists(written):
            written = place._as_on_disk(written)
        # On Windows, merely resolving a path on another drive can contact a server.
        real = self._real(written) if written.drive == place.root.drive else written
        if not real.is_relative_to(self._owner(real).root):
            advice = "Use a relative path inside the workspace. list_files shows them."
            if self._shares_repository(real):
                advice = (
                    "File tools do not reach the rest of the repository. If run_command offers "
                    'access="read", read it with a command such as cat. To change it, ask the '
                    "user to add its folder with --add-dir."
                )
            advice += "".join(f" {folder.root} is open too." for folder in self.extra)
            message = f"{path} is outside the workspace."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message, suggestion=advice)
        if self._owner(real)._is_hidden(real) or (
            written.is_relative_to(place.root) and place._is_hidden(written)
        ):
            raise hidden_error(path)
        if belongs_to_store(real):
            message = f"{path} is hidden, as it belongs to a session store."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message)
        return real

    def writable(self, path: str) -> Path:
        """Like `resolve`, for something that the model may change."""
        real = self.resolve(path)
        # Windows drops a name's last dots and spaces, and reads what follows a colon as a stream.
        names = (part.partition(":")[0].rstrip(". ") for part in self.relative(real).split("/"))
        lowered, place = Path(str(real).lower()), self._owner(real)
        if (
            any(name.lower() == ".git" for name in names)
            or any(lowered.is_relative_to(str(entry).lower()) for entry in self.read_only)
            or any(place._locked.verdict(step.lower()) for step in place._steps_to(real))
        ):
            message, advice = f"{path} is read-only.", "Leave it, or ask the user to change it."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message, suggestion=advice)
        return real

    def protected(
        self, beside: Sequence[Path] = (), hide_special: bool = False
    ) -> tuple[list[Path], list[Path]]:
        """The existing paths that a command must not see, and those that it must not change.

        `beside` has the other folders that the command sees, into which a link may lead.
        `hide_special` also hides sockets and named pipes, which work even on a read-only mount.
        """
        roots = {self.root, *beside}

        def is_inside(real: Path) -> bool:
            return real not in roots and not roots.isdisjoint(real.parents)

        if not _searchable(self.root):
            message = "The workspace cannot be listed, so its secrets cannot be found and hidden."
            advice = "Ask the user to run chmod u+rx on it."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message, suggestion=advice)
        hidden: list[Path] = []
        read_only = [self.root for path in self.read_only if self.root.is_relative_to(path)]
        read_only += [path for path in self.read_only if self.root in path.parents]
        for glob in self._read_only_globs:
            message = f"read_only {glob} does not stop a command from creating files that match it."
            warnings.warn(f"{message} Name their folder to stop that.", stacklevel=1)
        for listing in self.survey():
            if not _searchable(listing.folder):  # a command could open it up, and read it
                hidden.append(Path(listing.folder))
                continue
            locked = map(self._real, listing.locked)
            read_only += [real for real in locked if is_inside(real)]
            for path in listing.closed:
                if path.rpartition("/")[2] == ".git":
                    if (real := self._real(path)).is_relative_to(self.root):
                        read_only.append(real)
                        hidden.append(real / "config")
                elif is_inside(real := self._real(path)):
                    hidden.append(real)
            hidden += self._files_with_keys(listing)
            hidden += [self.root / path for path in listing.special if hide_special]
        return _existing(hidden), _existing(read_only)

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
        advice += ", ".join(map(_spelt_out, near or known[:10])) or "no files"
        raise ToolError(ToolErrorCode.NOT_FOUND, f"{path} does not exist.", suggestion=advice)

    def relative(self, real: Path) -> str:
        return (real.relative_to(self.root) if self._owner(real) is self else real).as_posix()

    def walk(self, folder: Path, passed_over: list[str] | None = None) -> Iterator[str]:
        """What the model may see under a folder. What git ignores goes to `passed_over`."""
        if (place := self._owner(folder)) is not self:
            prefix, skipped = f"{place.root.as_posix()}/", list[str]()
            for path in place.walk(folder, skipped):
                if self._owner(place.root / path) is place:  # the workspace has its own rules
                    yield prefix + path
            if passed_over is not None:
                passed_over += [prefix + path for path in skipped]
            return
        for path, is_folder, is_link, closed, ignored in self._visit(folder):
            if closed or (ignored and passed_over is None):
                continue
            if is_folder or is_link:  # a Windows junction passes for a folder
                real = self._real(path)
                if not real.is_relative_to(self.root) or self._is_hidden(real):
                    continue
            if ignored and passed_over is not None:
                passed_over.append(path + "/" * is_folder)
            else:
                yield path + "/" * is_folder

    def survey(self) -> Iterator[Listing]:
        """List every folder, shallowest first, ignored ones too. Links are not entered.

        This runs several times for each command, so a folder that has not changed is not read
        again, and gives the same object as before.
        """
        finder, settled = StoreFinder(), time.time_ns() - SETTLED_NS
        earlier, kept = self._listings, dict[str, tuple[object, Listing]]()
        stores, top = sorted(open_files()), os.path.join(self.root, "")
        waiting = deque[Place]([("", inherited_ignores(self.root, self.root))])
        while waiting:
            prefix, ignores = place = waiting.popleft()
            times = times_of([top + prefix]) or []
            if ignores is not None:
                times += times_of([f"{top}{prefix}.gitignore"]) or []
            state, known = (times, ignores, stores), earlier.get(prefix)
            if known and known[0] == state:
                listing = known[1]
                kept[prefix] = known
            else:
                listing = self._list(place, finder)
                if listing.stable and times and max(map(max, times)) < settled:
                    kept[prefix] = state, listing
            waiting += listing.inside
            yield listing
        self._listings = kept

    def _visit(self, folder: Path) -> Iterator[Item]:
        """Yield what is under a folder, shallowest first, without entering what git ignores."""
        start = "" if folder == self.root else f"{self.relative(folder)}/"
        waiting = deque[Place]([(start, inherited_ignores(folder, self.root))])
        finder = StoreFinder()
        while waiting:
            listing = self._list(waiting.popleft(), finder)
            waiting += [place for place in listing.inside if place[1] is not None]
            yield from listing.items

    def _list(self, place: Place, finder: StoreFinder) -> Listing:
        prefix, ignores = place
        listing = Listing(os.path.join(self.root, prefix))
        try:
            with os.scandir(listing.folder) as scan:
                entries = {entry.name: entry for entry in scan}
        except OSError:
            return listing
        # What makes a file a store is inside its writers' folder, which can change by itself.
        listing.stable = not any(name.endswith("-writers") for name in entries)
        if ".gitignore" in entries and ignores is not None:
            ignores = ignores.adding(self.root / prefix / ".gitignore")
        stores, installed = finder.among(entries), _INSTALLED.search(prefix)
        for name, entry in sorted(entries.items()):
            slash, path = "/" * entry.is_dir(follow_symlinks=False), prefix + name
            closed = name == ".git" or name in stores or self._hides(path + slash)
            ignored = ignores is None or ignores.match(name + slash)
            listing.items.append(Item(path, bool(slash), entry.is_symlink(), closed, ignored))
            listing.paths.append(entry.path)
            if self._locked.verdict(path.lower() + slash):
                listing.locked.append(path)
            if closed:
                listing.closed.append(path)
            elif not (slash or entry.is_symlink() or entry.is_file()):
                listing.special.append(path)
            elif not slash:
                listing.may_hold_keys += [] if ignored and installed else [entry.path]
            elif entry.path != self._inner and (os.name != "nt" or self._is_real(path)):
                below = None if ignored or ignores is None else ignores.down(f"{name}/")
                listing.inside.append((f"{path}/", below))
        return listing

    def _is_real(self, folder: str) -> bool:
        """On Windows, a junction passes for a folder."""
        return self._real(folder) == self.root / folder

    def _files_with_keys(self, listing: Listing) -> list[Path]:
        times, (then, found) = times_of(listing.may_hold_keys), listing.keys
        if times is None or times != then:
            found = [Path(path) for path in listing.may_hold_keys if self._holds_key(path)]
            listing.keys = times, found
        return found

    def _as_on_disk(self, written: Path) -> Path:
        """Replace each name that does not exist by the one name beside it that looks the same."""
        place = self.root
        for name in written.relative_to(self.root).parts:
            if not os.path.lexists(place / name):
                with contextlib.suppress(OSError):
                    typed = _as_typed(name)
                    alike = [other for other in os.listdir(place) if _as_typed(other) == typed]
                    name = alike[0] if len(alike) == 1 else name
            place /= name
        return place

    def _holds_key(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode) and status.st_size <= _KEY_SCAN_BYTES:
                if self._keys.get(path, ("",))[0] != (now := stamp(status)):
                    self._keys[path] = now, holds_key(contents(path))
                return self._keys[path][1]
        return False

    def _real(self, path: str | Path) -> Path:
        # Twice, because after a loop of links `realpath` leaves the rest of a path unresolved.
        return Path(os.path.realpath(os.path.realpath(self.root / path)))

    def _hides(self, path: str) -> bool:
        path = path.lower()
        matched = self._secrets.verdict(path) or self._hidden_globs.verdict(path)
        return bool(matched) or path.rstrip("/") in self._hidden_paths

    def _is_hidden(self, location: Path) -> bool:
        return any(map(self._hides, self._steps_to(location)))

    def _steps_to(self, location: Path) -> list[str]:
        """The path of each folder above a location, and then its own."""
        parts = location.relative_to(self.root).parts
        parents = ("/".join(parts[:depth]) + "/" for depth in range(1, len(parts)))
        return [*parents, self.relative(location) + "/" * os.path.isdir(location)]


def _is_secret(folder: Path) -> bool:
    secrets = Patterns([*SECRETS.split(), ".git"])
    return any(secrets.verdict(f"{name.lower()}/") for name in folder.parts[1:])


def _as_typed(name: str) -> str:
    return name if name.isascii() else unicodedata.normalize("NFC", name).translate(_LOOKALIKES)


def _spelt_out(name: str) -> str:
    return "".join(ascii(c)[1:-1] if ord(c) in _LOOKALIKES else c for c in name)


def _searchable(folder: str | Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _existing(paths: list[Path]) -> list[Path]:
    return sorted(set(filter(os.path.exists, paths)))
