"""Skills: instructions that an agent takes on for a task."""

from .loader import Skill, SkillLoader
from .resolver import SkillResolver

__all__ = ["Skill", "SkillLoader", "SkillResolver"]
