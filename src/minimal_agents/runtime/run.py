"""`Run`: the steps that an agent can ask for."""

import contextlib
import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.messages import ToolCall
from ..contracts.tools import ToolResponse
from ..threads import call_either
from ..tools.base import Tool
from ..tools.function import as_tool
from ..tools.output import OutputType
from ..tools.results import to_plain
from .loop import Brief, loop
from .menu import menu_for
from .parallel import together
from .people import answer_to
from .pipeline import call_tool
from .scope import Scope

T = TypeVar("T")
ToolLike = Tool | Callable[..., Any]

_lanes: ContextVar[dict[Scope, Scope] | None] = ContextVar("lanes", default=None)


class Run:
    """Each step is logged, gated and budgeted, and on resume returns what it returned before.

    So an agent may branch only on its input and on the results of its steps.
    """

    def __init__(self, scope: Scope) -> None:
        self._home = scope

    @property
    def _scope(self) -> Scope:
        return (_lanes.get() or {}).get(self._home, self._home)

    @property
    def output_type(self) -> Any:
        """What the caller wants back, or None. Pass it to the step that gives the answer."""
        return self._scope.kit.output

    async def ask(
        self,
        prompt: str,
        *,
        instructions: str = "",
        output_type: Any = None,
        max_repairs: int = 2,
        **options: Any,
    ) -> Any:
        """Ask the model, without tools, for text or a value of `output_type`.

        `instructions` join the agent's system prompt. An empty or ill-formed reply is sent back
        for repair, and raises `ModelError` once the repairs are used up.
        """
        brief = Brief(instructions, None, "", _output(output_type), options, max_repairs)
        with self._speaking():
            return await loop(self._scope, prompt, brief)

    async def loop(
        self,
        task: str,
        *,
        instructions: str = "",
        tools: Sequence[ToolLike] = (),
        until: str = "",
        output_type: Any = None,
        **options: Any,
    ) -> Any:
        """Ask the model and run the tools it calls, until it answers.

        `tools` are offered before the agent's own. A successful call of the tool named by `until`
        also ends the loop, with that tool's text as the answer.
        """
        brief = Brief(instructions, list(map(as_tool, tools)), until, _output(output_type), options)
        with self._speaking():
            return await loop(self._scope, task, brief)

    async def call(
        self, tool: str | ToolLike, arguments: Mapping[str, Any] | None = None
    ) -> ToolResponse:
        """Run one tool, given by name or as it is, through the same gates as a model's call."""
        key = self._scope.next_key()
        given = [] if isinstance(tool, str) else [as_tool(tool)]
        name = tool if isinstance(tool, str) else given[0].name
        call = ToolCall("", name, to_plain(dict(arguments or {})))
        menu = menu_for(self._scope, key, given)
        # A copy, since the state keeps the original for the next pass.
        return copy.deepcopy(await call_tool(self._scope, key, call, menu, code=True))

    async def record(self, name: str, compute: Callable[[], Any]) -> Any:
        """Log a value that could differ next time, such as the time. It comes back as JSON data.

        After a crash `compute` may run again, so anything with an effect belongs in a tool.
        """
        journal, key = self._scope.journal, self._scope.next_key()
        step = journal.recall(ev.Recorded(name, step=key))
        if step and isinstance(step.outcome, ev.Recorded):
            return to_plain(step.outcome.value)
        value = None if journal.strict else to_plain(await call_either(compute))
        recorded = journal.add(ev.Recorded(name, value, step=key))
        journal.commit()
        return to_plain(recorded.value)

    async def human(self, question: str) -> ev.HumanAnswered:
        """Wait for a person. The answer is true if they approved; `.text` has their words."""
        asked = ev.HumanAsked("question", question, step=self._scope.next_key())
        self._scope.journal.recall(asked)
        return answer_to(self._scope, asked)

    def child(self, name: str, *, history: bool = False, skill: bool = True) -> "Run":
        """A scope with a transcript of its own, which opens with the earlier turns if `history`.

        With `skill=False` it does not get the text of the skill that the run was given.
        """
        scope = self._scope.child(name, inherits=history)
        if not skill:
            scope.guidance = ""
        return Run(scope)

    async def parallel(self, *jobs: Awaitable[T]) -> list[T]:
        """Await jobs side by side, and return their results in order.

        The steps that a job takes through this `Run` get numbers and a transcript of their own.
        """
        scope = self._scope

        async def in_lane(job: Awaitable[T], lane: Scope) -> T:
            outside = _lanes.set({**(_lanes.get() or {}), self._home: lane})
            try:
                return await job
            finally:
                _lanes.reset(outside)

        lanes = [Scope(scope.journal, scope.next_key(), scope.kit, scope) for _ in jobs]
        return await together(map(in_lane, jobs, lanes))

    @contextlib.contextmanager
    def _speaking(self) -> Iterator[None]:
        if self._scope.speaking:
            raise ConfigError(
                "Two model calls overlap in one transcript. Use run.parallel, which gives each job "
                "its own scope."
            )
        self._scope.speaking = True
        try:
            yield
        finally:
            self._scope.speaking = False


def _output(output_type: Any) -> OutputType | None:
    if output_type is None or isinstance(output_type, OutputType):
        return output_type
    return OutputType(output_type)
