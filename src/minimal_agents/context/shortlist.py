"""Cuts a long menu of tools down to those that suit the task."""

from collections.abc import Collection, Sequence

from ..contracts.text import as_text
from ..contracts.tools import ToolSpec
from ..search import TextIndex
from .tokens import estimate_tools


def matching(specs: Sequence[ToolSpec], query: str, limit: int) -> list[ToolSpec]:
    def about(spec: ToolSpec) -> str:
        fields = spec.parameters.get("properties", {})
        hints = (
            field.get("description", "") for field in fields.values() if isinstance(field, dict)
        )
        examples = (example.task for example in spec.examples)
        return " ".join(
            map(as_text, (spec.name, spec.name, spec.description, *fields, *hints, *examples))
        )

    return [specs[i] for i in TextIndex([about(spec) for spec in specs]).search(query, limit)]


def shortlist(
    specs: Sequence[ToolSpec], task: str, budget: int, always: Collection[str]
) -> tuple[ToolSpec, ...]:
    """The best matches that fit, then any others that do. Their order is kept, for the cache."""
    chosen = set(always)
    for spec in (*matching(specs, task, len(specs)), *specs):
        if spec.name not in chosen and (cost := estimate_tools([spec])) <= budget:
            chosen.add(spec.name)
            budget -= cost
    return tuple(spec for spec in specs if spec.name in chosen)
