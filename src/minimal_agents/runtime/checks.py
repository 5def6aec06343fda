"""Runs an agent's `check_input` and `check_output` functions, and logs each verdict.

A check's step has a name in place of a number, such as "1.input:on_topic". So a check can be added
or removed without stranding a run that waits.
"""

from collections.abc import Sequence
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import Refuse, Retry
from .budget import Limit
from .scope import Check, Scope, current_scope


def may_object(scope: Scope, checks: Sequence[Check]) -> bool:
    """Whether `objection` has work: there are checks, or the log may have removed ones."""
    return bool(checks or scope.state.run.objections or scope.state.run.is_waiting)


async def objection(
    scope: Scope, place: str, checks: Sequence[Check], value: Any, is_past: bool
) -> ev.Checked | None:
    """Return the first verdict that is not "pass". A logged verdict is never taken again.

    `is_past` says that the log has gone on from here, so a check that is new does not apply.
    """
    run, journal = scope.state.run, scope.journal
    if (logged := run.objections.get(f"{scope.key}.{place}")) or is_past:
        return logged
    prefix, names = f"{scope.key}.{place}:", [check.name for check in checks]
    for key in [key for key in run.steps if key.startswith(prefix) and not run.steps[key].ended]:
        if "." not in (name := key.removeprefix(prefix)) and name not in names:
            journal.add(ev.Checked(name, "pass", "The check was removed.", step=key))
    for check in checks:
        key = prefix + check.name
        if (step := run.steps.get(key)) and step.ended:
            continue
        if not journal.look_up(opened := ev.ScopeOpened(f"check {check.name}", step=key)):
            journal.add(opened)
        checked = journal.add(await _verdict(scope.inner(key), check, value))
        await journal.commit()
        if checked.verdict != "pass":
            return checked
    return None


async def _verdict(scope: Scope, check: Check, value: Any) -> ev.Checked:
    outside = current_scope.set(scope)  # so that an agent which the check runs takes its steps here
    try:
        await check.call(value, scope)
    except (Retry, Refuse) as raised:
        verdict: ev.CheckVerdict = "retry" if isinstance(raised, Retry) else "refuse"
        message = str(raised) or f"It did not pass the check {check.name}."
        return ev.Checked(check.name, verdict, message, step=scope.key)
    except Limit as limit:  # what could not be checked has not passed
        message = f"The run reached {limit.reason} before the check {check.name} was done."
        return ev.Checked(check.name, "refuse", message, step=scope.key)
    finally:
        current_scope.reset(outside)
    return ev.Checked(check.name, "pass", step=scope.key)
