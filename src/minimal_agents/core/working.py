"""An agent at work in a scope, whether it is written with async `solve` or blocking `run`."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..contracts.errors import ConfigError
from ..contracts.messages import Message
from ..contracts.text import as_text
from ..contracts.tools import ToolResponse
from ..memory.tools import briefing
from ..runtime.driver import Outcome, conduct
from ..runtime.own_loop import wait_for
from ..runtime.run import Run
from ..runtime.scope import Scope, enclosing_scope
from ..skills.toolset import asked_for
from ..threads import in_thread
from ..tools import Tool, direct
from ..tools.output import OutputType
from ..tools.results import to_plain

if TYPE_CHECKING:
    from .agent_base import AgentBase

_POSITIONAL = "*"  # the option that holds a blocking `run`'s positional arguments
_MAX_DEPTH = 8


@dataclass
class Assignment:
    """What one agent is asked to do."""

    task: str
    options: dict[str, Any] = field(default_factory=dict)
    output: OutputType | None = None
    guidance: str = ""
    blocking: bool = False
    rules: str = ""  # from memory, like the next
    recalled: str = ""

    @property
    def model_options(self) -> dict[str, Any]:
        """A blocking agent's options are its own to pass on."""
        ours = ("skill", "skill_args")
        return {} if self.blocking else {k: v for k, v in self.options.items() if k not in ours}


# Within a pass each agent has a working copy of its history, keyed by id(agent). The agent's own
# changes only when the run finishes, so that running the code again does not add turns twice.
Histories = dict[int, tuple["AgentBase", list[Message]]]
histories: ContextVar[Histories | None] = ContextVar("histories", default=None)
_blocked: list["AgentBase"] = []
_inside: ContextVar["AgentBase | None"] = ContextVar("inside", default=None)


def history_of(agent: "AgentBase") -> list[Message]:
    copies = histories.get()
    if copies is None or enclosing_scope() is None:
        return agent._history
    return copies.setdefault(id(agent), (agent, list(agent._history)))[1]


def scope_of(agent: "AgentBase") -> Scope | None:
    """Where a tool call belongs, even from a thread that the agent started itself."""
    scope = enclosing_scope()
    if scope is None and len(agent._blocked_in) > 1:
        raise ConfigError(
            f"{agent.name} called a tool from a thread of its own, during several runs. Start such "
            "threads with contextvars.copy_context().run, so that the call finds its run."
        )
    return scope or next(iter(agent._blocked_in), None)


def put_on_the_runtime(cls: type["AgentBase"], plain: Callable[..., Any]) -> None:
    """Make a subclass's own `run` start a logged run, inside which its body is then called."""
    body = cls.run
    if body is plain or hasattr(body, "on_the_runtime"):
        return
    if inspect.iscoroutinefunction(body):
        raise ConfigError(f"{cls.__name__}.run is async. Write `async def solve(self, run, task)`.")
    signature = inspect.signature(body)

    @functools.wraps(body)
    def run(self: "AgentBase", *args: Any, **kwargs: Any) -> Any:
        if _inside.get() is self:
            return body(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        task = as_text(to_plain([*bound.arguments.values(), ""][1]))
        return self._submit(task, {_POSITIONAL: args, **kwargs})

    run.on_the_runtime = True  # type: ignore[attr-defined]
    cls.run = run  # type: ignore[method-assign]


def overrides_run(agent: "AgentBase") -> bool:
    return hasattr(type(agent).run, "on_the_runtime")


def assign(agent: "AgentBase", task: Any, options: Mapping[str, Any], blocking: bool) -> Assignment:
    """Check a request and read its skill and memories, before anything is logged."""
    if not isinstance(task, str):
        raise ConfigError(f"The input must be text, not {type(task).__name__}.")
    options = dict(options)
    its_own = blocking and "output_type" in inspect.signature(agent.run).parameters
    wanted = agent.output_type if its_own else options.pop("output_type", agent.output_type)
    if not blocking and not options.get("skill"):
        options |= asked_for(agent.skills, task, by_keyword=not agent._routes_keywords)
    skill = None if blocking else options.get("skill")  # a blocking agent resolves its own
    guidance = agent._resolve_skill_context(skill, options.get("skill_args")) if skill else ""
    output = None if wanted is None else OutputType(wanted)
    remembered = briefing(agent._remembers, task) if agent._remembers else ()
    return Assignment(task, options, output, guidance or "", blocking, *remembered)


async def work(agent: "AgentBase", scope: Scope, job: Assignment) -> Outcome:
    """`scope` has the agent's kit and history. Its turn comes back in the outcome."""
    before = scope.state.history(scope.key)
    history = list(before)
    outer = histories.get()
    own = {id(agent): (agent, history)}
    token, marker = histories.set({**(outer or {}), **own}), _inside.set(None)
    try:
        solve = functools.partial(_run_blocking, agent, job) if job.blocking else agent.solve
        outcome = await conduct(scope, solve, job.task)
        if outer is not None:
            outer.update({k: v for k, v in (histories.get() or {}).items() if k not in own})
    finally:
        histories.reset(token)
        _inside.reset(marker)
    if history != before:
        outcome.history = [m if isinstance(m, Message) else Message.from_dict(m) for m in history]
    return outcome


async def _run_blocking(agent: "AgentBase", job: Assignment, run: Run, task: str) -> Any:
    options = dict(job.options)
    args = options.pop(_POSITIONAL, (task,))

    def body() -> Any:
        _inside.set(agent)
        direct.gate.set(_call_in_run)
        try:
            return agent.run(*args, **options)
        finally:
            agent._blocked_in.remove(run._scope)  # only now: a cancelled thread runs on
            _blocked.remove(agent)

    agent._blocked_in.append(run._scope)
    _blocked.append(agent)
    return await in_thread(body)


def _call_in_run(tool: Tool, arguments: dict[str, Any]) -> ToolResponse | None:
    scope = enclosing_scope()
    return wait_for(scope, Run(scope).call(tool, arguments)) if scope else None


def warn_if_stray(llm: object) -> None:
    """A thread has no parent, so one that a blocking agent started can only be suspected."""
    ours = threading.current_thread() is threading.main_thread() or histories.get() is not None
    if not ours and any(agent.llm is llm for agent in list(_blocked)):
        warnings.warn(
            "A model was called from a thread that belongs to no run, while a blocking agent was "
            "using it. If that agent started the thread, the call is not logged and is repeated "
            "on resume. Write parallel work with `solve` and `run.parallel`.",
            stacklevel=4,
        )


async def work_under(
    agent: "AgentBase", parent: Scope, job: Assignment, history: list[Message]
) -> Outcome:
    if len(parent.agents) >= _MAX_DEPTH:
        raise ConfigError(
            f"Agents nest more than {_MAX_DEPTH} deep. Does {agent.name} call itself?"
        )
    kit = agent._kit(job, nested=True)
    return await work(agent, parent.child(agent.name, inherits=True, kit=kit, history=history), job)


async def nested_turn(agent: "AgentBase", parent: Scope, task: str, options: dict[str, Any]) -> Any:
    """`agent.run`, called by code that is itself inside a run."""
    from_super = _inside.get() is agent  # its own `run` is calling `super().run`
    job = assign(agent, task, options, overrides_run(agent) and not from_super)
    if from_super:
        job.output = job.output or parent.kit.output
    outcome = await work_under(agent, parent, job, agent._turns())
    if outcome.history is None:
        agent._save_turn(task, outcome.text)
    else:
        agent.history = outcome.history
    if from_super and outcome.status == "limit":
        parent.agents[-1].partial = True
    return outcome.value
