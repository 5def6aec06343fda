"""The first gate: which tools the model sees this turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..contracts import events as ev
from ..contracts.tools import ToolSpec
from ..tools.base import Tool
from ..tools.builtin.artifacts import read_artifact
from .scope import Scope

HAS_ARTIFACTS = "artifacts"


class Delegation(Tool):
    """A tool that does nothing but take steps, so that entering it again only replays them."""

    timeout = None


@dataclass(frozen=True, slots=True)
class Menu:
    tools: dict[str, Tool] = field(default_factory=dict)  # all that exist, shown or not
    specs: tuple[ToolSpec, ...] = ()  # those to show
    offered: frozenset[str] = frozenset()  # the names in the request, as it was really sent
    first: tuple[Tool, ...] = ()  # those that the loop itself brings

    def is_parallel(self, name: str) -> bool:
        tool = self.tools.get(name)
        return tool is not None and (tool.risk == "read" or isinstance(tool, Delegation))


def still_exists(scope: Scope, menu: Menu, tool: Tool) -> bool:
    """A tool may be switched off between the request and the call."""
    now = (*menu.first, *scope.kit.tools(scope.state.notes), read_artifact)
    return scope.journal.strict or any(other.name == tool.name for other in now)


def menu_for(scope: Scope, key: str, first: Sequence[Tool] = ()) -> Menu:
    """The menu of the step `key`, by the notes as they stood at that step."""
    step = scope.state.run.steps.get(key)
    notes = step.notes if step else scope.state.notes
    pager = [read_artifact] if notes.get(HAS_ARTIFACTS) else []
    tools: dict[str, Tool] = {}
    for tool in (*first, *scope.kit.tools(notes), *pager):
        tools.setdefault(tool.name, tool)
    policies = [agent.kit.policy for agent in scope.agents]
    specs = tuple(t.to_spec() for t in tools.values() if not any(p.bars(t) for p in policies))
    answered = step and isinstance(step.outcome, ev.ModelAnswered)
    sent = scope.state.menus[step.menu] if step and answered else specs
    return Menu(tools, specs, frozenset(spec.name for spec in sent), tuple(first))
