"""Chooses the tools that the model sees in a request."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from ..contracts.text import as_text
from ..contracts.tools import ToolContext, ToolSpec
from ..log.variables import FOUND_TOOLS, VariableContext, Variables
from ..permission.policy import Policy
from ..search import TextIndex
from ..tools.artifacts import read_artifact
from ..tools.base import Tool, ToolParameter
from .tokens import estimate_tools

_FOUND_AT_ONCE, _FOUND_KEPT = 5, 20
_FIT_ANY_WINDOW = 2048 // 3  # tokens of tools


@dataclass(frozen=True, slots=True)
class VisibleTools:
    """The tools of one step."""

    by_name: dict[str, Tool] = field(default_factory=dict)  # all that exist, shown or not
    specs: tuple[ToolSpec, ...] = ()  # those to show
    added: tuple[Tool, ...] = ()  # those that are not the agent's, so cannot be switched off
    usage_notes: tuple[str, ...] = ()  # for the system prompt, such as an MCP server's instructions


@dataclass
class ToolSelector:
    """Hides the tools that a policy bars, and shortens a list that is longer than `max_tokens`."""

    available: Callable[[Variables], Iterable[Tool]]
    policies: Sequence[Policy]
    max_tokens: int
    _cached: tuple[object, tuple[ToolSpec, ...]] = None, ()

    def select(
        self,
        variables: Variables,
        first: Sequence[Tool] = (),
        task: str | None = None,
        window: int | None = None,
        logged: Sequence[ToolSpec] = (),
    ) -> VisibleTools:
        """`first` come before the agent's tools. Without a `task`, the list is never shortened.

        Tools take at most a third of `window`. A past step's `logged` tools stand in for the window
        that the server reported then, which a replay cannot ask for.
        """
        tools: dict[str, Tool] = {}
        for tool in (*first, *self.available(variables)):
            tools.setdefault(tool.name, tool)
        shown = list(tools.values())
        for policy in self.policies:
            shown = [tool for tool in shown if not policy.bars(tool)]
        specs = tuple([tool.to_spec() for tool in shown])

        added = [*first, read_artifact]
        if task is not None:
            most = min(self.max_tokens, window // 3) if window else self.max_tokens
            source = (specs, task, variables.found_tools, most)
            if self._cached[0] != source:
                self._cached = source, self._shorten(specs, tools, *source[1:])
            short = self._cached[1]
            if "find_tools" not in tools and any(spec.name == "find_tools" for spec in logged):
                current = {spec.name: spec for spec in specs}
                short = tuple(current[spec.name] for spec in logged if spec.name in current)
            if len(short) < len(specs):
                added.append(finder := _FindTools(specs))
                specs = (*short, finder.to_spec())
        specs = with_read_artifact(specs) if variables.has_artifacts else specs
        notes = tuple(dict.fromkeys([tool.usage_notes for tool in shown if tool.usage_notes]))
        return VisibleTools({tool.name: tool for tool in added} | tools, specs, tuple(added), notes)

    def _shorten(
        self,
        specs: tuple[ToolSpec, ...],
        names: Collection[str],
        task: str,
        found: Collection[str],
        left: int,
    ) -> tuple[ToolSpec, ...]:
        """Keep the best matches for the task that fit, in their usual order, for prompt caches.

        The loop's own tools, an active skill's, and those that the model has found always stay.
        """
        if estimate_tools(specs) <= left:
            return specs
        chosen = set(names) - {t.name for t in self.available(Variables()) if not t.lasting}
        for spec in (*_matching(specs, task, len(specs)), *specs):
            if spec.name not in chosen and (cost := estimate_tools([spec])) <= left:
                chosen.add(spec.name)
                left -= cost
        extra = (spec for spec in specs if spec.name in found and spec.name not in chosen)
        return (*(spec for spec in specs if spec.name in chosen), *extra)


def may_crowd(tools: Iterable[Tool]) -> bool:
    """Check whether the tools are large enough for a small window to matter."""
    return estimate_tools([tool.to_spec() for tool in tools]) > _FIT_ANY_WINDOW


def with_read_artifact(specs: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
    """Add `read_artifact`, which is offered only once there is something to read."""
    listed = any(spec.name == read_artifact.name for spec in specs)
    return specs if listed else (*specs, read_artifact.to_spec())


def _matching(specs: Sequence[ToolSpec], query: str, limit: int) -> list[ToolSpec]:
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


class _FindTools(Tool):
    risk = "read"

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        super().__init__("find_tools", "More tools exist than are listed. Find them by keyword.")
        self._specs = specs

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("query", "string", "What the tool should do.")]

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        session = cast(VariableContext, context)
        found = _matching(self._specs, values["query"], _FOUND_AT_ONCE)
        names = [*session.variables.found_tools, *(spec.name for spec in found)]
        session.set_variable(FOUND_TOOLS, list(dict.fromkeys(names))[-_FOUND_KEPT:])
        lines = "".join(f"\n- {spec.name}: {spec.description[:200]}" for spec in found)
        return f"You can now call:{lines}" if found else "No tool matches. Try other words."


RUNTIME_TOOLS = (read_artifact, _FindTools(()))  # any agent may be given these
