"""The first gate: which tools the model sees this turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..context.shortlist import matching, shortlist
from ..context.tokens import estimate_tools
from ..contracts.tools import ToolContext, ToolSpec
from ..tools.artifacts import read_artifact
from ..tools.base import Tool, ToolParameter
from .scope import Scope

HAS_ARTIFACTS = "artifacts"
_FOUND = "found tools"
_FOUND_AT_ONCE, _FOUND_KEPT = 5, 20


class Delegation(Tool):
    """A tool that does nothing but take steps, so that entering it again only replays them."""

    timeout = None


@dataclass(frozen=True, slots=True)
class Menu:
    tools: dict[str, Tool] = field(default_factory=dict)  # all that exist, shown or not
    specs: tuple[ToolSpec, ...] = ()  # those to show
    offered: frozenset[str] = frozenset()  # the names in the request, as it was really sent
    ours: tuple[Tool, ...] = ()  # those that are not the agent's

    def is_parallel(self, name: str) -> bool:
        tool = self.tools.get(name)
        return tool is not None and (tool.risk == "read" or isinstance(tool, Delegation))


def still_exists(scope: Scope, menu: Menu, tool: Tool) -> bool:
    """A tool may be switched off between the request and the call."""
    now = (*menu.ours, *scope.kit.tools(scope.state.notes))
    return scope.journal.strict or any(other.name == tool.name for other in now)


def menu_for(scope: Scope, key: str, first: Sequence[Tool] = (), task: str | None = None) -> Menu:
    """The menu of a step, by the notes as they stood then. With a task, a long one is cut."""
    step = scope.state.run.steps.get(key)
    notes = step.notes if step else scope.state.notes
    tools: dict[str, Tool] = {}
    for tool in (*first, *scope.kit.tools(notes)):
        tools.setdefault(tool.name, tool)
    policies = [agent.kit.policy for agent in scope.agents]
    shown = list(tools.values())
    for policy in policies:
        shown = [tool for tool in shown if not policy.bars(tool)]
    specs = tuple([tool.to_spec() for tool in shown])

    ours = [*first, read_artifact]
    if task is not None:
        source = (specs, task, notes.get(_FOUND))
        if scope.last_cut[0] != source:
            scope.last_cut = source, _cut(scope, specs, tools, task, notes)
        if len(short := scope.last_cut[1]) < len(specs):
            ours.append(finder := _FindTools(specs))
            specs = (*short, finder.to_spec())
    tools = {tool.name: tool for tool in ours} | tools
    return Menu(tools, with_pager(specs, notes), ours=tuple(ours))


def with_pager(specs: tuple[ToolSpec, ...], notes: Mapping[str, Any]) -> tuple[ToolSpec, ...]:
    """`read_artifact` is offered once there is something to read."""
    needed = notes.get(HAS_ARTIFACTS) and all(spec.name != read_artifact.name for spec in specs)
    return (*specs, read_artifact.to_spec()) if needed else specs


def as_sent(scope: Scope, key: str, menu: Menu) -> Menu:
    """The menu, knowing which tools the logged request really had."""
    sent = scope.state.menus[scope.state.run.steps[key].menu]
    return Menu(menu.tools, menu.specs, frozenset(spec.name for spec in sent), menu.ours)


def _cut(
    scope: Scope,
    specs: tuple[ToolSpec, ...],
    tools: Mapping[str, Tool],
    task: str,
    notes: Mapping[str, Any],
) -> tuple[ToolSpec, ...]:
    """The loop's own tools, those of an active skill and those that were found are never cut."""
    limits = scope.kit.limits
    budget = min(limits.menu_tokens, limits.window // 3) if limits.window else limits.menu_tokens
    if estimate_tools(specs) <= budget:
        return specs
    optional = {tool.name for tool in scope.kit.tools({}) if not tool.lasting}
    short = shortlist(specs, task, budget, tools.keys() - optional)
    return (*short, *(s for s in specs if s.name in notes.get(_FOUND, ()) and s not in short))


class _FindTools(Tool):
    risk = "read"

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        super().__init__("find_tools", "More tools exist than are listed. Find them by keyword.")
        self._specs = specs

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("query", "string", "What the tool should do.")]

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        found = matching(self._specs, values["query"], _FOUND_AT_ONCE)
        names = [*(context.noted(_FOUND) or ()), *(spec.name for spec in found)]
        context.note(_FOUND, list(dict.fromkeys(names))[-_FOUND_KEPT:])
        lines = "".join(f"\n- {spec.name}: {spec.description[:200]}" for spec in found)
        return f"You can now call:{lines}" if found else "No tool matches. Try other words."
