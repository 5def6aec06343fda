"""Undoes the changes that snapshots have recorded, and leaves alone what was changed later."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..store_files import belongs_to_store
from .disk import MAX_FILE_BYTES, diff, replace_file
from .snapshots import ABSENT, ANY_MODE, Change, Entry, examine, get_blobs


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
        self._copies = get_blobs(entry.content for entry in files)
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
            after = after._replace(mode=goal.mode) if after.mode == ANY_MODE else after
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

    def diffs(self) -> dict[Path, str]:
        parts = {}
        for path, (now, goal) in self.steps.items():
            if "file" in (now.kind, goal.kind) and now.content != goal.content:
                old, new = self._copies.get(now.content), self._copies.get(goal.content)
                parts[path] = diff(str(path), old, new)
            else:
                parts[path] = f"{path}: {_describe(now)} becomes {_describe(goal)}\n"
        return parts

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
    return examine(path, path.lstat(), MAX_FILE_BYTES)[0]


def _behind_link(path: Path) -> bool:
    return Path(os.path.realpath(path.parent)) != path.parent


def _describe(entry: Entry) -> str:
    details = {"absent": "nothing", "link": f"a link to {entry.content}"}
    return details.get(entry.kind, f"a {entry.kind} of mode {entry.mode:o}")
