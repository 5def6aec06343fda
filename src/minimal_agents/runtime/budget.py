"""Limits on turns, tokens, calls, time and cost.

Only a new step is checked. On resume, a step stops at the limit that was logged in its place.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from msgspec.structs import replace

from ..context.tokens import estimate_messages
from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.messages import LLMResponse, Message, Usage
from ..contracts.model import Model, Request
from ..log.state import Step
from .scope import Scope

Price = Mapping[str, float]  # for a million tokens

_SHORTEST_CLOSING_SECONDS = 5


class Limit(BaseException):
    """Unwinds to the agent whose limit was reached, which then asks for a partial answer."""

    def __init__(self, event: ev.LimitReached, scope: Scope) -> None:
        super().__init__(event.reason)
        self.reason, self.owner, self.scope = event.reason, event.owner, scope
        self.unsent: Sequence[Message] = ()  # the messages of the request that was refused


def raise_if_logged(scope: Scope, step: Step) -> None:
    if isinstance(step.ended, ev.LimitReached):
        raise Limit(step.ended, scope)


def check_model_call(scope: Scope, key: str, extra_turns: int = 0) -> None:
    agent, limit = scope.agents[-1], scope.spec.max_turns
    if scope.usage.repeats.stuck:
        _stop(scope, key, "the limit on repeating a call with the same result", agent)
    if scope.usage.turns >= limit + extra_turns:
        _stop(scope, key, f"the limit of {limit} turns", agent)
    for agent in scope.agents:
        spent, tokens, cost = agent.usage.tokens, agent.spec.max_tokens, agent.spec.max_cost
        if tokens is not None and spent.total_tokens >= tokens:
            _stop(scope, key, f"the limit of {tokens} tokens", agent)
        if cost is not None and spent.cost >= cost:
            _stop(scope, key, f"the cost limit of {cost:g}", agent)
    check_time(scope, key)


def check_tool_call(scope: Scope, key: str) -> None:
    for agent in scope.agents:
        calls = agent.spec.max_tool_calls
        if calls is not None and agent.usage.tool_calls >= calls:
            _stop(scope, key, f"the limit of {calls} tool calls", agent)
    check_time(scope, key)


def allows_calls(scope: Scope, count: int) -> bool:
    """Whether this many more tool calls are sure to be within the budgets."""
    limits = ((agent.spec.max_tool_calls, agent.usage.tool_calls) for agent in scope.agents)
    enough = all(most is None or made + count <= most for most, made in limits)
    return enough and all(left > 1 for _, left in _clocks(scope))


def check_time(scope: Scope, key: str, slack: float = 0.0) -> None:
    for agent, left in _clocks(scope):
        if left <= slack:
            _stop(scope, key, f"the limit of {agent.spec.max_seconds:g} seconds", agent)


def _stop(scope: Scope, key: str, reason: str, owner: Scope) -> NoReturn:
    raise Limit(scope.journal.add(ev.LimitReached(reason, owner.key, step=key)), scope)


def seconds_left(scope: Scope, at_most: float | None = None) -> float | None:
    for _, left in _clocks(scope):
        at_most = left if at_most is None else min(left, at_most)
    return at_most


def seconds_past_limit(scope: Scope) -> float | None:
    """Return the time for a partial answer or a summary, which is a quarter of the time limit."""
    limits = [a.spec.max_seconds for a in scope.agents if a.spec.max_seconds is not None]
    return max(min(limits) / 4, _SHORTEST_CLOSING_SECONDS) if limits else None


def _clocks(scope: Scope) -> list[tuple[Scope, float]]:
    """Return each agent that has a time limit, with the seconds that it has left."""
    return [
        (agent, agent.spec.max_seconds - scope.state.run.clock(time.time()) + agent.usage.opened_at)
        for agent in scope.agents
        if agent.spec.max_seconds is not None
    ]


def _price_for(scope: Scope, model: Model, version: str = "") -> Price | None:
    """Find the price of the version that answered, or else of the model that was asked."""
    prices = {name: price for agent in scope.agents for name, price in agent.spec.prices.items()}
    names = (version, model.name, getattr(model, "priced_as", "")) if prices else ()
    return next(filter(None, (price_of(prices, name) for name in names)), None)


def require_price(scope: Scope, model: Model) -> None:
    capped = any(agent.spec.max_cost is not None for agent in scope.agents)
    if capped and not _price_for(scope, model):
        raise ConfigError(
            f"There is a cost budget, but no price for {model.name!r}; add it to prices."
        )


def usage_of(scope: Scope, model: Model, request: Request, reply: LLMResponse) -> Usage:
    """Return a reply's tokens and cost. If a budget needs them, missing tokens are estimated."""
    usage, specs = reply.usage, [agent.spec for agent in scope.agents]
    if not usage.total_tokens and any(spec.max_tokens or spec.max_cost for spec in specs):
        usage = Usage(estimate_messages(request.messages), estimate_messages([reply.to_message()]))
    if not (price := _price_for(scope, model, reply.model)):
        return usage
    fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    cost = (
        fresh * price["input"]
        + usage.cached_tokens * price.get("cached", price["input"])
        + usage.cache_write_tokens * price.get("cache_write", price["input"])
        + usage.output_tokens * price["output"]
    )
    return replace(usage, cost=cost / 1e6)


def price_of(prices: Mapping[str, Price], model: str) -> Price | None:
    """Find the longest name that fits, since a server answers `gpt-4o-2024-08-06` for `gpt-4o`."""
    fitting = [
        (len(name), price)
        for spec, price in prices.items()
        for name in (spec, spec.partition(":")[2])
        if name and (model == name or model.startswith(f"{name}-"))
    ]
    return max(fitting, key=lambda found: found[0])[1] if fitting else None
