"""Budgets. They are checked only for new steps; a replayed step meets the limit that was logged."""

import time
from collections.abc import Sequence
from typing import NoReturn

from ..contracts import events as ev
from ..contracts.messages import Message
from ..log.state import Step
from .scope import Scope

_SHORTEST_CLOSING_SECONDS = 5


class Limit(BaseException):
    """Unwinds to the agent whose limit it is, which asks the model for a partial conclusion."""

    def __init__(self, event: ev.LimitReached, scope: Scope) -> None:
        super().__init__(event.reason)
        self.reason, self.owner, self.scope = event.reason, event.owner, scope
        self.unsent: Sequence[Message] = ()  # the messages of the request that was refused


def stop(scope: Scope, key: str, reason: str, owner: Scope) -> NoReturn:
    raise Limit(scope.journal.add(ev.LimitReached(reason, owner.key, step=key)), scope)


def replay_limit(scope: Scope, step: Step | None) -> None:
    if step and isinstance(step.outcome, ev.LimitReached):
        raise Limit(step.outcome, scope)


def guard_turn(scope: Scope, key: str, grace: int = 0) -> None:
    agent, limit = scope.agents[-1], scope.kit.limits.turns
    if scope.tally.repeats.stuck:
        stop(scope, key, "the limit on repeating a call with the same result", agent)
    if scope.tally.turns >= limit + grace:
        stop(scope, key, f"the limit of {limit} turns", agent)
    for agent in scope.agents:
        tokens = agent.kit.limits.tokens
        if tokens is not None and agent.tally.usage.total_tokens >= tokens:
            stop(scope, key, f"the limit of {tokens} tokens", agent)
        cost = agent.kit.limits.cost
        if cost is not None and agent.tally.usage.cost >= cost:
            stop(scope, key, f"the cost limit of {cost:g}", agent)
    guard_time(scope, key)


def guard_call(scope: Scope, key: str) -> None:
    for agent in scope.agents:
        calls = agent.kit.limits.tool_calls
        if calls is not None and agent.tally.tool_calls >= calls:
            stop(scope, key, f"the limit of {calls} tool calls", agent)
    guard_time(scope, key)


def guard_time(scope: Scope, key: str, slack: float = 0.0) -> None:
    for agent in scope.agents:
        left = _seconds_left(agent)
        if left is not None and left <= slack:
            stop(scope, key, f"the limit of {agent.kit.limits.seconds:g} seconds", agent)


def seconds_to_conclude(scope: Scope) -> float | None:
    """With a time budget, the closing question gets a quarter of it on top."""
    budgets = [a.kit.limits.seconds for a in scope.agents if a.kit.limits.seconds is not None]
    return max(min(budgets) / 4, _SHORTEST_CLOSING_SECONDS) if budgets else None


def seconds_left(scope: Scope, at_most: float | None = None) -> float | None:
    bounds = [at_most, *map(_seconds_left, scope.agents)]
    return min((bound for bound in bounds if bound is not None), default=None)


def _seconds_left(agent: Scope) -> float | None:
    seconds = agent.kit.limits.seconds
    if seconds is None:
        return None
    return seconds - (agent.state.run.clock(time.time()) - agent.tally.opened_at)
