"""Skills: instructions and tools that an agent loads for a task."""

from .loader import SkillLoader, SkillResolver
from .skill import Skill

__all__ = ["Skill", "SkillLoader", "SkillResolver"]
