"""A place in a run where steps are numbered, and what the agent working there brings to it."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ..contracts import events as ev
from ..contracts.messages import BEFORE_REQUEST, Message, ToolCall
from ..contracts.model import Model
from ..contracts.tools import ToolSpec
from ..log.state import State, Tally
from ..permission.policy import Policy
from ..tools.base import Tool
from ..tools.output import OutputType
from .journal import Journal


@dataclass(frozen=True, slots=True)
class Limits:
    turns: int
    tokens: int | None = None
    tool_calls: int | None = None
    seconds: float | None = None
    menu_tokens: int = 8000
    cost: float | None = None
    window: int | None = None


@dataclass(frozen=True, slots=True)
class Kit:
    """One agent, as the runtime sees it."""

    model: Model
    system: str
    tools: Callable[[Mapping[str, Any]], Iterable[Tool]]  # given the session's notes
    policy: Policy
    limits: Limits
    options: Mapping[str, Any] = field(default_factory=dict)
    output: OutputType | None = None
    guidance: str = ""  # a skill's text
    prices: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    rules: str = ""  # from memory, like the next
    recalled: str = ""

    def request(self, task: str) -> str:
        return self.recalled + BEFORE_REQUEST + task if self.recalled else task


class Scope:
    def __init__(self, journal: Journal, key: str, kit: Kit, parent: "Scope | None" = None) -> None:
        self.journal, self.key, self.kit, self.parent = journal, key, kit, parent
        # The scopes of the agents that this one works for, the outermost first. All their
        # policies and budgets apply, so a sub-agent can only narrow them.
        self.agents: tuple[Scope, ...] = parent.agents if parent else ()
        if not parent or kit is not parent.kit:
            self.agents += (self,)
        self.effects: asyncio.Lock = parent.effects if parent else asyncio.Lock()
        self.guidance: str = parent.guidance if parent and kit is parent.kit else kit.guidance
        self.loop = asyncio.get_running_loop()
        self.halt: BaseException | None = None  # what any further step here raises
        self.left = False  # its work ended normally
        self.partial = False  # the agent here has already met a limit, and concluded
        self.speaking = False  # a transcript has one exchange at a time
        self.keeps_messages = False  # the agent here builds its requests itself
        self.offered_calls: list[ToolCall] = []  # of the last reply to an agent's own messages
        self.last_cut: tuple[object, tuple[ToolSpec, ...]] = None, ()  # a menu, and its short form
        self.window: int | None = None  # of the model that was last asked here
        self._steps = 0

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def tally(self) -> Tally:
        return self.state.run.tallies[self.key]

    def next_key(self) -> str:
        """Steps are numbered as they are requested, never by the order in which they end."""
        scope: Scope | None = self
        while scope:
            if scope.halt:
                raise scope.halt
            scope = scope.parent
        self._steps += 1
        return f"{self.key}.{self._steps}"

    def child(
        self,
        name: str,
        *,
        inherits: bool = False,
        kit: Kit | None = None,
        history: list[Message] | None = None,
    ) -> "Scope":
        opened = ev.ScopeOpened(name, inherits, history, step=self.next_key())
        if not self.journal.recall(opened):
            self.journal.add(opened)
        return Scope(self.journal, opened.step, kit or self.kit, self)

    def note(self, key: str, value: Any) -> None:
        if not self.journal.strict and self.state.run.notes.get(key) != value:
            self.journal.add(ev.Noted(key, value, step=self.key))


# How blocking code (`llm.complete`, a nested `agent.run`) finds the run that it is part of.
current_scope: ContextVar[Scope | None] = ContextVar("current_scope", default=None)


def enclosing_scope() -> Scope | None:
    scope = current_scope.get()
    return None if scope is None or scope.left else scope
