"""Skills as one agent offers them in one run: a menu, and tools that come with activation."""

import os
import re
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ..threads import in_thread
from ..tools.base import Tool, ToolParameter
from .keywords import best_match
from .loader import SkillLoader, Source
from .menu import entry, menu
from .skill import Skill

Skills = Source | Iterable[Source] | SkillLoader | None

_COMMAND = re.compile(r"\s*/(\S+)\s*(.*)", re.DOTALL)
_NO_INPUT = "(the user's request, and what this skill's tools return)"
_FILES_LISTED = 40


def as_loader(skills: Skills, tools: Container[str]) -> SkillLoader:
    """Whoever builds a loader reports its errors. For one built here, that is a warning."""
    if isinstance(skills, SkillLoader):
        return skills
    many = isinstance(skills, Iterable) and not isinstance(skills, str)
    sources: Any = () if skills is None else skills if many else [skills]
    loader = SkillLoader(*sources)
    for error in (*loader.errors, *loader.missing_tools(tools)):
        warnings.warn(error.cause, stacklevel=3)
    return loader


def asked_for(loader: SkillLoader, task: str, by_keyword: bool) -> dict[str, str]:
    """The run options that `/name args` or a keyword in the message stands for."""
    if (command := _COMMAND.match(task)) and (skill := loader.get_skill(command[1])):
        return {"skill": skill.name, "skill_args": command[2].strip()}
    choices = [(s.name, s.keywords) for s in loader if by_keyword and s.keywords]
    name = best_match(task, choices) if choices else None
    return {"skill": name, "skill_args": ""} if name else {}


def instructions(loader: SkillLoader, name: str, args: str = "", data: str = _NO_INPUT) -> str:
    """Placeholders are filled in one pass, so that what fills one is never searched for another."""
    values = {"$ARGUMENTS": args, "{input}": data}
    return "\n\n".join(
        re.sub(r"\$ARGUMENTS|\{input\}", lambda found: values[found[0]], skill.body) + _files(skill)
        for skill in loader.resolve(name)
    )


def activation(agent: str, skill: Skill) -> str:
    """A note for each skill, so that parallel loads lose nothing and sub-agents keep their own."""
    return f"skill {skill.name} of {agent}"


class Offer:
    def __init__(
        self, loader: SkillLoader, agent: str, own: Iterable[Tool], chosen: str | None
    ) -> None:
        self.loader, self.agent, self._own = loader, agent, own
        self._chosen = loader.resolve(chosen) if chosen and loader.get_skill(chosen) else []
        listed = [skill for skill in loader if not skill.manual]
        self.menu, whole = menu(listed) if listed else ("", True)
        self._ours = [*([_Load(self)] if listed else ()), *(() if whole else [_Find(self)])]
        self._reader = _Read(self)
        self._with_tools = [skill for skill in loader if skill.tools]
        self._named = {name for skill in self._with_tools for name in skill.tool_names}
        self._bundles: dict[str, bool] = {}

    def tools(self, notes: Mapping[str, Any]) -> list[Tool]:
        """What activation adds comes last, so the start of the list stays as it was."""
        known = {tool.name: tool for tool in self._own}
        shown = [t for t in known.values() if t.name not in self._named or _is_built_in(t)]
        shown += self._ours
        known = {
            t.name: t for s in self._with_tools for t in s.tools if isinstance(t, Tool)
        } | known
        noted = (s for s in self.loader if notes and activation(self.agent, s) in notes)
        for skill in (*self._chosen, *noted):
            given = (known.get(t) if isinstance(t, str) else t for t in skill.tools)
            shown += [tool for tool in given if isinstance(tool, Tool)]
            if skill.name not in self._bundles:
                self._bundles[skill.name] = bool(_files(skill))
            shown += [self._reader] if self._bundles[skill.name] else []
        return list(dict.fromkeys(shown))

    def find(self, query: str) -> str:
        found = [entry(skill) for skill in self.loader.search(query, 10) if not skill.manual]
        return "\n".join(found[:5]) or "No skill matches. Try other words, or go on without one."

    def get(self, name: str, context: ToolContext) -> Skill:
        skill = self.loader.get_skill(name)
        if skill is None:
            message = f"There is no skill named {name!r}. The nearest:\n{self.find(name)}"
            raise ToolError(ToolErrorCode.NOT_FOUND, message)
        active = skill in self._chosen or context.noted(activation(self.agent, skill))
        if skill.manual and not active:
            message = f"Only the user can start this skill, with /{skill.name}."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message)
        return skill


class _SkillTool(Tool):
    risk = "read"
    zone = "skills"
    about: tuple[str, ...]  # its name, its description, and its parameters

    def __init__(self, offer: Offer) -> None:
        super().__init__(*self.about[:2])
        self._offer = offer

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter(name) for name in self.about[2:]]


class _Load(_SkillTool):
    about = ("load_skill", "Get a skill's instructions and tools.", "name")
    lasting = True
    max_output = 60_000

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        offer = self._offer
        skill = offer.get(values["name"], context)
        text = await in_thread(instructions, offer.loader, skill.name, "(the user's request)")
        for active in offer.loader.resolve(skill.name):
            context.note(activation(offer.agent, active), True)
        context.note("skill", skill.name)
        return ToolResponse.success(text or f"{skill.name} is active.")


class _Find(_SkillTool):
    about = ("find_skills", "Search all skills by keyword.", "query")
    lasting = True

    def run(self, parameters: dict[str, Any]) -> str:
        return self._offer.find(parameters["query"])


class _Read(_SkillTool):
    about = ("read_skill_file", "Read a file that comes with a skill.", "skill", "path")

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        from ..yaml_text import read_text

        skill = self._offer.get(values["skill"], context)
        if not skill.folder or not (path := _inside(skill.folder, values["path"])):
            message = f"{values['path']} is not among the files of {skill.name}.{_files(skill)}"
            raise ToolError(ToolErrorCode.NOT_FOUND, message)
        try:
            return await in_thread(read_text, path)
        except ConfigError as error:
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, str(error)) from None


def _is_built_in(tool: Tool) -> bool:
    return bool(tool.zone) or tool.name == "calculator"


def _inside(folder: Path, name: str) -> Path | None:
    """A file that really is in the folder. Hidden ones may hold the keys of its scripts."""
    root, path = (Path(os.path.realpath(p)) for p in (folder, folder / name.replace("\0", "")))
    if not path.is_relative_to(root) or not os.path.isfile(path):
        return None
    return None if any(part.startswith(".") for part in path.relative_to(root).parts) else path


def _bundled(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if not f.startswith((".", "__", "node_modules")))
        paths = (Path(parent, name).relative_to(folder).as_posix() for name in sorted(names))
        yield from (p for p in paths if p.lower() != "skill.md" and _inside(folder, p))


def _files(skill: Skill) -> str:
    if not skill.folder or not (names := list(islice(_bundled(skill.folder), _FILES_LISTED))):
        return ""
    return (
        f"\n\nFiles of {skill.name}, for read_skill_file: {', '.join(names)}. "
        f"Run its scripts by their full path, under {os.path.realpath(skill.folder)}."
    )
