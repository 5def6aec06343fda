"""Steps that wait for a person, a time or a signal. A waiting run holds nothing but its log."""

import math
import time
from datetime import datetime, timedelta

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..log.journal import Suspended
from ..log.state import RunState
from .scope import Scope

Duration = float | timedelta | datetime


def deadline(duration: Duration | None) -> float | None:
    """Return the time at which a wait ends. A datetime without a time zone is local time."""
    if isinstance(duration, datetime):
        return duration.timestamp()
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if seconds is not None and not (isinstance(seconds, int | float) and abs(seconds) < 1e10):
        raise ConfigError(f"Give seconds, a timedelta or a datetime, not {duration!r:.80}.")
    return None if seconds is None else time.time() + seconds


async def wait_for_human(scope: Scope, question: ev.HumanAsked) -> ev.HumanAnswered:
    """Return the logged answer. Without one, log the question once and suspend the run."""
    journal, logged = scope.journal, scope.state.run.steps.get(question.step)
    if logged and logged.answer is not None:
        return logged.answer
    if logged and logged.question and scope.execution.is_due(question.step, logged.question.until):
        journal.add(ev.WaitEnded(step=question.step))
    if logged and logged.woke:
        raise TimeoutError(f"Nobody answered in time: {question.question}")
    if not (logged and logged.question):
        journal.add(question)
        await journal.commit()
    raise Suspended


async def wait(scope: Scope, wanted: ev.WaitStarted) -> ev.WaitEnded:
    """Return how the wait ended. If it has not, suspend the run.

    A signal counts if it was sent before the deadline, however late a worker comes to look.
    """
    journal, steps = scope.journal, scope.state.run.steps
    step = steps.get(wanted.step)
    if step and step.woke:
        return step.woke
    started = step.wait if step and step.wait else journal.add(wanted)
    if journal.replaying:
        raise Suspended
    until = math.inf if started.until is None else started.until
    is_due = scope.execution.is_due(wanted.step, started.until)  # before the inbox is read
    for entry in await journal.inbox() if started.signal else ():
        if entry.kind == "signal" and entry.name == started.signal and entry.time <= until:
            key = entry.key.removeprefix("signal ")
            return journal.add(ev.WaitEnded(key, entry.value, step=wanted.step))
    if is_due:
        return journal.add(ev.WaitEnded(step=wanted.step))
    raise Suspended


def describe_waits(run: RunState) -> str:
    """Say what a waiting run waits for."""
    texts = [asked.question for asked in run.pending]
    for one in run.waits:
        signal = f" for the signal {one.signal!r}" if one.signal else ""
        when = one.until and datetime.fromtimestamp(one.until).astimezone()
        texts.append(f"Waiting{signal}{f' until {when:%Y-%m-%d %H:%M:%S %z}' if when else ''}.")
    return " ".join(texts)
