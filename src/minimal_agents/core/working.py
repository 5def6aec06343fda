"""An agent at work in a scope, whether it is written with async `solve` or blocking `run`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..contracts.errors import ConfigError
from ..contracts.messages import Message
from ..runtime.driver import Outcome, conduct
from ..runtime.run import Run
from ..runtime.scope import Scope, enclosing_scope
from ..threads import in_thread
from ..tools.output import OutputType

if TYPE_CHECKING:
    from .agent_base import AgentBase


@dataclass
class Assignment:
    """What one agent is asked to do."""

    task: str
    options: dict[str, Any] = field(default_factory=dict)
    output: OutputType | None = None
    guidance: str = ""
    blocking: bool = False

    @property
    def model_options(self) -> dict[str, Any]:
        """A blocking agent's options are its own to pass on."""
        ours = ("skill", "skill_args")
        return {} if self.blocking else {k: v for k, v in self.options.items() if k not in ours}


# Within a pass each agent has a working copy of its history, keyed by id(agent). The agent's own
# changes only when the run finishes, so that running the code again does not add turns twice.
Histories = dict[int, tuple["AgentBase", list[Message]]]
histories: ContextVar[Histories | None] = ContextVar("histories", default=None)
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
        named = dict(zip(list(signature.parameters)[2:], bound.args[2:], strict=False))
        task = bound.args[1] if bound.args[1:] else kwargs.pop("input_text", None)
        return self._submit(task, named | (bound.kwargs if bound.args[1:] else kwargs))

    run.on_the_runtime = True  # type: ignore[attr-defined]
    cls.run = run  # type: ignore[method-assign]


def overrides_run(agent: "AgentBase") -> bool:
    return hasattr(type(agent).run, "on_the_runtime")


def assign(agent: "AgentBase", task: Any, options: Mapping[str, Any], blocking: bool) -> Assignment:
    """Check a request and read its skill, before anything is logged."""
    if not isinstance(task, str):
        raise ConfigError(f"The input must be text, not {type(task).__name__}.")
    options = dict(options)
    wanted = options.pop("output_type", agent.output_type)
    skill = None if blocking else options.get("skill")  # a blocking agent resolves its own
    guidance = agent._resolve_skill_context(skill, options.get("skill_args")) if skill else ""
    output = None if wanted is None else OutputType(wanted)
    return Assignment(task, options, output, guidance or "", blocking)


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
    token = _inside.set(agent)
    agent._blocked_in.append(run._scope)
    try:
        return await in_thread(agent.run, task, **job.options)
    finally:
        agent._blocked_in.remove(run._scope)
        _inside.reset(token)


async def work_under(
    agent: "AgentBase", parent: Scope, job: Assignment, history: list[Message]
) -> Outcome:
    kit = agent._kit(job, nested=True)
    return await work(agent, parent.child(agent.name, inherits=True, kit=kit, history=history), job)


async def nested_turn(agent: "AgentBase", parent: Scope, task: str, options: dict[str, Any]) -> Any:
    """`agent.run`, called by code that is itself inside a run."""
    from_super = _inside.get() is agent  # its own `run` is calling `super().run`
    job = assign(agent, task, options, overrides_run(agent) and not from_super)
    outcome = await work_under(agent, parent, job, agent._turns())
    if outcome.history is None:
        agent._save_turn(task, outcome.text)
    else:
        agent.history = outcome.history
    if from_super and outcome.status == "limit":
        parent.agents[-1].partial = True
    return outcome.value
