"""Records what each tool call changed in a workspace, so that a rewind can undo it.

A command has a file KEY.open with the state before it, which becomes KEY.json with what it changed.
A write knows its change in advance, so it saves KEY.json first, and a crash cannot lose any of it.
File contents go into our own git object store. Without git, no contents are stored.
"""

import asyncio
import contextlib
import hashlib
import json
import os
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
from .disk import MAX_FILE_BYTES, contents, git_program, holds_key, replace_file, stamp
from .listings import SETTLED_NS, Item, Listing, Times, times_of
from .markers import abandoned, marked, remove_leftovers
from .workspace import Workspace

_BUDGET = {False: 2**30, True: 64 * 2**20}  # bytes copied at once, by whether git ignores them
_LEAST_COST = 8192  # of one file, so that the budget limits their number too
_HEARTBEAT = 0.5  # seconds
ANY_MODE = -1  # of what a write is about to make


class Entry(NamedTuple):
    kind: str = "absent"  # or file, link, folder, uncopied, or later (changed after a crash)
    mode: int = 0
    content: str = ""  # a blob's name, a link's target, or an uncopied file's stamp

    def read(self) -> bytes | None:
        """Raises `KeyError` if there is no copy."""
        return None if self.kind == "absent" else get_blobs([self.content])[self.content]


class Change(NamedTuple):
    path: Path
    before: Entry
    after: Entry


ABSENT, _CLOSED, _LATER = Entry(), Entry("uncopied"), Entry("later")
_Scan = dict[str, tuple[str, Entry]]  # by path: its stamp and its entry


class _Part(NamedTuple):
    """The scan of one folder. It is used again while its listing and times stay the same."""

    listing: Listing
    times: Times | None
    found: _Scan
    settled: _Scan  # those of `found` that cannot change without a new stamp
    as_json: bytes  # `found`, without its braces
    uncopied: set[str]  # the sizes and times of the files that have no copy
    unwatched: bool  # ignored and past the budget, so only a change of its listing is noticed


class Snapshots:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._parts: dict[str, _Part] = {}  # by folder
        self._pruned = ""

    @contextlib.asynccontextmanager
    async def around(self, key: str, reaches_outside: bool = False) -> AsyncIterator[None]:
        """Record what the block does to the workspace, and whether it may do more than that."""
        if not key:
            yield
            return
        with marked("call", key):
            record, before = await in_thread(self._open, key)
            if reaches_outside:
                _file(key, "outside").touch()
            heartbeat = asyncio.create_task(_heartbeat(_file(key, "open")))
            try:
                yield
            finally:
                heartbeat.cancel()
                with contextlib.suppress(OSError):  # the record stays open, as after a crash
                    await in_thread(self._close, key, record, before)

    def _open(self, key: str) -> tuple[dict[str, Any], list[_Part]]:
        workspace = self._workspace
        begin(key)
        _save(key, "open", None)  # holds off pruning
        record: dict[str, Any] = {
            "root": str(workspace.root),
            "extra": [str(folder.root) for folder in workspace.extra],
            "hidden": [(isinstance(entry, str), str(entry)) for entry in workspace.hidden],
            "paths": None,  # the first release recorded a write in this way too, with its paths
        }
        started, parts = time.time_ns(), self._scan(None)
        record["started"] = started if any(part.unwatched for part in parts) else 0
        before = b", ".join(part.as_json for part in parts if part.found)
        head = json.dumps(record).removesuffix("}").encode()
        replace_file(_file(key, "open"), b'%b, "before": {%b}}' % (head, before))
        return record, parts

    def _close(self, key: str, record: dict[str, Any], before: list[_Part]) -> None:
        uncopied = set[str]().union(*(part.uncopied for part in before))
        after = self._scan(None, uncopied)
        same = set(map(id, before)) & set(map(id, after))
        old, new = (_joined(p for p in parts if id(p) not in same) for parts in (before, after))
        _save(key, "json", [*(_load(key, "json") or ()), *_differences(record, old, new)])
        _file(key, "open").unlink()

    def _compare(self, record: dict[str, Any], until: float) -> Iterator[Any]:
        """Find what the command of a crashed process changed."""
        after = _joined(self._scan(record["paths"], _uncopied(record["before"])))
        return _differences(record, record["before"], after, until)

    def _scan(self, paths: list[str] | None, uncopied: Container[str] = ()) -> list[_Part]:
        """Copy the files, except those that match `uncopied`: they may be moved secrets."""
        if self._pruned != (pruned := _load("pruned", "mark")):
            self._parts, self._pruned = {}, pruned
        copier, parts = _Copier(uncopied), dict[str, _Part]()
        for prefix, listing in self._listings(paths):
            part = self._parts.get(listing.folder)
            if not (part and part.listing is listing and part.unwatched):
                times = times_of(listing.paths)
                if not (part and times and part.listing is listing and part.times == times):
                    part = copier.copy(prefix, listing, times, part.settled if part else {})
            parts[listing.folder] = part
        self._parts = parts if copier.flush() else {}
        return list(parts.values())

    def _listings(self, paths: list[str] | None) -> Iterator[tuple[str, Listing]]:
        """Yield each listing with what goes before its paths: those in extra folders are whole."""
        workspace = self._workspace
        if paths is not None:
            items = [Item(path, False, False, False, False) for path in paths]
            yield "", Listing("", False, items, [os.path.join(workspace.root, p) for p in paths])
            return
        for folder in (workspace, *workspace.extra):
            prefix = "" if folder is workspace else os.path.join(folder.root, "")
            yield from ((prefix, listing) for listing in folder.survey())


def _differences(
    record: dict[str, Any], before: dict[str, Any], after: _Scan, until: float | None = None
) -> Iterator[Any]:
    # The stamp of an unwatched file may be out of date, so after a move only its age shows it.
    one_left = any(before[path][1][0] == "uncopied" for path in before.keys() - after.keys())
    moved_if_before = record.get("started", 0) if one_left else 0
    for path in before.keys() | after.keys():
        (then, old), (now, new) = before.get(path, ("", ABSENT)), after.get(path, ("", ABSENT))
        if tuple(old) != new and not (then == now and "uncopied" in (old[0], new.kind)):
            if moved_if_before and new.kind == "file" and int(now.split()[1]) < moved_if_before:
                new = Entry("uncopied", new.mode, now)
            stayed = old[0] == new.kind == "folder"  # its time changes with its children
            late = until and now and not stayed and int(now.split()[2]) / 1e9 > until
            yield os.path.join(record["root"], path), old, _LATER if late else new


def _uncopied(scan: dict[str, Any]) -> set[str]:
    return {_size_and_mtime(then) for then, entry in scan.values() if entry[0] == "uncopied"}


def _joined(parts: Iterable[_Part]) -> _Scan:
    joined = _Scan()
    for part in parts:
        joined |= part.found
    return joined


class _Copier:
    """Stores the files of one scan, in batches and within the budget."""

    def __init__(self, uncopied: Container[str]) -> None:
        self._uncopied, self._budget = uncopied, dict(_BUDGET)
        self._ignored = 0  # how many such items it has seen
        self._settled = time.time_ns() - SETTLED_NS
        self._batch, self._size, self._stored = list[bytes](), 0, True

    def copy(self, prefix: str, listing: Listing, times: Times | None, known: _Scan) -> _Part:
        found, settled = _Scan(), _Scan()
        for item, real in zip(listing.items, listing.paths, strict=True):
            try:
                status = os.lstat(real)
            except OSError:
                continue
            path, now = prefix + item.path, stamp(status)
            if item.closed:
                found[path] = now, _CLOSED
            elif known.get(path, ("",))[0] == now:
                found[path] = settled[path] = known[path]
            else:
                found[path] = now, self._store(real, status, item.ignored)
                if found[path][1].kind != "file" or status.st_ctime_ns < self._settled:
                    settled[path] = found[path]
                else:
                    times = None
        self._ignored += sum(item.ignored for item in listing.items)
        unwatched = (
            self._ignored > _BUDGET[True] // _LEAST_COST
            and all(item.ignored and not item.closed for item in listing.items)
            and all(entry.kind != "file" for _, entry in found.values())
        )
        as_json = json.dumps(found)[1:-1].encode()
        return _Part(listing, times, found, settled, as_json, _uncopied(found), unwatched)

    def _store(self, real: str, status: os.stat_result, ignored: bool) -> Entry:
        moved = _size_and_mtime(stamp(status)) in self._uncopied
        entry, raw = examine(
            real, status, -1 if moved else min(self._budget[ignored], MAX_FILE_BYTES)
        )
        if raw is not None:
            self._budget[ignored] -= max(len(raw), _LEAST_COST)
            self._batch.append(raw)
            self._size += len(raw)
            if self._size > MAX_FILE_BYTES:
                self.flush()
        return entry

    def flush(self) -> bool:
        """Store what is waiting, and return whether everything so far has been stored."""
        self._stored = _put_blobs(self._batch) and self._stored
        self._batch, self._size = [], 0
        return self._stored


def examine(real: str | Path, status: os.stat_result, limit: int) -> tuple[Entry, bytes | None]:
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
    new = Entry("file", ANY_MODE, name_of(after)) if copied else _CLOSED
    folders = [folder for folder in real.parents if not folder.exists()]
    planned = [(real, old, new), *((f, ABSENT, Entry("folder", ANY_MODE)) for f in folders)]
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
            workspace = Workspace(record["root"], hidden, extra=record.get("extra", ()))
            done += Snapshots(workspace)._compare(record, until)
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


def name_of(raw: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(raw), raw), usedforsecurity=False).hexdigest()


def _put_blobs(contents: list[bytes]) -> bool:
    if contents and not (_store() / "objects").exists():
        _git("init", "--bare", "--template=")
    stream = b"".join(b"blob\ndata %d\n%b\n" % (len(raw), raw) for raw in contents)
    return not contents or _git("fast-import", "--quiet", feed=stream) is not None


def get_blobs(names: Iterable[str]) -> dict[str, bytes]:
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
    if git := git_program():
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
