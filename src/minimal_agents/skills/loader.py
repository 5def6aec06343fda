"""Finds the skills in a folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..contracts.errors import ConfigError

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str = ""
    body: str = ""


class SkillLoader:
    def __init__(self, skills_dir: str | os.PathLike[str]) -> None:
        self.skills_dir = Path(skills_dir)
        self.reload()

    def reload(self) -> None:
        found = map(_read, sorted(self.skills_dir.glob("*/SKILL.md")))
        self._skills = {skill.name: skill for skill in found}

    def list_skills(self) -> list[str]:
        return sorted(self._skills)

    def get_skill(self, name: str) -> Skill | None:
        return self._skills.get(name)

    def get_descriptions(self) -> str:
        return "\n".join(f"- {n}: {self._skills[n].description}" for n in self.list_skills())


def _read(path: Path) -> Skill:
    try:
        text = path.read_text("utf-8-sig")
        front = _FRONT_MATTER.match(text)
        fields = dict(yaml.load(front[1], yaml.BaseLoader) or {}) if front else {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the skill {path}: {error}") from error
    body = text[front.end() if front else 0 :].strip()
    return Skill(fields.get("name") or path.parent.name, fields.get("description", ""), body)
