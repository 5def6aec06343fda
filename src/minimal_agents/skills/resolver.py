"""From a skill's name to the text that joins the system message."""

from .loader import SkillLoader


class SkillResolver:
    def __init__(self, loader: SkillLoader) -> None:
        self.loader = loader

    def render(self, name: str, args: str = "") -> str:
        """The bodies of its requirements and then its own, with `$ARGUMENTS` filled."""
        bodies = "\n\n".join(skill.body for skill in self.loader.resolve(name))
        return bodies.replace("$ARGUMENTS", args or "")
