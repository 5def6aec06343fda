"""Skills: instructions that an agent takes on for a task."""

from .loader import SkillLoader
from .resolver import SkillResolver
from .skill import Skill

__all__ = ["Skill", "SkillLoader", "SkillResolver"]
