"""Records what each tool call changed in a workspace, and undoes those changes on a rewind.

A command has a file KEY.open with the state before it, which becomes KEY.json with what it changed.
A write knows its change in advance, so it saves KEY.json first, and a crash cannot lose any of it.
File contents go into our own git object store. Without git, no contents are stored.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import stat
import subprocess
import time
from collections.abc import AsyncIterator, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ....contracts.errors import ConfigError
from ....paths import home
from ....threads import in_thread
from ..store_files import belongs_to_store
from .disk import MAX_FILE_BYTES, contents, diff, holds_key, replace_file, stamp
from .markers import abandoned, marked, remove_leftovers
from .workspace import Workspace

_BUDGET = {False: 2**30, True: 64 * 2**20}  # bytes copied at once, by whether git ignores them
_LEAST_COST = 8192  # of one file, so that the budget limits their number too
_HEARTBEAT = 0.5  # seconds
_ANY_MODE = -1  # of what a write is about to make


class Entry(NamedTuple):
    kind: str = "absent"  # or file, link, folder, uncopied, or later (changed after a crash)
    mode: int = 0
    content: str = ""  # a blob's name, a link's target, or an uncopied file's stamp

    def read(self) -> bytes | None:
        """Raises `KeyError` if there is no copy."""
        return None if self.kind == "absent" else _get_blobs([self.content])[self.content]


class Change(NamedTuple):
    path: Path
    before: Entry
    after: Entry


ABSENT, _CLOSED, _LATER = Entry(), Entry("uncopied"), Entry("later")
_Scan = dict[str, tuple[str, Entry]]  # by path: its stamp and its entry


class Snapshots:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._known: _Scan = {}
        self._pruned = ""

    @contextlib.asynccontextmanager
    async def around(self, key: str, reaches_outside: bool = False) -> AsyncIterator[None]:
        """Record what the block does to the workspace, and whether it may do more than that."""
        if not key:
            yield
            return
        with marked("call", key):
            record = await in_thread(self._open, key)
            if reaches_outside:
                _file(key, "outside").touch()
            heartbeat = asyncio.create_task(_heartbeat(_file(key, "open")))
            try:
                yield
            finally:
                heartbeat.cancel()
                with contextlib.suppress(OSError):  # the record stays open, as after a crash
                    await in_thread(self._close, key, record)

    def _open(self, key: str) -> dict[str, Any]:
        workspace = self._workspace
        begin(key)
        _save(key, "open", None)  # holds off pruning
        record = {
            "root": str(workspace.root),
            "hidden": [(isinstance(entry, str), str(entry)) for entry in workspace.hidden],
            "paths": None,  # the first release recorded a write in this way too, with its paths
            "before": self._scan(None),
        }
        _save(key, "open", record)
        return record

    def _close(self, key: str, record: dict[str, Any]) -> None:
        _save(key, "json", [*(_load(key, "json") or ()), *self._compare(record)])
        _file(key, "open").unlink()

    def _compare(self, record: dict[str, Any], until: float | None = None) -> Iterator[Any]:
        before = record["before"]
        uncopied = {_size_and_mtime(then) for then, old in before.values() if old[0] == "uncopied"}
        after = self._scan(record["paths"], uncopied)
        for path in before.keys() | after.keys():
            (then, old), (now, new) = before.get(path, ("", ABSENT)), after.get(path, ("", ABSENT))
            if tuple(old) != new and not (then == now and "uncopied" in (old[0], new.kind)):
                stayed = old[0] == new.kind == "folder"  # its time changes with its children
                late = until and now and not stayed and int(now.split()[2]) / 1e9 > until
                yield os.path.join(record["root"], path), old, _LATER if late else new

    def _scan(self, paths: list[str] | None, uncopied: Container[str] = ()) -> _Scan:
        """Copy the files, except those that match `uncopied`: they may be moved secrets."""
        if self._pruned != (pruned := _load("pruned", "mark")):
            self._known, self._pruned = {}, pruned
        root = self._workspace.root
        listed: Iterable[tuple[str, Any, bool, bool]] = (
            self._workspace.everything(root)
            if paths is None
            else [(p, 0, False, False) for p in paths]
        )
        found, budget, recent = _Scan(), dict(_BUDGET), time.time() - 2
        batch, size, stored = list[bytes](), 0, True
        for path, _, closed, ignored in listed:
            real = os.path.join(root, path)
            try:
                status = os.lstat(real)
            except OSError:
                continue
            now = stamp(status)
            if closed or self._known.get(path, ("",))[0] == now:
                found[path] = (now, _CLOSED) if closed else self._known[path]
                continue
            limit = -1 if _size_and_mtime(now) in uncopied else min(budget[ignored], MAX_FILE_BYTES)
            entry, raw = _examine(real, status, limit)
            found[path] = now, entry
            if raw is not None:
                budget[ignored] -= max(len(raw), _LEAST_COST)
                batch.append(raw)
                if (size := size + len(raw)) > MAX_FILE_BYTES:
                    batch, size, stored = [], 0, _put_blobs(batch) and stored
            # A file written within one tick of its clock could change again and keep its stamp.
            if paths is None and (raw is None or status.st_ctime < recent):
                self._known[path] = found[path]
        if not (_put_blobs(batch) and stored):
            self._known = {}
        return found


def _examine(real: str | Path, status: os.stat_result, limit: int) -> tuple[Entry, bytes | None]:
    """What is at a path, and its bytes if they may be copied."""
    mode = stat.S_IMODE(status.st_mode)
    with contextlib.suppress(OSError):
        if stat.S_ISDIR(status.st_mode):
            return Entry("folder", mode), None
        if stat.S_ISLNK(status.st_mode):
            return Entry("link", 0, os.readlink(real)), None
        small = stat.S_ISREG(status.st_mode) and status.st_size <= limit
        if small and not holds_key(raw := contents(real)):
            return Entry("file", mode, name_of(raw)), raw
    return Entry("uncopied", mode, stamp(status)), None


def begin(key: str) -> None:
    """Start the record of a call, after those of crashed calls and of its own earlier try."""
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    _recover()
    _finish(key)


def write(key: str, real: Path, before: bytes | None, after: bytes) -> None:
    """Replace a file's bytes, as part of a call that has begun."""
    copied = not holds_key(after)
    old = ABSENT if before is None else Entry("file", _mode(real), name_of(before))
    new = Entry("file", _ANY_MODE, name_of(after)) if copied else _CLOSED
    folders = [folder for folder in real.parents if not folder.exists()]
    planned = [(real, old, new), *((f, ABSENT, Entry("folder", _ANY_MODE)) for f in folders)]
    earlier = _changes(key)
    _save(key, "open", None)  # holds off pruning
    _put_blobs([raw for raw in (before, after if copied else None) if raw is not None])
    _save(key, "json", [*earlier, *((str(path), *entries) for path, *entries in planned)])
    _file(key, "open").unlink()
    try:
        replace_file(real, after)
    except OSError:
        del planned[0]
        raise
    finally:
        with contextlib.suppress(OSError):  # the plan stands, as after a crash
            made = [(str(p), a, b._replace(mode=_mode(p))) for p, a, b in planned if p.exists()]
            _save(key, "json", [*earlier, *made])


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _recover() -> None:
    """Finish the records of crashed commands, before later calls change the same files."""
    remove_leftovers()
    for key in abandoned("call"):
        if _file(key, "open").exists():
            _finish(key)


def _finish(key: str) -> None:
    _save(key, "json", _changes(key))
    _file(key, "open").unlink(missing_ok=True)


def changes_of(key: str) -> list[Change] | None:
    """What a call changed or was about to, in order. None if the call keeps no snapshots."""
    _recover()
    if not _file(key, "json").exists():
        return None
    return [Change(Path(path), Entry(*old), Entry(*new)) for path, old, new in _changes(key)]


def reached_outside(key: str) -> bool:
    """Whether a command had the network or no sandbox, so that its record may not be all it did."""
    return _file(key, "outside").exists()


def forget(keys: Iterable[str]) -> None:
    """Remove these calls' records, and every copy that no other record needs."""
    endings = ("json", "open", "outside")
    files = [path for key in keys for end in endings if (path := _file(key, end)).exists()]
    for path in files:
        path.unlink()
    if not files or any(p.stat().st_mtime > time.time() - 600 for p in _folder().glob("*.open")):
        return  # a call may be storing copies now, so these go with the next deletion
    _save("pruned", "mark", str(time.time()))
    changes = (change for p in _folder().glob("*.json") for change in json.loads(p.read_bytes()))
    entries = [entry for _, *both in changes for entry in both]
    for record in filter(None, (json.loads(p.read_bytes()) for p in _folder().glob("*.open"))):
        entries += [entry for _, entry in record["before"].values()]
    _prune_blobs({content for kind, _, content in entries if kind == "file"})


def _changes(key: str) -> list[Any]:
    """Load a call's changes. After a crash, those later than its last heartbeat are not its own."""
    done: list[Any] = _load(key, "json") or []
    if record := _load(key, "open"):
        hidden = [entry if pattern else Path(entry) for pattern, entry in record["hidden"]]
        until = _file(key, "open").stat().st_mtime + 2 * _HEARTBEAT
        with contextlib.suppress(ConfigError):  # the workspace has gone
            done += Snapshots(Workspace(record["root"], hidden))._compare(record, until)
    return done


def _size_and_mtime(stamp: str) -> str:
    """Return the part of a stamp that stays the same when a file is moved."""
    return stamp.rpartition(" ")[0]


async def _heartbeat(path: Path) -> None:
    with contextlib.suppress(OSError):
        while True:
            await asyncio.sleep(_HEARTBEAT)
            os.utime(path)


def _folder() -> Path:
    return home() / "snapshots"


def _file(key: str, ending: str) -> Path:
    return _folder() / f"{quote(key, safe='')}.{ending}"


def _save(key: str, ending: str, value: Any) -> None:
    replace_file(_file(key, ending), json.dumps(value).encode())


def _load(key: str, ending: str) -> Any:
    path = _file(key, ending)
    return json.loads(path.read_bytes()) if path.exists() else None


class Restoration:
    """A plan to undo changes. Nothing is touched until `apply`."""

    def __init__(self, changes: Iterable[Change]) -> None:
        self.steps: dict[Path, tuple[Entry, Entry]] = {}  # what is there, and what should be
        self.kept: list[Path] = []
        self.lost: dict[Path, str] = {}  # with the reason
        histories: dict[Path, list[Change]] = {}
        for change in changes:
            histories.setdefault(change.path, []).append(change)
        for path, history in sorted(histories.items()):
            if not belongs_to_store(path):
                self._plan(path, history)
        files = {e for step in self.steps.values() for e in step if e.kind == "file"}
        self._copies = _get_blobs(entry.content for entry in files)
        for path, (now, goal) in reversed(list(self.steps.items())):
            if any(e.kind == "file" and e.content not in self._copies for e in (now, goal)):
                self.lost[path] = "there is no copy (copies need git to be installed)"
                del self.steps[path]
            elif now.kind == "folder" != goal.kind and not self._empties(path):
                self.kept.append(path)
                del self.steps[path]

    def _plan(self, path: Path, history: list[Change]) -> None:
        goal = now = _entry_at(path)
        for _, before, after in reversed(history):
            after = after._replace(mode=goal.mode) if after.mode == _ANY_MODE else after
            if goal == history[0].before and goal != after:
                break  # already undone
            # An uncopied file is never removed: it may be the only copy of one that was moved.
            if "uncopied" in (before.kind, after.kind):
                self.lost[path] = "it was not copied (too large, secret or special)"
                break
            if goal not in (before, after):
                self.kept.append(path)
                break
            goal = before
        if goal != now:
            self.steps[path] = now, goal

    def _empties(self, folder: Path) -> bool:
        return os.access(folder, os.R_OK) and all(child in self.steps for child in folder.iterdir())

    def diff(self) -> str:
        parts = []
        for path, (now, goal) in self.steps.items():
            if "file" in (now.kind, goal.kind) and now.content != goal.content:
                old, new = self._copies.get(now.content), self._copies.get(goal.content)
                parts.append(diff(str(path), old, new))
            else:
                parts.append(f"{path}: {_describe(now)} becomes {_describe(goal)}\n")
        return "".join(parts)

    def apply(self) -> None:
        """Clear from the leaves up and rebuild from the top down, with folders unlocked."""
        passes = (_unlock, reversed), (_clear, reversed), (self._build, iter), (_lock, reversed)
        for action, paths in passes:
            for path in paths(list(self.steps)):
                try:
                    action(path, *self.steps[path])
                except OSError as error:
                    self.lost[path] = error.strerror or str(error)
                    del self.steps[path]

    def _build(self, path: Path, now: Entry, goal: Entry) -> None:
        if _behind_link(path) and goal != ABSENT:
            raise OSError("its folder is now a link")
        if goal.kind == "file":
            replace_file(path, self._copies[goal.content], goal.mode)
        elif goal.kind == "link":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(goal.content)
        elif goal.kind == "folder":
            path.mkdir(parents=True, exist_ok=True)


def _unlock(path: Path, now: Entry, goal: Entry) -> None:
    if _entry_at(path) != now:
        raise OSError("it changed during the rewind")
    if now.kind == "folder" and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        path.chmod(now.mode | 0o700)


def _clear(path: Path, now: Entry, goal: Entry) -> None:
    if now.kind == "folder" != goal.kind:
        path.rmdir()
    elif now.kind == "link" or now.kind == "file" != goal.kind:
        path.unlink()


def _lock(path: Path, now: Entry, goal: Entry) -> None:
    if goal.kind == "folder":
        path.chmod(goal.mode)


def _entry_at(path: Path) -> Entry:
    if _behind_link(path) or not os.path.lexists(path):
        return ABSENT
    return _examine(path, path.lstat(), MAX_FILE_BYTES)[0]


def _behind_link(path: Path) -> bool:
    return Path(os.path.realpath(path.parent)) != path.parent


def _describe(entry: Entry) -> str:
    details = {"absent": "nothing", "link": f"a link to {entry.content}"}
    return details.get(entry.kind, f"a {entry.kind} of mode {entry.mode:o}")


def name_of(raw: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(raw), raw), usedforsecurity=False).hexdigest()


def _put_blobs(contents: list[bytes]) -> bool:
    if contents and not (_store() / "objects").exists():
        _git("init", "--bare", "--template=")
    stream = b"".join(b"blob\ndata %d\n%b\n" % (len(raw), raw) for raw in contents)
    return not contents or _git("fast-import", "--quiet", feed=stream) is not None


def _get_blobs(names: Iterable[str]) -> dict[str, bytes]:
    reply = _git("cat-file", "--batch", feed=_lines(names)) or b""
    found, position = {}, 0
    while (end := reply.find(b"\n", position)) > 0:
        name, *_, size = reply[position:end].decode().split()
        position = end + 1
        if size.isdecimal():
            found[name] = reply[position : position + int(size)]
            position += int(size) + 1
    return found


def _prune_blobs(names: Iterable[str]) -> None:
    known = _git("cat-file", "--batch-check=%(objectname)", feed=_lines(names))
    if known is None:
        return
    present = _lines(line for line in known.decode().splitlines() if " " not in line)
    if pack := _git("pack-objects", "-q", "objects/pack/pack", feed=present):
        for path in _store().glob("objects/*/*"):
            if pack.decode().strip() not in path.name:
                path.chmod(0o600)  # Windows deletes no read-only file
                path.unlink()


def _git(*arguments: str, feed: bytes = b"") -> bytes | None:
    env = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    env |= {"GIT_DIR": ".", "GIT_CONFIG_NOSYSTEM": "1", "GIT_DEFAULT_HASH": "sha1"}
    # A relative answer would be a program in the current folder, which the model can write.
    if os.path.isabs(git := shutil.which("git") or ""):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            _store().mkdir(exist_ok=True)
            command = [git, "-c", "core.compression=1", *arguments]
            return subprocess.run(
                command, input=feed, cwd=_store(), env=env, capture_output=True, check=True
            ).stdout
    return None


def _store() -> Path:
    return _folder() / "git"


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()
