"""Takes an agent from its task to an outcome, and a run from where its log ends to a status."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import AgentError, ModelError
from ..contracts.messages import Message
from ..contracts.text import as_text
from ..tools.results import to_plain
from .asking import Prompt
from .budget import Limit
from .inference import infer
from .journal import Halted, Journal, Suspended, describe
from .loop import Brief, loop
from .parallel import foremost
from .run import Run
from .scope import Scope, current_scope

Solve = Callable[[Run, str], Awaitable[Any]]

_CLOSING = (
    "You have reached {reason}, and can use no more tools. Say what you have done so far, give "
    "your best partial conclusion, and say what is left. The task was: {task}"
)


@dataclass(slots=True)
class Outcome:
    status: ev.Status
    text: str
    value: Any = None  # what the agent returned
    history: list[Message] | None = None  # if the agent wrote its own
    error: BaseException | None = None


CANCELLED = Outcome("cancelled", "The run was cancelled.")


async def conduct(scope: Scope, solve: Solve, task: str) -> Outcome:
    """Let one agent work on a task. At one of its own limits it gives a partial answer."""
    outside = current_scope.set(scope)
    try:
        try:
            value = await solve(Run(scope), task)
        except BaseExceptionGroup as group:  # from an agent's own TaskGroup
            raise foremost([group]) from None
        if scope.partial:
            return Outcome("limit", as_text(to_plain(value)), value)
        if output := scope.kit.output:
            value = await _typed(scope, value)
            return Outcome("done", as_text(output.dump(value)), value)
        return Outcome("done", "" if value is None else as_text(to_plain(value)), value)
    except Limit as limit:
        if limit.owner != scope.key:
            raise
        text = await _partial_answer(limit, task)
        return Outcome("limit", text, text)
    finally:
        current_scope.reset(outside)


async def _typed(scope: Scope, value: Any) -> Any:
    """Validate the answer, and have the model restate one that is not in the wanted form."""
    output = scope.kit.output
    assert output
    text = as_text(to_plain(value))
    with contextlib.suppress(ValueError):
        return output.parse(text)
    return await loop(scope.child("output"), f"Restate this:\n{text}", Brief("", None, "", output))


async def _partial_answer(limit: Limit, task: str) -> str:
    scope, own = limit.scope, limit.scope.keeps_messages
    transcript = scope.state.transcript(scope.key, own)
    before = limit.unsent or (transcript.messages if own else ())
    question = Message("user", _CLOSING.format(reason=limit.reason, task=task[:2000]))
    system = "" if own else scope.kit.system
    prompt = Prompt([*before, question], system, (), scope.kit.options, own=own, closing=True)
    with contextlib.suppress(ModelError):
        reply = await infer(scope, scope.next_key(), prompt)
        if reply.content.strip() and not reply.fault:
            return reply.content
    outcomes = (step.outcome for step in scope.state.run.steps.values() if step.started)
    results = [outcome.response for outcome in outcomes if isinstance(outcome, ev.ToolFinished)]
    texts = [result.text for result in results if result.ok]
    last = f" The last result was: {texts[-1][:500]}" if texts else ""
    return f"Stopped at {limit.reason}, and the model gave no conclusion.{last}"


async def advance(journal: Journal, work: Callable[[Journal], Awaitable[Outcome]]) -> Outcome:
    """Run the agent's code over the log until it ends or must wait."""
    run = journal.state.run
    try:
        with journal.interruptible():
            outcome = await work(journal)
    except (Suspended, Halted):
        outcome = Outcome("waiting", "")
    except asyncio.CancelledError:
        outcome = CANCELLED
    except (Exception, SystemExit) as error:
        text = str(error) if isinstance(error, AgentError) else f"The agent raised {error!r}."
        outcome = Outcome("failed", text, error=error)
    try:
        await journal.settle(cancel=outcome.status == "cancelled")
    except asyncio.CancelledError:
        await journal.settle(cancel=True)
    if not journal.open:
        raise Halted
    if outcome.status in ("done", "limit"):
        _check_nothing_skipped(journal)
    if outcome.status != "cancelled" and run.pending:  # even if the agent swallowed the suspension
        outcome = Outcome("waiting", " ".join(asked.question for asked in run.pending))
    return outcome


def _check_nothing_skipped(journal: Journal) -> None:
    steps = journal.state.run.steps
    for key, step in steps.items():
        # A finished call stands for the steps inside it, which are not walked again.
        inside = any(steps[k].outcome for k in ev.lineage(key)[1:] if k in steps)
        if key not in journal.visited and not inside:
            journal.mismatch(key, f"the log has {describe(step.opened)}, but the agent has ended")
