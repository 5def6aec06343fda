"""Reads case files, and writes a session as a case. Each field of `Case` is a key in the file."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

import regex

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.text import as_text, redact
from ..folder.settings import Amount, Count, Texts, hint, read_as
from ..log import views
from ..skills.skill import Skill
from ..yaml_text import Keys, read_yaml

_TOOLS_OF_A_RUN = ("load_skill", "find_skills", "read_skill_file", "read_artifact", "find_tools")
_VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*(?::-[^}]*)?\}")
_INTERNAL_TOOLS = ("Thought", "Finish", "find_tools", "read_artifact")  # not part of the task
_LONGEST_ARGUMENT = 80  # a longer one, such as a file's content, rarely repeats exactly


@dataclass(frozen=True, kw_only=True)
class TextChecks:
    contains: Texts = ()
    not_contains: Texts = ()
    regex: Texts = ()
    equals: Texts = ()  # any one of them


@dataclass(frozen=True, kw_only=True)
class FileChecks(TextChecks):
    exists: bool = True


@dataclass(frozen=True, kw_only=True)
class Case(TextChecks):
    name: str = ""
    input: Texts = ()  # the messages of one conversation
    given: dict[str, str] = field(default_factory=dict)
    approve: Texts = ()
    refuse: Texts = ()
    skill: str | None = None
    not_skill: str | None = None
    tools: Texts = ()
    not_tools: Texts = ()
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, FileChecks] = field(default_factory=dict)
    command: str | None = None
    max_turns: Count | None = None
    max_total_tokens: Count | None = None
    max_seconds: Amount | None = None
    max_cost: Amount | None = None


@dataclass(frozen=True)
class _Keyed:
    cases: tuple[Case, ...] = ()


class CaseFile:
    def __init__(self, path: Path) -> None:
        self._document = read_yaml(path)
        data = self._document.data
        self._top: Keys = ("cases",) if isinstance(data, dict) and "cases" in data else ()
        data = data["cases"] if self._top else data
        if not isinstance(data or [], list):
            raise self.error("the cases must be a list. Start each with `- input:`.")
        for number, written in enumerate(data or ()):
            if not isinstance(written, dict):
                raise self.error("a case needs keys. Start it with `- input:`.", number)
        read = read_as(_Keyed if self._top else tuple[Case, ...], path)
        self.cases: tuple[Case, ...] = read.cases if self._top else read
        for number, case in enumerate(self.cases):
            for fault, keys in _faults(case, data[number]):
                raise self.error(fault, number, *keys)

    def error(self, fault: str, *keys: str | int) -> Exception:
        return self._document.error(fault, *self._top, *keys)

    def unknown_names(self, tools: Collection[str], skills: Collection[str]) -> Iterator[str]:
        """Report tools and skills that are not loaded. A misspelt `not_tools` could never fail."""
        tools = [*tools, *_TOOLS_OF_A_RUN]
        for number, case in enumerate(self.cases):
            for key in ("tools", "not_tools", "arguments", "skill", "not_skill"):
                given = getattr(case, key) or ()
                names, known = ([given], skills) if isinstance(given, str) else (given, tools)
                for name in (name for name in names if name not in known):
                    fault = f"{key} names {name}, which is not loaded. {hint(name, known)}"
                    yield str(self.error(fault, number, key))
            for pattern in case.refuse:  # beside `approve: "*"`, a typo would approve the call
                if not any(fnmatchcase(tool, pattern) for tool in tools):
                    fault = f"refuse names {pattern}, which is not loaded. {hint(pattern, tools)}"
                    yield str(self.error(fault, number, "refuse"))


def _faults(case: Case, written: dict[str, Any]) -> Iterator[tuple[str, Keys]]:
    if not case.input or not all(text.strip() for text in case.input):
        yield "this case has no input. Add one, as in `input: hello`.", ("input",)
    for key in ("given", "files"):
        for name in getattr(case, key):
            path = PureWindowsPath(name)  # which knows both kinds of slash
            if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
                yield f"{name!r} is not a file in the workspace. Give a relative path.", (key, name)
    yield from _faults_of_text(case, written, ())
    for name, checks in case.files.items():
        if not checks.exists and checks != FileChecks(exists=False):
            yield f"{name} must not exist, so has no text to check. Keep one.", ("files", name)
        yield from _faults_of_text(checks, written["files"][name] or {}, ("files", name))


def _faults_of_text(
    checks: TextChecks, written: dict[str, Any], keys: Keys
) -> Iterator[tuple[str, Keys]]:
    for key in TextChecks.__dataclass_fields__:
        if (text := written.get(key)) in ("", "~", "null"):
            fix = f'For this very text, write ["{text}"].'
            fix = fix if text or key == "equals" else "Give it a text, or remove it."
            yield f"{key} would check nothing. {fix}", (*keys, key)
        elif key in ("contains", "regex") and "" in getattr(checks, key):
            yield f"{key} has an empty text, which any text passes. Remove it.", (*keys, key)
    for number, pattern in enumerate(checks.regex):
        try:
            regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            fix = "Put a backslash before a bracket or sign that is meant as text."
            yield f"regex {pattern!r:.80} is not valid: {error}. {fix}", (*keys, "regex", number)


def examples_of(skills: Iterable[Skill]) -> Iterator[Case]:
    """Make cases of the skills' examples. They test only routing, so approvals are refused."""
    for skill in (skill for skill in skills if not skill.manual):
        for text in skill.examples:
            case = Case(input=(text,), refuse=("*",), skill=skill.name)
            yield replace(case, name=f"{skill.name} is for: {text}")
        for text in skill.counter_examples:
            case = Case(input=(text,), refuse=("*",), not_skill=skill.name)
            yield replace(case, name=f"{skill.name} is not for: {text}")


def named(cases: Iterable[Case]) -> Iterator[Case]:
    """Give each case a unique name, which identifies it in a baseline."""
    seen = Counter[str]()
    for case in cases:
        name = " ".join(redact(case.name or case.input[0]).split())[:100]
        while seen[name]:
            seen[name] += 1
            name = f"{name} #{seen[name]}"
        seen[name] = 1
        yield replace(case, name=name)


def skills_in(events: Sequence[ev.Event]) -> list[str]:
    chosen = [e.options.get("skill") for e in events if isinstance(e, ev.RunStarted)]
    loaded = [e.value for e in events if isinstance(e, ev.Noted) and e.key == "skill"]
    return list(dict.fromkeys(filter(None, chosen + loaded)))


def as_case(log: Sequence[ev.Event]) -> str:
    """Write a stored session as a case that the same behaviour would pass."""
    runs = views.runs(log)
    if not runs or any(run.started.images for run in runs):
        raise ConfigError("Only a session with messages, and with no pictures, can be a case.")
    approved, refused = set[str](), set[str]()
    for call, step in views.tool_calls(runs):
        for answer in (event for event in step.events if isinstance(event, ev.HumanAnswered)):
            (approved if answer.approved else refused).add(call.tool)
        if step.started and not step.started.reads_only:  # other flags may have allowed it unasked
            approved.add(call.tool)
    skipped, ended = {*refused, *_INTERNAL_TOOLS}, runs[-1].ended
    calls = {c.tool: c for c, _ in views.successful_calls(runs) if c.tool not in skipped}
    case = {
        "input": [_literal(_message(run.started)) for run in runs],
        "approve": sorted(approved - refused),
        "refuse": sorted(refused),
        "skill": next(iter(skills_in(ev.without_rewound(log))), None),
        "tools": list(calls),
        "arguments": {tool: short for tool, call in calls.items() if (short := _short(call))},
        "equals": [_literal(ended.text)] if ended and ended.status == "done" else [],
    }
    return "- " + "\n  ".join(f"{key}: {_flow(value)}" for key, value in case.items() if value)


def _message(run: ev.RunStarted) -> str:
    by_flag = run.options.get("skill") and run.options.get("skill_args") == run.input
    return f"/{run.options['skill']} {run.input}" if by_flag else run.input


def _short(call: ev.ToolProposed) -> dict[str, Any]:
    pairs = call.arguments.items()
    return {k: _literal(v) for k, v in pairs if len(as_text(v)) <= _LONGEST_ARGUMENT}


def _literal(value: Any) -> Any:
    """Escape ${NAME}, which the case reader would replace with an environment variable."""
    return _VARIABLE.sub(r"$\g<0>", value) if isinstance(value, str) else value


def _flow(value: Any) -> str:
    """Write a value as JSON, escaping the characters that YAML does not allow."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
