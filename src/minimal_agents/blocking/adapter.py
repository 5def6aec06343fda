"""Runs an agent whose class overrides `run`, and guards `agent.history` while code is run again."""

import contextvars
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..contracts.errors import ConfigError
from ..contracts.messages import Message
from ..contracts.text import as_text
from ..runtime.run import Outcome, Run
from ..runtime.scope import Scope, current_scope, enclosing_scope
from ..threads import in_thread
from ..tools import direct
from ..tools.results import to_plain
from .steps import direct_call

_POSITIONAL = "*"  # the option that holds the positional arguments of `run`

_running: dict["BlockingRun", Scope] = {}


class BlockingRun:
    """A `solve` that calls the agent's own `run` on a thread."""

    def __init__(self, agent: Any, options: Mapping[str, Any]) -> None:
        self.agent, self._options = agent, options
        self.partial = False  # set when its `super().run` has stopped at a limit

    async def __call__(self, run: Run, task: str) -> Any:
        options, scope = dict(self._options), current_scope.get()
        args = options.pop(_POSITIONAL, (task,))
        assert scope

        def body() -> Any:
            direct.gate.set(direct_call)
            try:
                return self.agent.run(*args, **options)
            finally:
                del _running[self]  # only now, because a cancelled thread runs on

        _running[self] = scope
        value = await in_thread(body)
        return Outcome("limit", as_text(to_plain(value)), value) if self.partial else value


def log_own_run(cls: Any, submit: Callable[[Any, str, dict[str, Any]], Any]) -> None:
    """Patch a class's own `run` to start a logged run, inside which its body is then called."""
    body = cls.run
    if inspect.iscoroutinefunction(body):
        raise ConfigError(f"{cls.__name__}.run is async. Write `async def solve(self, run, task)`.")
    signature = inspect.signature(body)

    @functools.wraps(body)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if own_run_of(self):
            return body(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        task = as_text(to_plain([*bound.arguments.values(), ""][1]))
        return submit(self, task, {_POSITIONAL: args, **kwargs})

    run.is_logged = True  # type: ignore[attr-defined]
    cls.run = run


def overrides_run(cls: Any) -> bool:
    return hasattr(cls.run, "is_logged")


def own_run_of(agent: object) -> BlockingRun | None:
    """Return the agent's own `run` if the calling code is inside it."""
    solve = scope.spec.code if (scope := current_scope.get(None)) else None
    return solve if isinstance(solve, BlockingRun) and solve.agent is agent else None


def scope_of(agent: Any) -> Scope | None:
    """Return the scope for an agent's tool call, even on a thread that the agent started."""
    if scope := enclosing_scope():
        return scope
    scopes = [scope for run, scope in list(_running.items()) if run.agent is agent]
    if len(scopes) > 1:
        raise ConfigError(
            f"{agent.name} called a tool from a thread of its own, during several runs. Start such "
            "threads with contextvars.copy_context().run, so that the call finds its run."
        )
    return next(iter(scopes), None)


def warn_if_stray(llm: object) -> None:
    """Warn of a model call on a thread that a blocking agent may have started itself.

    Python does not record which thread started another, so this cannot be known for certain.
    """
    if not any(run.agent.llm is llm for run in list(_running)):
        return
    in_a_run = current_scope in contextvars.copy_context()
    if not in_a_run and threading.current_thread() is not threading.main_thread():
        warnings.warn(
            "A model was called from a thread that belongs to no run, while a blocking agent was "
            "using it. If that agent started the thread, the call is not logged and is repeated "
            "on resume. Write parallel work with `solve` and `run.parallel`.",
            stacklevel=4,
        )


def history_of(agent: object, saved: list[Message]) -> list[Message]:
    """Return what `agent.history` is here. Inside a run that is a copy of the `saved` list.

    The saved list changes only when the run finishes, so that a resume adds no turn twice.
    """
    if (scope := enclosing_scope()) is None:
        return saved
    for outer in reversed(scope.agents):
        if outer.spec.owner is agent:
            if outer.history is None:
                outer.history = list(outer.state.history(outer.key))
            return outer.history
        if id(saved) in outer.other_histories:
            return outer.other_histories[id(saved)][1]
    return scope.agents[-1].other_histories.setdefault(id(saved), (saved, list(saved)))[1]
