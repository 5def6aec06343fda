"""From a skill's name to the text that joins the system message."""

from ..contracts.errors import ConfigError
from .loader import SkillLoader


class SkillResolver:
    def __init__(self, loader: SkillLoader) -> None:
        self.loader = loader

    def render(self, name: str, args: str = "") -> str:
        skill = self.loader.get_skill(name)
        if skill is None:
            known = ", ".join(self.loader.list_skills()) or "none"
            raise ConfigError(f"There is no skill named {name!r}. The skills are: {known}.")
        return skill.body.replace("$ARGUMENTS", args or "")
