"""What every step is taken in: an agent's spec, one execution of its code, and a scope."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from ..context.builder import Prompt, RequestBuilder
from ..context.tool_selection import ToolSelector, VisibleTools, may_crowd
from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError
from ..contracts.messages import BEFORE_REQUEST, LLMResponse, Message, ToolCall, Usage
from ..contracts.model import Delta, Model, Request, Retrying, TextDelta
from ..contracts.tools import ToolContext, ToolResponse
from ..log.journal import Halted, Journal
from ..log.state import ScopeUsage
from ..log.variables import Variables, window_key
from ..permission.policy import Policy
from ..tools.base import Tool
from ..tools.results import to_plain
from ..tools.schema import Accepted, OutputType

T = TypeVar("T")
# For each other agent that an agent's code has run: its `history`, and the copy that is edited.
OtherHistories = dict[int, tuple[list[Message], list[Message]]]


class Source:
    """Adds tools or context to an agent's runs. Skills are one source, and memory is another."""

    instructions = ""  # joins the system prompt

    def add_context(self, started: ev.RunStarted) -> ev.RunStarted:
        """Add to a run's input. The result is logged, so a resumed run gets the same."""
        return started

    def add_tools(
        self, tools: Iterable[Tool], started: ev.RunStarted, variables: Variables
    ) -> Iterable[Tool]:
        """Return the tools of one step, given those of the agent and of earlier sources."""
        return tools

    def skills_for(self, name: str) -> Sequence[str]:
        """Name what the skill `name` requires and then the skill, if this source has skills."""
        return ()


class Check(NamedTuple):
    """One function of `check_input` or `check_output`. It objects by raising."""

    name: str
    call: Callable[[Any, "Scope"], Awaitable[None]]


class Concluded(BaseException):
    """Unwinds to the nearest agent, whose work ends with this status and text."""

    def __init__(self, status: ev.Status, text: str) -> None:
        super().__init__(text)
        self.status, self.text = status, text


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentSpec:
    """All that the runtime knows of an agent, with the options of one run applied."""

    name: str
    code: Callable[[Any, str], Awaitable[Any]]  # takes a `Run` and the task
    model: Model
    instructions: str
    tools: Callable[
        [], Iterable[Tool]
    ]  # called again at each step, since a tool may be switched off
    sources: Sequence[Source]
    policy: Policy
    output: OutputType | None
    run_options: Mapping[str, Any]  # the keyword arguments of `run` or `send`
    model_options: Mapping[str, Any]
    deps: Callable[[], Any] | None  # builds them on first use
    connect: Callable[[Any], tuple[Model, Mapping[str, Any]]]  # another llm, and its options
    owner: object  # the agent object, which is only compared by identity
    check_input: Sequence[Check] = ()
    check_output: Sequence[Check] = ()

    max_turns: int
    max_tokens: int | None
    max_tool_calls: int | None
    max_seconds: float | None
    max_cost: float | None
    prices: Mapping[str, Mapping[str, float]]
    window: int | None
    max_menu_tokens: int
    guard_effects: bool | None = None  # unset: it depends on the model

    @property
    def system(self) -> str:
        """The system prompt, with what the sources add to it."""
        parts = (self.instructions, *(source.instructions for source in self.sources))
        return "\n\n".join(filter(None, parts))

    async def solve(self, run: Any, task: str) -> Any:
        """Run the agent's code. The model's window is read first, since it limits the tools."""
        scope = current_scope.get()
        assert scope
        if not (self.window or scope.journal.replaying) and may_crowd(self.tools()):
            await scope.execution.read_window(self.model)
        return await self.code(run, task)

    def input_for(self, task: str) -> ev.RunStarted:
        """Return the task with the context that the sources give it."""
        if not isinstance(task, str):
            raise ConfigError(f"The input must be text, not {type(task).__name__}.")
        schema = self.output.schema if self.output else None
        started = ev.RunStarted(self.name, task, to_plain(self.run_options), output_schema=schema)
        if self.check_input:
            started = replace(started, checks_input=True)
        for source in self.sources:
            started = source.add_context(started)
        return started


async def leave_to_a_worker(session: str, wait: bool) -> None:
    """Do nothing: a session with work in its inbox is found by any worker."""


class Execution:
    """One pass of an agent's code over the log, until the run ends or must wait."""

    def __init__(self, journal: Journal, builder: RequestBuilder) -> None:
        self.journal, self.builder = journal, builder
        self.loop = asyncio.get_running_loop()
        self.cancelled = False  # set from any thread; no call starts afterwards
        self.leaving = False  # it is cancelled only in this process, and the run stays open
        self.accepted: dict[int, Accepted] = {}  # the typed answers so far, by their value's `id`
        self.windows: dict[str, int | None] = {}  # as each model last reported its own
        self.paid_by: Scope | None = None  # the tool call of another run that started this one
        # Has another session advanced, and waits until it rests if the second argument is true.
        self.wake: Callable[[str, bool], Awaitable[None]] = leave_to_a_worker
        self.script_steps: Callable[[Any, Scope], Any]  # makes the steps of a `run_code` call
        self.patches: dict[str, bool] = {}
        self._streamed: dict[str, list[str]] = {}  # the text of each reply in progress
        self._in_flight: list[asyncio.Task[Any]] = []

    # Models, tools and timers are reached only here, so that a crash test can replace them.

    def is_due(self, key: str, until: float | None) -> bool:
        """Whether the deadline of step `key` has passed."""
        return until is not None and until <= time.time()

    async def call_model(
        self, scope: "Scope", key: str, model: Model, request: Request
    ) -> LLMResponse:
        streamed = self._streamed[key] = []
        is_answer = scope.answers and not scope.aside

        def emit(delta: Delta) -> None:
            if isinstance(delta, Retrying):
                streamed.clear()
            elif scope.holds_text:
                return
            elif isinstance(delta, TextDelta):
                streamed.append(delta.text)
                delta = TextDelta(delta.text, is_answer=is_answer)
            self.journal.notify(replace(delta, step=key))

        reply = await self.interruptible(model.respond(request, emit))
        if reply.tool_calls:  # some servers know the window only once the model is loaded
            await self.read_window(model)
        return reply

    async def call_tool(
        self, key: str, tool: Tool, arguments: dict[str, Any], context: ToolContext
    ) -> ToolResponse:
        self.stop_step_if_cancelled()
        return await self.interruptible(tool.execute_call(arguments, context))

    async def read_window(self, model: Model) -> None:
        with contextlib.suppress(AgentError):  # the next model call reports it
            self.windows[model.name] = await model.window()

    def partial_text(self) -> str:
        """Return what the model has streamed of the replies that are not in the log."""
        run = self.journal.state.run
        unfinished = (key for key in list(self._streamed) if not run.steps[key].ended)
        texts = ("".join(self._streamed[key]) for key in unfinished if run.is_agents_own(key))
        return "\n\n".join(filter(None, texts))

    def charge(self, usage: Usage) -> None:
        """Count a model call towards the run whose tool started this one, and so on outwards."""
        if (payer := self.paid_by) and not payer.returned:

            def add() -> None:
                with contextlib.suppress(Halted):  # that run has ended
                    payer.journal.annotate(ev.UsageAdded(usage, step=payer.key))
                    payer.execution.charge(usage)

            if payer.execution.loop is self.loop:
                add()
            else:
                payer.execution.loop.call_soon_threadsafe(add)

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise asyncio.CancelledError

    def stop_step_if_cancelled(self) -> None:
        """Stop a step that is logged but has not begun. A worker that is leaving finishes it."""
        if not self.leaving:
            self.stop_if_cancelled()

    async def interruptible(self, work: Awaitable[T]) -> T:
        """Turn a `KeyboardInterrupt` in a user's code into a cancel, which spares the loop."""
        try:
            return await work
        except KeyboardInterrupt:
            self.cancelled = True
            raise asyncio.CancelledError from None

    async def in_flight(self, step: Awaitable[T]) -> T:
        """Await a step, and let `settle` know of it, whichever task it is on."""
        task = asyncio.current_task()
        assert task
        self._in_flight.append(task)
        try:
            return await step
        finally:
            self._in_flight.remove(task)

    async def settle(self, cancel: bool) -> None:
        """Wait for the steps in flight, after cancelling them if `cancel`."""
        self.cancelled |= cancel
        for task in set(self._in_flight) if cancel else ():
            task.cancel()
        while self._in_flight or self.journal.is_committing:
            await asyncio.sleep(0.005)


class Scope:
    """A part of a run with its own step numbers and transcript.

    Each agent has one, and so does each `run.child`, parallel job and running tool.
    """

    def __init__(
        self,
        execution: Execution,
        key: str,
        spec: AgentSpec,
        input: ev.RunStarted,
        parent: "Scope | None" = None,
    ) -> None:
        self.execution, self.journal = execution, execution.journal
        self.state = execution.journal.state
        self.key, self.spec, self.input, self.parent = key, spec, input, parent
        same_agent = parent is not None and spec is parent.spec
        # The scope of this agent and of each agent above it, the outermost first. All of their
        # policies and budgets apply, so a sub-agent can only narrow them.
        self.agents: tuple[Scope, ...] = parent.agents if parent else ()
        if not same_agent:
            self.agents += (self,)
        # Held by a tool call that may not run beside others. The whole run shares it.
        self.call_lock: asyncio.Lock = parent.call_lock if parent else asyncio.Lock()
        self.guidance: str = parent.guidance if parent and same_agent else input.guidance
        self.via = ""  # the tool that leads to this agent, if it is a sub-agent or a handoff
        self.answers = parent is None  # what the model says here is said to the user,
        self.aside = False  # except in this loop, whose text is not the answer
        self.holds_text: bool = bool(spec.check_output or (parent and parent.holds_text))
        self.last_answer: Any = None  # with which a loop in this transcript has last ended
        self.history: list[Message] | None = None  # a copy, once the agent's code has asked for it
        self.other_histories: OtherHistories = {}
        self.last_prompt: Prompt | None = None
        self.requested: Sequence[ToolCall] = ()  # the calls in the model's latest reply
        self.halt: BaseException | None = None  # what any further step here raises
        self.returned = False  # the tool that this scope belongs to has returned
        self.busy = False  # a model call or a loop is using the transcript
        self._steps = 0

    @property
    def usage(self) -> ScopeUsage:
        return self.state.run.usage[self.key]

    @property
    def deps(self) -> Any:
        """The agent's dependencies. A sub-agent that has none gets those of the agent above it."""
        build = next((agent.spec.deps for agent in reversed(self.agents) if agent.spec.deps), None)
        return build() if build else None

    @property
    def upcoming_key(self) -> str:
        return f"{self.key}.{self._steps + 1}"

    def next_key(self) -> str:
        """Number a step. Steps are numbered as they are requested, never as they finish."""
        scope: Scope | None = self
        while scope:
            if scope.halt:
                raise scope.halt
            scope = scope.parent
        self._steps += 1
        return f"{self.key}.{self._steps}"

    @property
    def logged_next(self) -> ev.Event | None:
        """The event that opens this scope's next step, if the log already has that step."""
        step = self.state.run.steps.get(f"{self.key}.{self._steps + 1}")
        return step.opened if step else None

    def inner(self, key: str) -> "Scope":
        """Return a scope for the steps inside step `key`. Nothing is logged."""
        return Scope(self.execution, key, self.spec, self.input, self)

    def open(self, name: str, inherits: bool = False, history: list[Message] | None = None) -> str:
        """Log the opening of a child scope, and return its key."""
        opened = ev.ScopeOpened(name, inherits, history, step=self.next_key())
        if not self.journal.look_up(opened):
            self.journal.add(opened)
        return opened.step

    def note(self, key: str, value: Any) -> None:
        """Log a variable or a tool's note, unless this run has already logged that value."""
        noted = self.state.run.noted
        if key not in noted or noted[key] != value:
            self.journal.annotate(ev.Noted(key, value, step=self.key))

    def with_memories(self, task: str) -> str:
        """Put what was recalled from memory before a task."""
        return self.input.recalled + BEFORE_REQUEST + task if self.input.recalled else task

    def tools(self, variables: Variables) -> Iterable[Tool]:
        """Return all of the agent's tools, given the session's variables."""
        tools = self.spec.tools()
        for source in self.spec.sources:
            tools = source.add_tools(tools, self.input, variables)
        return tools

    def visible_tools(
        self, key: str, first: Sequence[Tool] = (), task: str | None = None
    ) -> VisibleTools:
        """Select the tools of a step. A step that is already logged gets those that it had."""
        step, name = self.state.run.steps.get(key), self.spec.model.name
        variables = step.variables if step else self.state.variables
        if step and (self.journal.replaying or isinstance(step.ended, ev.ModelAnswered)):
            logged = self.state.menus[step.menu]
            return self._selector.select(variables, first, task, self.spec.window, logged)
        window = self.spec.window or self.execution.windows.get(name)
        if overflows := self.state.variables.windows:
            learned = overflows.get(window_key(name, self.spec.window))
            window = min(filter(None, (window, learned)), default=None)
        return self._selector.select(variables, first, task, window)

    @cached_property
    def _selector(self) -> ToolSelector:
        policies = [agent.spec.policy for agent in self.agents]
        return ToolSelector(self.tools, policies, self.spec.max_menu_tokens)


# How blocking code, such as `llm.complete` or a nested `agent.run`, finds the run that it is in.
current_scope: ContextVar[Scope | None] = ContextVar("current_scope")


def enclosing_scope() -> Scope | None:
    """Return the scope in which the calling code may take steps, if there is one."""
    scope = current_scope.get(None)
    return None if scope is None or scope.returned else scope
