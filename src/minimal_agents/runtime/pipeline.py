"""The one way to run a tool, whoever proposes the call.

Judge, get consent, commit "started", execute under a time limit, shape the observation, commit
"finished". A resumed call enters at the top, and what its step has logged says how it goes on.
"""

import asyncio
import contextlib
import secrets

from ..contracts import events as ev
from ..contracts.messages import ToolCall
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse
from ..log.transcript import NOT_RUN
from ..permission.policy import Verdict
from ..threads import call_either
from ..tools.base import Tool
from . import budget
from .attempt import Attempt
from .execution import execute
from .journal import Suspended
from .menu import Menu
from .observation import finish
from .people import answer_to
from .scope import Scope
from .verdicts import REPEATED, judge


async def call_tool(
    scope: Scope, key: str, call: ToolCall, menu: Menu, slot: int | None = None, code: bool = False
) -> ToolResponse:
    """`code`: the result goes to the agent's code and not to a model, so it is left whole."""
    journal = scope.journal
    proposal = ev.ToolProposed(
        call.name, call.arguments, slot, "code" if code else "model", step=key
    )
    step = journal.recall(proposal)
    budget.replay_limit(scope, step)
    if step is None:
        if not journal.strict:
            budget.guard_call(scope, key)
        journal.add(proposal)
    attempt = Attempt(scope, scope.state.run.steps[key], call, menu)
    if journal.strict:
        return await _replay(attempt)
    if isinstance(attempt.step.outcome, ev.ToolFinished):
        return attempt.step.outcome.response
    with journal.working():
        return await _advance(attempt)


async def _advance(attempt: Attempt) -> ToolResponse:
    step, tool = attempt.step, attempt.tool
    if step.question and step.answer is None:
        raise Suspended  # whatever today's policy says: resuming is never consent
    if step.answer is not None and not step.answer.approved:
        return finish(attempt, _denial(step.answer), attempt.in_doubt)

    verdict, refusal = judge(attempt)
    if not step.verdict or (step.verdict.action, step.verdict.rule) != verdict:
        attempt.journal.add(ev.ToolJudged(*verdict, step=attempt.key))
    if refusal:
        return finish(attempt, refusal, attempt.in_doubt)
    assert tool

    alone = not attempt.menu.is_parallel(tool.name)
    async with attempt.scope.effects if alone else contextlib.nullcontext():
        if step.answer is not None:
            pass  # a person has approved exactly this call
        elif not step.started:
            try:
                await _get_consent(attempt, verdict)
            except ToolError as hopeless:
                return finish(attempt, hopeless.response)
        elif attempt.in_doubt and (found := await _reconcile(attempt, tool)):
            return finish(attempt, found)
        await _commit_start(attempt, tool)
        return finish(attempt, *await execute(attempt, tool))


async def _get_consent(attempt: Attempt, verdict: Verdict) -> None:
    doubts = attempt.scope.state.doubts
    if doubts and attempt.effect in doubts:
        await _ask_about_doubt(attempt, "An earlier, equal call was cut short")
    if verdict.action == "ask":
        question = f"Run {attempt.call.name}? ({verdict.rule})"
        _ask(attempt, "approval", question, await _preview(attempt))


async def _reconcile(attempt: Attempt, tool: Tool) -> ToolResponse | None:
    """The result of an interrupted call, or None if it had no effect. Else a person decides."""
    why = "It was started, and the run stopped before it finished"
    if f"{attempt.key}.1" in attempt.scope.state.run.steps:
        why = (
            "It paused or stopped among steps of its own. Those that finished are not repeated, "
            "but its other code would run again (an agent's as_tool() has no such code)"
        )
    if tool.reconcile:
        try:
            async with asyncio.timeout(tool.timeout):
                return await tool.reconcile_call(attempt.call.arguments, attempt.context())
        except Exception as error:
            why += f", and its reconcile function failed ({error!r})"
    await _ask_about_doubt(attempt, why)
    return None


async def _commit_start(attempt: Attempt, tool: Tool) -> None:
    journal, earlier = attempt.journal, attempt.step.started
    journal.stop_if_cancelled()
    key = earlier.idempotency_key if earlier else secrets.token_hex(16)
    effect = "" if attempt.repeatable else attempt.effect
    doubted = effect in attempt.scope.state.doubts
    journal.add(ev.ToolStarted(key, effect, tool.risk == "read", step=attempt.key))
    if attempt.repeatable:
        return journal.commit()
    try:
        await journal.commit_durably()
        journal.stop_if_cancelled()
    except asyncio.CancelledError:
        finish(attempt, NOT_RUN, doubted)
        raise


async def _ask_about_doubt(attempt: Attempt, what: str) -> None:
    advice = "Check whether it took effect; approve to run it again, or deny to go on without"
    question = f"{attempt.call.name}: outcome unknown. {what}. {advice}."
    try:
        preview = await _preview(attempt)
    except ToolError as error:  # perhaps because the effect did happen
        preview = str(error)
    _ask(attempt, "unknown_outcome", question, preview)


async def _preview(attempt: Attempt) -> str:
    assert attempt.tool
    context = attempt.context()
    try:
        preview = await call_either(attempt.tool.preview_call, attempt.call.arguments, context)
    except ToolError:
        raise
    except Exception as error:
        preview = f"There is no preview: {error!r}"
    attempt.keep_notes(context)
    return str(preview)


def _ask(attempt: Attempt, kind: ev.QuestionKind, question: str, preview: str) -> None:
    call = attempt.proposal
    asked = ev.HumanAsked(kind, question, call.tool, call.arguments, preview, step=call.step)
    answer_to(attempt.scope, asked)


def _denial(answer: ev.HumanAnswered) -> ToolResponse:
    message = "The user denied this call." + (
        f" Their reason: {answer.text}" if answer.text else ""
    )
    return ToolResponse.error(ToolErrorCode.PERMISSION_DENIED, message)


async def _replay(attempt: Attempt) -> ToolResponse:
    """Judge the call afresh, and follow a sub-agent's steps, but cause no effect."""
    step, (verdict, _) = attempt.step, judge(attempt)
    if step.verdict and step.verdict.action != verdict.action and step.verdict.rule != REPEATED:
        was, now = (f"{v.action} ({v.rule})" for v in (step.verdict, verdict))
        attempt.journal.mismatch(attempt.key, f"the verdict changed from {was} to {now}")
    if attempt.tool and attempt.delegates and step.started:
        with contextlib.suppress(budget.Limit):
            await attempt.tool.execute_call(attempt.call.arguments, attempt.context())
    if isinstance(step.outcome, ev.ToolFinished):
        return step.outcome.response
    raise Suspended  # the log ends here
