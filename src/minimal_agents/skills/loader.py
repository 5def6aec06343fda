"""Loads a collection of skills, resolves their requirements, and lists what failed to load."""

import copy
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..contracts.errors import ConfigError
from ..search import TextIndex, normalise
from .skill import Skill

SkillOrPath = str | os.PathLike[str] | Skill
_MAX_CHAIN = 50


class SkillError(NamedTuple):
    name: str
    path: Path | None
    cause: str  # a whole sentence, which names the file if there is one


class SkillLoader:
    """Loads skills from folders, files and `Skill` values. If two share a name, the first wins."""

    _more_keywords: tuple[tuple[str, Sequence[str]], ...] = ()

    def __init__(self, *sources: SkillOrPath, skills_dir: SkillOrPath | None = None) -> None:
        self.sources = sources if skills_dir is None else (skills_dir, *sources)
        for source in self.sources:
            if not isinstance(source, str | os.PathLike | Skill):
                raise ConfigError(f"Skills come from a path or a Skill, not from {source!r:.80}.")
        self.reload()

    def reload(self) -> None:
        """Read the sources again. What cannot be loaded is listed in `errors`."""
        self.errors: list[SkillError] = []
        self._skills: dict[str, Skill] = {}
        self._index: TextIndex | None = None
        seen: set[Path] = set()
        for source in self.sources:
            own: dict[str, Skill] = {}
            for skill in [source] if isinstance(source, Skill) else self._read(source, seen):
                if (first := own.setdefault(skill.name, skill)) is not skill:
                    self.errors.append(_error(skill, f"has the name of {first.source}. Rename one"))
            self._skills = own | self._skills
        usable = {}
        for name, skill in sorted(self._skills.items()):
            try:
                self._gather(skill, (), {})
                usable[name] = skill
            except ConfigError as error:
                self.errors.append(_error(skill, str(error)))
        self._skills = usable
        self._add_keywords()

    def __iter__(self) -> Iterator[Skill]:
        return iter(self._skills.values())

    def list_skills(self) -> list[str]:
        """Return the names of the loaded skills."""
        return list(self._skills)

    def get_skill(self, name: str) -> Skill | None:
        """Find a skill by its name, an alias or its folder's name, in upper or lower case."""
        if name in self._skills:
            return self._skills[name]
        for skill in self:
            folder = [skill.folder.name] if skill.folder else []
            if normalise(name) in map(normalise, (skill.name, *skill.aliases, *folder)):
                return skill
        return None

    def get_descriptions(self) -> str:
        """Return one line for each skill, with its name and description."""
        return "\n".join(f"- {s.name}: {' '.join(s.description.split())}" for s in self)

    def resolve(self, name: str) -> list[Skill]:
        """Return a skill's requirements in the order in which they apply, and then the skill."""
        if skill := self.get_skill(name):
            return list(self._gather(skill, (), {}).values())
        if causes := [error.cause for error in self.errors if error.name == name]:
            raise ConfigError(causes[0])
        names = self.list_skills()
        known = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if names[30:] else "")
        raise ConfigError(f"There is no skill named {name!r}. The skills are: {known or 'none'}.")

    def search(self, query: str, limit: int = 5) -> list[Skill]:
        """Return the skills that best match some keywords."""
        skills = list(self)
        self._index = self._index or TextIndex([_about(skill) for skill in skills])
        return [skills[position] for position in self._index.search(query, limit)]

    def missing_tools(self, available: Container[str]) -> list[SkillError]:
        """Report each skill that names a tool which neither `available` nor any skill has."""
        brought = {getattr(tool, "name", None) for skill in self for tool in skill.tools}
        return [
            _error(skill, f"names the tool {name}, which is missing. Add it, or fix the name")
            for skill in self
            for name in skill.tool_names
            if name not in available and name not in brought
        ]

    def _add_keywords(self) -> None:
        for name, words in self._more_keywords:
            if skill := self.get_skill(name):
                merged = tuple(dict.fromkeys((*skill.keywords, *words)))
                self._skills[skill.name] = replace(skill, keywords=merged)

    def _read(self, source: str | os.PathLike[str], seen: set[Path]) -> Iterator[Skill]:
        from .files import default_name, read_skill, skill_files

        for path in skill_files(Path(os.path.expanduser(source)), seen):
            try:
                yield read_skill(path)
            except (ConfigError, OSError) as error:
                self.errors.append(SkillError(default_name(path), path, str(error)))

    def _gather(
        self, skill: Skill, chain: tuple[str, ...], done: dict[str, Skill]
    ) -> dict[str, Skill]:
        chain += (skill.name,)
        for name in skill.requires:
            route = " -> ".join((*chain, name))
            if name in chain:
                raise ConfigError(f"has a cycle of requirements: {route}. Remove one")
            if name not in self._skills:
                raise ConfigError(f"requires {name}, which is missing ({route}). Add it")
            if len(chain) >= _MAX_CHAIN:
                raise ConfigError(f"has requirements over {_MAX_CHAIN} deep. Merge some")
            if name not in done:
                self._gather(self._skills[name], chain, done)
        done[skill.name] = skill
        return done


def with_keywords(loader: SkillLoader, keywords: Mapping[str, Sequence[str]]) -> SkillLoader:
    """Return a copy of a loader in which the named skills have more keywords."""
    if not keywords:
        return loader
    other = copy.copy(loader)
    other._more_keywords = (*loader._more_keywords, *keywords.items())
    other._skills, other._index = dict(loader._skills), None
    other._add_keywords()
    return other


def without_offering(loader: SkillLoader, names: Container[str]) -> SkillLoader:
    """Return a copy of a loader in which only a person can activate the named skills."""
    if not any(skill.name in names for skill in loader):
        return loader
    other = copy.copy(loader)
    other._skills = {
        skill.name: replace(skill, manual=True, keywords=()) if skill.name in names else skill
        for skill in loader
    }
    return other


def _error(skill: Skill, fault: str) -> SkillError:
    where = f" ({skill.source})" if skill.source else ""
    return SkillError(skill.name, skill.source, f"The skill {skill.name}{where} {fault}.")


def _about(skill: Skill) -> str:
    names = (skill.name, *skill.aliases, *skill.keywords)
    summary = skill.description or skill.body[:300]
    return " ".join((*names, *names, summary, skill.when_to_use, *skill.examples))


class SkillResolver:
    """Turns the name of a loaded skill into its instructions for the system message."""

    def __init__(self, loader: SkillLoader) -> None:
        self.loader = loader

    def render(self, name: str, args: str = "") -> str:
        """Join the required skills' bodies and the skill's own, with `args` for `$ARGUMENTS`."""
        bodies = "\n\n".join(skill.body for skill in self.loader.resolve(name))
        return bodies.replace("$ARGUMENTS", args or "")
