"""Case files. A field here is a key there."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

import regex

from ..contracts.text import redact
from ..folder.config_file import hint, read_as
from ..folder.settings import Amount, Count, Texts
from ..skills.skill import Skill
from ..yaml_text import Keys, read_yaml

_TOOLS_OF_A_RUN = ("load_skill", "find_skills", "read_skill_file", "read_artifact", "find_tools")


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
class _Headed:
    cases: tuple[Case, ...] = ()


class CaseFile:
    def __init__(self, path: Path) -> None:
        self._document = read_yaml(path)
        data = self._document.data
        if isinstance(data, dict) and "cases" in data:
            data, self._top = data["cases"], Keys(["cases"])
        else:
            self._top = ()
        if not isinstance(data or [], list):
            raise self.error("the cases must be a list. Start each with `- input:`.")
        for number, written in enumerate(data or ()):
            if not isinstance(written, dict):
                raise self.error("a case needs keys. Start it with `- input:`.", number)
        self.cases: tuple[Case, ...] = (
            read_as(_Headed, path).cases if self._top else read_as(tuple[Case, ...], path)
        )
        for number, case in enumerate(self.cases):
            for fault, keys in _faults(case, data[number]):
                raise self.error(fault, number, *keys)

    def error(self, fault: str, *keys: str | int) -> Exception:
        return self._document.error(fault, *self._top, *keys)

    def unknown_names(self, tools: Collection[str], skills: Collection[str]) -> Iterator[str]:
        """A misspelt name under `not_tools` would be a check that cannot fail."""
        tools = [*tools, *_TOOLS_OF_A_RUN]
        for number, case in enumerate(self.cases):
            for key in ("tools", "not_tools", "arguments", "skill", "not_skill"):
                given = getattr(case, key) or ()
                names, known = ([given], skills) if isinstance(given, str) else (given, tools)
                for name in (name for name in names if name not in known):
                    fault = f"{key} names {name}, which is not loaded. {hint(name, known)}"
                    yield str(self.error(fault, number, key))
            for pattern in case.refuse:  # beside `approve: "*"`, a misspelt one would be a yes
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
    """Only the choice of skill is at stake, so whatever needs approval is refused."""
    for skill in (skill for skill in skills if not skill.manual):
        for text in skill.examples:
            case = Case(input=(text,), refuse=("*",), skill=skill.name)
            yield replace(case, name=f"{skill.name} is for: {text}")
        for text in skill.counter_examples:
            case = Case(input=(text,), refuse=("*",), not_skill=skill.name)
            yield replace(case, name=f"{skill.name} is not for: {text}")


def named(cases: Iterable[Case]) -> Iterator[Case]:
    """Each with a name of its own, by which a baseline knows it."""
    seen = Counter[str]()
    for case in cases:
        name = " ".join(redact(case.name or case.input[0]).split())[:100]
        while seen[name]:
            seen[name] += 1
            name = f"{name} #{seen[name]}"
        seen[name] = 1
        yield replace(case, name=name)
