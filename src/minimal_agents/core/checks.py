"""Turns the functions in `check_input=` and `check_output=` into what the runtime calls."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..contracts.errors import ConfigError, Refuse
from ..runtime.run import Run
from ..runtime.scope import Check, Scope
from ..threads import call_either


def read_checks(functions: Iterable[Callable[..., Any]], argument: str) -> list[Check]:
    if not isinstance(functions, Iterable) or isinstance(functions, str):
        raise ConfigError(f"{argument}= takes a list of functions; put yours in [ ].")
    checks, seen = [], Counter[str]()
    for function in functions:
        name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
        seen[name] += 1
        name += f"-{seen[name]}" if seen[name] > 1 else ""
        checks.append(Check(name, partial(_call, function, _takes_run(function, argument), name)))
    return checks


def _takes_run(function: Callable[..., Any], argument: str) -> bool:
    try:
        signature = inspect.signature(function)
        second = list(signature.parameters.values())[1:2]
        takes_run = any(p.name == "run" or p.default is p.empty for p in second)
        takes_run &= all(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in second)
        signature.bind(*[None] * (1 + takes_run))
    except (TypeError, ValueError):
        raise ConfigError(
            f"{argument}= takes functions f(value) or f(value, run), not {function!r:.80}."
        ) from None
    return takes_run


async def _call(
    function: Callable[..., Any], takes_run: bool, name: str, value: Any, scope: Scope
) -> None:
    returned = await call_either(function, value, *[Run(scope)] * takes_run)
    if returned is False:
        raise Refuse
    if returned is value or returned is None or returned is True:
        return
    raise ConfigError(
        f"The check {name} returned {returned!r:.80}. A check cannot change the value: it returns "
        "nothing, or raises Retry or Refuse."
    )
