"""Checks a conversation against its case. Each check yields a message for each failure."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import regex

from ..contracts import events as ev
from ..contracts.text import as_text
from ..contracts.tools import ToolError
from ..log import views
from ..tools.builtin.files import disk
from ..tools.builtin.files.workspace import Workspace
from .cases import Case, FileChecks, TextChecks, skills_in

_REGEX_SECONDS = 2


def check_steps(case: Case, events: Sequence[ev.Event]) -> Iterator[str]:
    skills, runs = skills_in(events), views.runs(events)
    if case.skill and case.skill not in skills:
        yield f"The skill was {', '.join(skills) or 'none'}, not {case.skill}."
    if case.not_skill in skills:
        yield f"The skill {case.not_skill} was used."
    for tool in dict.fromkeys([*case.tools, *case.arguments]):
        wanted = case.arguments.get(tool, {})
        given = [call.arguments for call, _ in views.successful_calls(runs) if call.tool == tool]
        if not given:
            yield f"{tool} did not run, or failed."
        elif not any(_includes(arguments, wanted) for arguments in given):
            yield f"{tool} never got {as_text(wanted)}. It got {as_text(given):.300}"
    tried = {call.tool for call, _ in views.tool_calls(runs)}
    yield from (f"{tool} was called, and is forbidden." for tool in case.not_tools if tool in tried)


def _includes(given: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Compare arguments, also as text, because YAML reads an order id such as 17 as a number."""
    return all(
        name in given and (given[name] == value or as_text(given[name]) == as_text(value))
        for name, value in wanted.items()
    )


def check_text(checks: TextChecks, text: str, what: str) -> Iterator[str]:
    lower = text.casefold()
    faults = [f"lacks {part!r}" for part in checks.contains if part.casefold() not in lower]
    faults += [f"has {part!r}" for part in checks.not_contains if part.casefold() in lower]
    if checks.equals and text.strip() not in map(str.strip, checks.equals):
        faults.append(f"is not {' or '.join(map(repr, checks.equals)):.300}")
    for pattern in checks.regex:
        try:
            if not regex.search(pattern, text, regex.MULTILINE, timeout=_REGEX_SECONDS):
                faults.append(f"does not match /{pattern}/")
        except TimeoutError:
            faults.append(f"takes over {_REGEX_SECONDS} seconds to match against /{pattern}/")
    yield from (f"{what} {fault}: {text!r:.300}" for fault in faults)


def check_file(checks: FileChecks, root: Path, name: str) -> Iterator[str]:
    try:  # a symlink that the agent made must not bring an outside file into the report
        path = Workspace(root).resolve(name)
        if path.exists() != checks.exists:
            yield f"{name} does not exist." if checks.exists else f"{name} exists."
        elif checks.exists and checks != FileChecks():
            yield from check_text(checks, disk.as_text(disk.read_bytes(path, name), name)[0], name)
    except ToolError as error:
        yield str(error)
