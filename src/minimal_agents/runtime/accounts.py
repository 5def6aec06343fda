"""What a reply cost, and which model gave it."""

from collections.abc import Mapping

from msgspec.structs import replace

from ..context.tokens import estimate_messages
from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.messages import LLMResponse, Usage
from ..contracts.model import Request
from .scope import Scope

Price = Mapping[str, float]  # for a million tokens


def with_cost(scope: Scope, asked: str, request: Request, reply: LLMResponse) -> LLMResponse:
    usage, limits = reply.usage, [agent.kit.limits for agent in scope.agents]
    if not usage.total_tokens and any(limit.tokens or limit.cost for limit in limits):
        # A budget must hold even with a server that reports nothing.
        usage = Usage(estimate_messages(request.messages), estimate_messages([reply.to_message()]))
    prices = {name: price for agent in scope.agents for name, price in agent.kit.prices.items()}
    if price := price_of(prices, reply.model) or price_of(prices, asked):
        usage = replace(usage, cost=_cost(usage, price))
    return replace(reply, usage=usage)


def require_price(scope: Scope, model: str) -> None:
    capped = any(agent.kit.limits.cost is not None for agent in scope.agents)
    if capped and not any(price_of(agent.kit.prices, model) for agent in scope.agents):
        raise ConfigError(f"There is a cost budget, but no price for {model!r}; add it to prices.")


def price_of(prices: Mapping[str, Price], model: str) -> Price | None:
    """By the longest name that fits, since a server answers `gpt-4o-2024-08-06` for `gpt-4o`."""
    fitting = [
        (len(name), price)
        for spec, price in prices.items()
        for name in (spec, spec.partition(":")[2])
        if name and (model == name or model.startswith(f"{name}-"))
    ]
    return max(fitting, key=lambda found: found[0])[1] if fitting else None


def _cost(usage: Usage, price: Price) -> float:
    fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    return (
        fresh * price["input"]
        + usage.cached_tokens * price.get("cached", price["input"])
        + usage.cache_write_tokens * price.get("cache_write", price["input"])
        + usage.output_tokens * price["output"]
    ) / 1e6


def report_change(scope: Scope, asked: ev.ModelAsked, version: str) -> None:
    """Sub-agents may well have other models, so theirs are compared by the name asked for."""
    key = "model" if len(scope.agents) == 1 else f"model {asked.model}"
    earlier = scope.state.notes.get(key)
    if version and version != earlier:
        scope.journal.add(ev.Noted(key, version, step=asked.step))
        if earlier:
            scope.journal.add(ev.ModelChanged(earlier, version, step=asked.step))
