"""An agent's limits and permissions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from ..contracts.errors import ConfigError
from ..permission.policy import Mode, Policy

_PRICED = {"input", "output", "cached", "cache_write"}


@dataclass(kw_only=True)
class AgentConfig:
    """An agent's limits, prices and permissions. A field may be changed between runs."""

    max_tool_iterations: int = 20  # the most model calls in one scope
    max_react_steps: int = 20  # the same limit for a `ReActAgent`
    plan_max_steps: int = 8  # the most steps of a plan, or items of a checklist
    max_total_tokens: int | None = None  # the most tokens of a run, with its sub-agents
    max_tool_calls: int | None = None  # the most tool calls of a run, with its sub-agents
    max_seconds: float | None = None  # the most working time of a run. Waiting does not count
    max_cost: float | None = None  # the most that a run may cost, in the currency of `prices`
    # The price of a million tokens, by model. Each entry has "input" and "output", and may have
    # "cached" and "cache_write".
    prices: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    context_window: int | None = None  # in tokens. If unset, the server or its profile gives it
    # The most tokens of tool definitions in a request. Beyond it, the model finds the tools that do
    # not suit the task by search.
    max_menu_tokens: int = 8000
    # The permission mode. If unset, it is "ask", or for a sub-agent whatever its parent allows.
    mode: Mode | None = None
    allow: Sequence[str] = ()  # rules for calls that run unasked, such as "run_command(git *)"
    ask: Sequence[str] = ()  # rules for calls that need an approval, such as "zone:files"
    deny: Sequence[str] = ()  # rules for calls that never run. Deny beats ask, and ask beats allow
    # Whether a model's unsafe call is stopped if it repeats one that has just succeeded, or acts on
    # an id or a file that the model has not seen. If unset, this is on for local models, and for
    # every calling mode but "native".
    guard_effects: bool | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, *get_args(Mode)):
            raise ConfigError(f"mode is {self.mode!r}; use one of {', '.join(get_args(Mode))}.")
        if not isinstance(self.guard_effects, bool | None):
            raise ConfigError(f"guard_effects is {self.guard_effects!r}; use True, False or None.")
        Policy.read("ask", self.allow, self.ask, self.deny)  # raises if a rule is malformed
        for model, price in self.prices.items():
            named = isinstance(price, Mapping) and {"input", "output"} <= price.keys() <= _PRICED
            if not named or not all(isinstance(p, int | float) and p >= 0 for p in price.values()):
                raise ConfigError(
                    f"The price of {model} needs numbers for input and output, and may have them "
                    f"for cached and cache_write; got {price!r}."
                )
        for name, value in vars(self).items():
            optional = getattr(AgentConfig, name, 0) is None
            if not name.startswith(("max_", "plan_", "context_")) or (optional and value is None):
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
                raise ConfigError(f"{name} must be a number from 0 up, not {value!r}.")
