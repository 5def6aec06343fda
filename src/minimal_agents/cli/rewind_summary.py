"""Describes a rewind for a person: the edits first, and many files counted by folder."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from ..contracts import events as ev
from ..contracts.text import call_line
from ..core.rewind import Rewind
from ..tools.builtin.files.snapshots import ABSENT
from ..tools.builtin.shell.jobs import running_jobs
from .output import one_line

_DIFF_LINES, _LISTED = 80, 20
_INSTALLED = {"site-packages", "node_modules", ".venv", "venv", "__pycache__", ".pytest_cache"}
_COMMIT = re.compile(r"\bgit\b[^;&|\n]*\scommit\b")


def describe_rewind(plan: Rewind, session: str, done: bool) -> str:
    steps = plan.files.steps
    deleted = [path for path, (_, goal) in steps.items() if goal == ABSENT]
    missing = [path for path, (now, _) in steps.items() if now == ABSENT]
    changed = [path for path, step in steps.items() if ABSENT not in step]
    files = [p for p in (*changed, *missing, *deleted) if any(e.kind == "file" for e in steps[p])]
    lines, left_out = _diffs(plan, files)
    if left_out:
        lines.append(f"[Diffs that are not shown: {left_out:,}.]")
    if left_out and not done:
        command = f"minimal-agents rewind {shlex.quote(session)} --to {plan.report.to} --json"
        lines[-1] = f"{lines[-1][:-1]} `{command}` has them all.]"
    lasting = [_what_stays(call, in_part) for call, in_part in plan.lasting]
    for reason in dict.fromkeys(plan.files.lost.values()):
        paths = [path for path, why in plan.files.lost.items() if why == reason]
        lasting += [f"{name}: {reason}" for name in _names(paths)]
    for title, items in (
        ("Changed back" if done else "To change back", _names(changed)),
        ("Brought back" if done else "To bring back", _names(missing)),
        ("Deleted" if done else "To delete", _names(deleted)),
        ("Kept, as something else changed them later", _names(plan.files.kept)),
        ("Cannot be undone", lasting),
        ("Not stopped", running_jobs(session)),
    ):
        if items:
            lines += [f"{title}:", *(f"  {item}" for item in items[:_LISTED])]
        if len(items) > _LISTED:
            lines.append(f"  and {len(items) - _LISTED} more, which --json lists")
    return "\n".join([*lines, f"The conversation goes back to event {plan.report.to}."])


def _diffs(plan: Rewind, files: list[Path]) -> tuple[list[str], int]:
    """Return the lines of the diffs that fit, and the number of the others."""
    lines, shown = list[str](), 0
    for path in files:
        more = plan.diffs[path].removesuffix("\n").split("\n")
        fits = len(lines) + len(more) <= _DIFF_LINES and len(plan.diffs[path]) < 200 * _DIFF_LINES
        if fits and not _is_installed(path):
            lines, shown = lines + more, shown + 1
    return lines, len(files) - shown


def _what_stays(call: ev.ToolProposed, in_part: bool) -> str:
    command = call.arguments.get("command")
    if call.tool != "run_command" or not isinstance(command, str):
        return one_line(call_line(call.tool, call.arguments), 120)
    if not in_part:
        stays = "Whatever it changed stays."
    elif call.arguments.get("access") == "network":
        stays = "What it sent, or changed outside the workspace, stays."
    elif _COMMIT.search(command):
        stays = "A commit that it made stays in git's history. Only the files go back."
    else:
        stays = "What it did to .git or outside the workspace stays."
    return f"$ {one_line(command, 100)}\n    {stays}"


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(_shown(path).parts)


def _shown(path: Path) -> Path:
    here = os.path.realpath(os.curdir)
    return path.relative_to(here) if path.is_relative_to(here) else path


def _names(paths: list[Path]) -> list[str]:
    """Name the project's own files, and then, more briefly, packages and caches."""
    own = _grouped((path for path in paths if not _is_installed(path)), _LISTED - 5)
    return own + _grouped(filter(_is_installed, paths), 5)


def _grouped(paths: Iterable[Path], most: int) -> list[str]:
    """Name the paths. While there are too many, the deepest are counted by folder instead."""
    every = {path: path.parts for path in paths}
    for depth in range(max(map(len, every.values()), default=0), 0, -1):
        groups: dict[tuple[str, ...], list[Path]] = {}
        for path, parts in every.items():
            groups.setdefault(parts[:depth], []).append(path)
        if len(groups) <= most or depth == 1:
            return [
                f"{_shown(Path(os.path.commonpath(some)))}{os.sep} ({len(some):,} paths)"
                if some[1:]
                else str(_shown(some[0]))
                for some in groups.values()
            ]
    return []
