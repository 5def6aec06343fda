"""What the model is told about skills before it loads one."""

from collections.abc import Sequence

from ..context.tokens import estimate
from .skill import Skill

MENU_TOKENS = 2000

_HEAD = "Skills. When one fits the task, call load_skill with its name first, and follow it."
_MORE = "More skills exist than are listed. Search for them with find_skills."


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
    """The menu, and whether it is whole. It depends on the skills alone, for prompt caches."""
    if estimate(whole := "\n".join((_HEAD, *map(entry, skills)))) <= MENU_TOKENS:
        return whole, True
    lines, left = [], MENU_TOKENS - estimate(_HEAD + _MORE) - 1
    for line in (_headline(skill, 120) for skill in skills):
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
