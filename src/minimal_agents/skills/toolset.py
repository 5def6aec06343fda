"""What skills add to a run: a list in the prompt, instructions, and the tools of active skills."""

import os
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from ..context.tokens import estimate
from ..contracts.errors import ConfigError
from ..contracts.events import RunStarted
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ..log.variables import SKILL, Variables, skill_key
from ..runtime import scope
from ..runtime.call_context import CallContext
from ..search import best_match
from ..threads import in_thread
from ..tools.base import Tool, ToolParameter
from .loader import SkillLoader, SkillOrPath
from .skill import Skill

Skills = SkillOrPath | Iterable[SkillOrPath] | SkillLoader | None

_COMMAND = re.compile(r"\s*/(\S+)\s*(.*)", re.DOTALL)
_NO_INPUT = "(the user's request, and what this skill's tools return)"
_NO_ARGUMENTS = "(the user's request)"  # when the model or a keyword chooses the skill
_FOLDER = ("${CLAUDE_SKILL_DIR}", "{baseDir}")  # as published skills write it
_PLACEHOLDER = re.compile(r"\$ARGUMENTS\b(?:\[\w*\])?|\$?\{\w+\}|\$\d\b(?![.,]\d)", re.ASCII)
_CODE = re.compile(r"(```+|~~~+).*?\1|`[^`\n]+`", re.DOTALL)
_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")  # no escapes, for Windows paths
_SHELL_BLOCK = re.compile(r"(?m)^\s*(?:```|~~~)(?:bash|sh|shell|zsh|console|powershell)\b")
_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts", ".ps1")
_FILES_LISTED = 40
MENU_TOKENS = 2000

_HEAD = "Skills. When one fits the task, call load_skill with its name first, and follow it."
_MORE = "More skills exist than are listed. Search for them with find_skills."


def as_loader(skills: Skills, tools: Container[str]) -> SkillLoader:
    """Read an agent's `skills=`. If the loader is made here, each of its errors is a warning."""
    if isinstance(skills, SkillLoader):
        return skills
    many = isinstance(skills, Iterable) and not isinstance(skills, str)
    sources: Any = () if skills is None else skills if many else [skills]
    loader = SkillLoader(*sources)
    for error in (*loader.errors, *loader.missing_tools(tools)):
        warnings.warn(error.cause, stacklevel=3)
    return loader


def instructions(loader: SkillLoader, name: str, args: str = "", data: str = _NO_INPUT) -> str:
    """Return a skill's text. Placeholders are filled in one pass, so no value is searched again."""
    return "\n\n".join(_filled(skill, args, data) + _files(skill) for skill in loader.resolve(name))


def places_input(skill: Skill) -> bool:
    """Check whether the skill's text has a place for `{input}`."""
    return _filled(skill, "", "") != _filled(skill, "", "x")


def _filled(skill: Skill, args: str, data: str) -> str:
    words = [] if args is _NO_ARGUMENTS else ["".join(word) for word in _WORD.findall(args)]
    in_code = {f"$ARGUMENTS[{n}]": word for n, word in enumerate(words)} | {"$ARGUMENTS": args}
    in_prose = {"{input}": data}  # in a SKILL.md's code samples, these belong to the sample
    if skill.folder:
        in_code |= dict.fromkeys(_FOLDER, os.path.realpath(skill.folder))
        in_prose |= {f"${n}": word for n, word in enumerate(words)}
    samples = [found.span() for found in _CODE.finditer(skill.body)] if skill.folder else []

    def value(found: re.Match[str]) -> str:
        is_code = any(start <= found.start() < end for start, end in samples)
        return (in_code if is_code else in_code | in_prose).get(found[0], found[0])

    return _PLACEHOLDER.sub(value, skill.body)


class SkillSource(scope.Source):
    """One agent's skills. `render` gives the text of a skill that is chosen for a whole run."""

    def __init__(
        self,
        loader: SkillLoader,
        agent: str,
        render: Callable[[str, str | None], str | None],
        by_keyword: bool,
    ) -> None:
        self.loader, self.agent, self._render, self._by_keyword = loader, agent, render, by_keyword
        listed = [skill for skill in loader if not skill.manual]
        self.instructions, whole = menu(listed) if listed else ("", True)
        self._ours = [*([_Load(self)] if listed else ()), *(() if whole else [_Find(self)])]
        self._reader = _Read(self)
        self._with_tools = [skill for skill in loader if skill.tools]
        self._named = {name for skill in self._with_tools for name in skill.tool_names}
        self._named.discard("calculator")  # built-in tools are never hidden; the others have a zone
        self._has_files: dict[str, bool] = {}

    def add_context(self, started: RunStarted) -> RunStarted:
        options, args = started.options, started.options.get("skill_args")
        if not options.get("skill"):
            if (command := _COMMAND.match(started.input)) and (
                skill := self.loader.get_skill(command[1])
            ):
                args = command[2].strip()
                options = options | {"skill": skill.name, "skill_args": args}
            elif name := self._skill_by_keyword(started.input):
                options, args = options | {"skill": name, "skill_args": ""}, _NO_ARGUMENTS
        guidance = options.get("skill") and self._render(options["skill"], args)
        return replace(started, options=options, guidance=guidance or "")

    def add_tools(
        self, tools: Iterable[Tool], started: RunStarted, variables: Variables
    ) -> list[Tool]:
        """Hide a skill's tools until it is active. They then come last, for prompt caches."""
        known = {tool.name: tool for tool in tools}
        shown = [t for t in known.values() if t.zone or t.name not in self._named]
        shown += self._ours
        brought = {t.name: t for s in self._with_tools for t in s.tools if isinstance(t, Tool)}
        known = brought | known
        for skill in self._active(started, variables):
            given = (known.get(t) if isinstance(t, str) else t for t in skill.tools)
            shown += [tool for tool in given if isinstance(tool, Tool)]
            if skill.name not in self._has_files:
                self._has_files[skill.name] = bool(_files(skill))
            shown += [self._reader] if self._has_files[skill.name] else []
        return list(dict.fromkeys(shown))

    def skills_for(self, name: str) -> list[str]:
        return [skill.name for skill in self.loader.resolve(name)]

    def _skill_by_keyword(self, task: str) -> str | None:
        choices = [(s.name, s.keywords) for s in self.loader if self._by_keyword and s.keywords]
        return best_match(task, choices) if choices else None

    def _active(self, started: RunStarted, variables: Variables) -> list[Skill]:
        chosen, loaded = started.options.get("skill"), variables.skills
        given = self.loader.resolve(chosen) if chosen and self.loader.get_skill(chosen) else []
        return given + [
            s for s in self.loader if loaded and skill_key(self.agent, s.name) in loaded
        ]

    def find(self, query: str) -> str:
        found = [entry(skill) for skill in self.loader.search(query, 10) if not skill.manual]
        return "\n".join(found[:5]) or "No skill matches. Try other words, or go on without one."

    def get(self, name: str, context: ToolContext) -> Skill:
        skill = self.loader.get_skill(name)
        if skill is None:
            message = f"There is no skill named {name!r}. The nearest:\n{self.find(name)}"
            raise ToolError(ToolErrorCode.NOT_FOUND, message)
        call = cast(CallContext, context)
        if skill.manual and skill not in self._active(call.scope.input, call.variables):
            message = f"Only the user can start this skill, with /{skill.name}."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message)
        return skill


class _SkillTool(Tool):
    risk = "read"
    zone = "skills"
    about: tuple[str, ...]  # its name, its description, and its parameters

    def __init__(self, source: SkillSource) -> None:
        super().__init__(*self.about[:2])
        self._source = source

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter(name) for name in self.about[2:]]


class _Load(_SkillTool):
    about = ("load_skill", "Get a skill's instructions and tools.", "name")
    lasting = True
    max_output = 60_000

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        source, call = self._source, cast(CallContext, context)
        skill = source.get(values["name"], context)
        text = await in_thread(instructions, source.loader, skill.name, _NO_ARGUMENTS)
        for name in source.skills_for(skill.name):
            call.set_variable(skill_key(source.agent, name), True)
        call.set_variable(SKILL, skill.name)
        return ToolResponse.success(text or f"{skill.name} is active.")


class _Find(_SkillTool):
    about = ("find_skills", "Search all skills by keyword.", "query")
    lasting = True

    def run(self, parameters: dict[str, Any]) -> str:
        return self._source.find(parameters["query"])


class _Read(_SkillTool):
    about = ("read_skill_file", "Read a file that comes with a skill.", "skill", "path")

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        from ..yaml_text import read_text

        skill = self._source.get(values["skill"], context)
        if not skill.folder or not (path := _inside(skill.folder, values["path"])):
            message = f"{values['path']} is not among the files of {skill.name}.{_files(skill)}"
            raise ToolError(ToolErrorCode.NOT_FOUND, message)
        try:
            return await in_thread(read_text, path)
        except ConfigError as error:
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, str(error)) from None


def possible_tools(loader: SkillLoader) -> list[Tool]:
    """Return every tool that these skills may add to a run."""
    source = SkillSource(loader, "", lambda *_: None, by_keyword=False)
    brought = [tool for skill in loader for tool in skill.tools if isinstance(tool, Tool)]
    return [*brought, _Load(source), _Find(source), _Read(source)]


def _inside(folder: Path, name: str) -> Path | None:
    """Return a file that really is in the folder. Hidden files are refused: they may hold keys."""
    root, path = (Path(os.path.realpath(p)) for p in (folder, folder / name.replace("\0", "")))
    if not path.is_relative_to(root) or not os.path.isfile(path):
        return None
    return None if any(part.startswith(".") for part in path.relative_to(root).parts) else path


def _bundled(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if not f.startswith((".", "__", "node_modules")))
        paths = (Path(parent, name).relative_to(folder).as_posix() for name in sorted(names))
        yield from (p for p in paths if p.lower() != "skill.md" and _inside(folder, p))


def runs_commands(skill: Skill) -> bool:
    """Whether a SKILL.md has shell commands in its text, or scripts among its files."""
    if not skill.folder:
        return False
    files = islice(_bundled(skill.folder), _FILES_LISTED)
    return bool(_SHELL_BLOCK.search(skill.body)) or any(name.endswith(_SCRIPTS) for name in files)


def _files(skill: Skill) -> str:
    if not skill.folder or not (names := list(islice(_bundled(skill.folder), _FILES_LISTED))):
        return ""
    return (
        f"\n\nFiles of {skill.name}, for read_skill_file: {', '.join(names)}. "
        f"Run its scripts by their full path, under {os.path.realpath(skill.folder)}."
    )


def entry(skill: Skill) -> str:
    parts = {
        "Use when": [skill.when_to_use] if skill.when_to_use else [],
        "Also called": skill.aliases,
        "Examples": skill.examples,
        "Not for": skill.counter_examples,
        "Limits": skill.limits,
    }
    details = (f" | {label}: {_cut('; '.join(v), 300)}" for label, v in parts.items() if v)
    return _headline(skill, 1024) + "".join(details)


def menu(skills: Sequence[Skill]) -> tuple[str, bool]:
    """Return the skill list for the prompt, and whether all fit. It is stable, for caching."""
    if estimate(whole := "\n".join((_HEAD, *map(entry, skills)))) <= MENU_TOKENS:
        return whole, True
    lines, left = [], MENU_TOKENS - estimate(_HEAD + _MORE) - 1

    def size(length: int) -> int:
        return sum(estimate(_headline(skill, length) + "\n") for skill in skills)

    lengths = range(120, 1025, 8)
    longest = lengths[max(0, bisect_right(lengths, left, key=size) - 1)]
    for line in (_headline(skill, longest) for skill in skills):
        if (left := left - estimate(line + "\n")) < 0:
            break
        lines.append(line)
    return "\n".join((_HEAD, *lines, _MORE)), False


def _headline(skill: Skill, length: int) -> str:
    summary = skill.description or skill.body.partition("\n")[0].lstrip("# ")
    return f"- {skill.name}: {_cut(summary, length)}"


def _cut(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else text[: length - 1] + "…"
