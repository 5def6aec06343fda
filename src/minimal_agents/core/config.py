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

    max_tool_iterations: int = 20  # model turns in one loop
    max_react_steps: int = 20  # the same for ReAct
    plan_max_steps: int = 8  # steps of a plan, or items of a checklist
    max_total_tokens: int | None = None  # this and the next two: for a run and its sub-agents
    max_tool_calls: int | None = None
    max_seconds: float | None = None  # waiting for a person does not count
    max_cost: float | None = None  # in the currency of `prices`
    # By model, for a million tokens: "input" and "output", and optionally "cached", "cache_write".
    prices: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    context_window: int | None = None  # in tokens; unset, the server or its profile says
    max_menu_tokens: int = 8000  # past it, tools that do not suit the task are found by search
    mode: Mode | None = None  # unset: "ask", or for a sub-agent whatever its parent allows
    allow: Sequence[str] = ()  # rules, such as "run_command(git *)" or "zone:files"
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    # Do not run again an unsafe call that has just succeeded. Unset, this is on for local models
    # and for `text` and `constrained` calling.
    guard_repeats: bool | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, *get_args(Mode)):
            raise ConfigError(f"mode is {self.mode!r}; use one of {', '.join(get_args(Mode))}.")
        if not isinstance(self.guard_repeats, bool | None):
            raise ConfigError(f"guard_repeats is {self.guard_repeats!r}; use True, False or None.")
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
