"""One tool call, whoever proposes it.

`act` judges the call, gets a person's approval if it needs one, commits "started" and runs the
tool. `observe` shapes the result and commits "finished". A resumed call enters at the top, and the
events that its step already has decide how it goes on. The judging and the questions are in
`gates.py`.
"""

import asyncio
import contextlib
import contextvars
import secrets
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from ..context.excerpts import excerpt, whole_text
from ..context.tokens import clip
from ..contracts import events as ev
from ..contracts.scripts import for_script
from ..contracts.text import as_text, clean
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse, deferred_by
from ..log.journal import Halted, Suspended
from ..log.loop_detection import ALREADY_DONE, WARNING, got_earlier_result
from ..log.script_effects import result_if_cut_short
from ..log.state import digest
from ..log.transcript import NOT_RUN
from ..log.variables import (
    HAS_ARTIFACTS,
    SOURCES_NAMED,
    UNTRUSTED,
)
from ..threads import ThreadTracker, start_task, track_executor_jobs, tracker
from ..tools.base import Tool
from ..tools.delegation import Delegation
from ..tools.results import to_failure, to_response
from . import abandoned, background, budget, guesses, inbox, repeats, waits
from .call_context import CallContext
from .call_step import CallResult, ToolCallStep
from .gates import (
    REPEATED,
    ask,
    ask_about_unknown_outcome,
    ask_if_needed,
    guard_effect,
    judge,
    log_verdict,
    policy_verdict,
    preview_of,
)
from .model_call import window_for_results
from .scope import current_scope

_CLEANUP_SECONDS = 2  # for a cancelled tool to end its processes; after that it is abandoned
_LATE_SECONDS = 5  # to wait on resume for an abandoned call, before a person is asked
_SHORTEST_EXCERPT = 600  # characters, however small the window
_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_LATE = "An earlier, equal call finished late. This is its result; it was not run again."
STEERED = ToolResponse.error(
    ToolErrorCode.EXECUTION_ERROR,
    "This call was not run, because the user has just sent a new message.",
    suggestion="Read that message, and call it again only if it is still wanted.",
)
_error = ToolResponse.error
_CHECK_FIRST = {"retryable": False, "suggestion": "Check whether it took effect before you go on."}


async def call_tool(step: ToolCallStep) -> ToolResponse:
    """Make one tool call as a step, outside the loop."""
    return await observe(step, await act(step))


# Act


async def act(step: ToolCallStep) -> CallResult:
    """Return the logged result if there is one. Otherwise pass the gates and run the tool."""
    scope = step.scope
    propose(step)
    if approval := step.logged.approval:
        step.call = replace(step.call, arguments=step.call.arguments | approval.arguments)
    if scope.journal.replaying:
        await _replay(step)
    if isinstance(step.logged.ended, ev.ToolFinished):
        return CallResult(step.logged.ended.response)
    if step.logged.wait:
        return await _deferred_result(step, step.logged.wait)
    result = await scope.execution.in_flight(_gate_and_run(step))
    if later := deferred_by(result.response):
        wait = ev.WaitStarted(later.signal, waits.deadline(later.timeout), step=step.key)
        return await _deferred_result(step, wait)
    return result


def propose(step: ToolCallStep) -> None:
    scope, call = step.scope, step.call
    proposal = ev.ToolProposed(
        call.name, call.arguments, step.slot, "model" if step.for_model else "code", step=step.key
    )
    if logged := scope.journal.look_up(proposal):
        budget.raise_if_logged(scope, logged)
    else:
        budget.check_tool_call(scope, step.key)
        scope.journal.add(proposal)


async def _deferred_result(step: ToolCallStep, wait: ev.WaitStarted) -> CallResult:
    if (ended := await waits.wait(step.scope, wait)).key:
        return CallResult(to_response(ended.value))
    message = f"{step.call.name} has done its part, but its result did not come in time."
    return CallResult(_error(ToolErrorCode.TIMEOUT, message, suggestion="Tell the user."))


async def _gate_and_run(step: ToolCallStep) -> CallResult:
    logged, tool, answer = step.logged, step.tool, step.logged.answer
    if step.scope.journal.may_have_mail and await _is_steered(step):
        return CallResult(STEERED)
    if logged.question and answer is None:
        if logged.question.kind == "unknown_outcome" and (late := (await _late(step)).response):
            return _result_of_earlier(step, late)
        raise Suspended  # only a person can answer, even if today's policy would not ask
    step.window = await window_for_results(step.scope, step.key)
    if answer is not None and answer.result:
        return CallResult(answer.result, resolved_effect=step.unknown_effect)
    if answer is not None and not answer.approved:
        reason = f" Their reason: {answer.text}" if answer.text else ""
        denial = f"{'A person' if answer.by else 'The user'} denied this call.{reason}"
        return CallResult(_error(ToolErrorCode.PERMISSION_DENIED, denial), step.interrupted)

    verdict, refusal = judge(step, step.scope.state.variables)
    if answer and answer.arguments and (refusal or step.unknown_effect):
        why = refusal.text if refusal else "An equal call has an unknown outcome."
        step.call = replace(step.call, arguments=step.proposal.arguments)
        question = f"Run {step.call.name}? The changed arguments were refused: {why}"
        await ask(step, "approval", question, await preview_of(step), again=True)
    log_verdict(step, verdict)
    if refusal:
        of_a_script = result_if_cut_short(step.key, step.scope.state.run.steps, refusal.text)
        return CallResult(of_a_script or refusal, step.interrupted)
    assert tool
    if answer is None and (handed_over := await background.hand_over(step, verdict, _commit_start)):
        return CallResult(handed_over)

    needs_no_lock = tool.risk == "read" or isinstance(tool, Delegation)
    async with contextlib.nullcontext() if needs_no_lock else step.scope.call_lock:
        running, late = await _late(step, _LATE_SECONDS if logged.started or answer else 0)
        if late and (late.ok or answer is None):
            return _result_of_earlier(step, late)
        if list(abandoned.running.values()).count(tool.name) >= abandoned.MOST_FOR_A_TOOL:
            message = (
                f"{tool.name} was not run: {abandoned.MOST_FOR_A_TOOL} earlier calls of it are "
                "still running after a time-out or a cancel. Try again once they have ended."
            )
            return CallResult(_error(ToolErrorCode.EXECUTION_ERROR, message), step.interrupted)
        if answer is not None:
            pass  # a person has approved exactly this call
        elif running:
            why = "It is still running in the background, and a resume uses its result once it ends"
            await ask_about_unknown_outcome(step, why)
        elif not logged.started:
            verdict, earlier = guard_effect(step, verdict)
            if earlier:
                return CallResult(earlier)
            try:
                await ask_if_needed(step, verdict)
            except ToolError as hopeless:  # the preview shows that the call cannot work
                return CallResult(hopeless.response)
        elif step.interrupted and (found := await _reconcile(step, tool)):
            return CallResult(found, reconciled=True)
        await _commit_start(step)
        return await _run(step, tool)


async def _is_steered(step: ToolCallStep) -> bool:
    """Whether a new message has come, which the model must read before this call of its starts."""
    if step.slot is None or step.logged.started or not step.scope.state.run.is_agents_own(step.key):
        return False
    return any(entry.kind == "steer" for entry in await step.scope.journal.inbox())


async def _commit_start(step: ToolCallStep, background: str = "") -> None:
    scope, earlier = step.scope, step.logged.started
    scope.execution.stop_if_cancelled()
    key = earlier.idempotency_key if earlier else secrets.token_hex(16)
    effect = "" if step.repeatable else step.effect
    was_unknown = effect in scope.state.unknown_effects
    scope.journal.add(
        ev.ToolStarted(key, effect, step.reads_only, background, step.approved_in, step=step.key)
    )
    if step.repeatable:
        return await scope.journal.commit()
    try:
        await scope.journal.commit_durably()
        if scope.journal.has_mail and inbox.is_cancelled(scope.state, await scope.journal.inbox()):
            scope.execution.cancelled, scope.execution.leaving = True, False
        scope.execution.stop_step_if_cancelled()
    except asyncio.CancelledError:
        await observe(step, CallResult(NOT_RUN, was_unknown))
        raise


async def _run(step: ToolCallStep, tool: Tool) -> CallResult:
    """Run the tool's own code under its time limit."""
    execution, context, seconds = step.scope.execution, CallContext(step), tool.timeout
    started, threads = step.logged.started, ThreadTracker(tool)
    assert started
    if not isinstance(tool, Delegation):  # a sub-agent checks the time itself, at each step
        seconds = budget.seconds_left(step.scope, seconds)
    track_executor_jobs(execution.loop)
    inside = contextvars.copy_context()
    inside.run(current_scope.set, context.scope)
    inside.run(tracker.set, threads)
    inside.run(for_script.set, step.script is not None)
    work = execution.call_tool(step.key, tool, step.call.arguments, context)
    task = start_task(work, inside)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        context.scope.halt = Halted()  # a thread that is left running takes no more steps
        context.scope.returned = in_time = task.done()
        if not in_time:
            await abandoned.abandon(step.scope.journal, started, task, threads)
            await asyncio.wait([task], timeout=_CLEANUP_SECONDS)

    if not in_time:  # a thread cannot be killed, so the call may still take effect
        message = f"{tool.name} did not finish within {seconds:.3g} seconds."
        late = _error(ToolErrorCode.TIMEOUT, message, retryable=True)
        return CallResult(late, not step.repeatable)
    try:
        response = task.result()
        cut_off = bool(response.error_info and response.error_info.get("cut_off"))
    except asyncio.CancelledError as error:
        execution.stop_if_cancelled()
        response, cut_off = to_failure(error), True  # something that it awaited was cancelled
    except budget.Limit as limit:
        message = f"{tool.name} was stopped at {limit.reason}."
        response, cut_off = _error(ToolErrorCode.EXECUTION_ERROR, message), True
    context.log_notes()
    return CallResult(response, cut_off and not step.repeatable)


async def _replay(step: ToolCallStep) -> None:
    """Judge the call again and follow a sub-agent's steps, but cause no effect."""
    logged, (verdict, _) = step.logged, judge(step, step.logged.variables)
    old = logged.verdict
    by_guards = REPEATED, ALREADY_DONE, guesses.GUESSED  # these follow from the log, not a policy
    if old and old.action != verdict.action and not old.rule.startswith(by_guards):
        was, now = (f"{v.action} ({v.rule})" for v in (old, verdict))
        step.scope.journal.mismatch(step.key, f"the verdict changed from {was} to {now}")
    if isinstance(step.tool, Delegation) and logged.started:
        with contextlib.suppress(budget.Limit):
            await step.tool.execute_call(step.call.arguments, CallContext(step))
    if not logged.ended:
        raise Suspended  # the log ends here


# Unknown outcomes


async def _late(step: ToolCallStep, wait: float = 0) -> abandoned.Late:
    """Look for a call with the same effect that was abandoned while it ran."""
    started, effect = step.logged.started, step.unknown_effect
    key = effect and (step.scope.state.unknown_effects.get(effect) or (started and started.attempt))
    return await abandoned.look_up(step.scope.journal, key, wait) if key else abandoned.Late()


def _result_of_earlier(step: ToolCallStep, late: ToolResponse) -> CallResult:
    response = late if step.logged.started else replace(late, warning=_LATE)
    return CallResult(response, resolved_effect=step.unknown_effect)


async def _reconcile(step: ToolCallStep, tool: Tool) -> ToolResponse | None:
    """Return an interrupted call's result, or None if it had no effect. If unsure, ask a person."""
    if (may_go_on := getattr(tool, "may_go_on", None)) and may_go_on(CallContext(step)):
        return None  # the tool logs its own progress, and will repeat none of it
    why = "It was started, and the run stopped before it finished"
    if f"{step.key}.1" in step.scope.state.run.steps:
        why = (
            "It paused or stopped among steps of its own. Those that finished are not repeated, "
            "but its other code would run again (an agent's as_tool() has no such code)"
        )
    if tool.reconcile:
        try:
            async with asyncio.timeout(tool.timeout):
                context = CallContext(step)
                found = await tool.reconcile_call(step.call.arguments, context)
            context.log_notes()
            return found
        except Exception as error:
            why += f", and its reconcile function failed ({error!r})"
    await ask_about_unknown_outcome(step, why)
    return None


# Approvals for the rest of a reply


async def ask_ahead(later: Sequence[ToolCallStep]) -> None:
    """While a call waits, ask about the later ones of its reply too. They still run in order."""
    if not later or later[0].scope.journal.replaying:
        return
    scope, gated = later[0].scope, list[ToolCallStep]()
    for step in later:
        if step.key in scope.state.run.steps and (step.logged.question or step.logged.approval):
            continue
        with contextlib.suppress(ToolError):
            if step.tool and not step.call.fault and policy_verdict(step).action == "ask":
                asks_later = (
                    background.path_to(step) is not None
                    or repeats.may_repeat(step)
                    or guesses.may_stop(step)
                )
                gated += [] if asks_later else [step]
    if not gated or not budget.allows_calls(scope, len(later)):
        return
    for step in later[: later.index(gated[-1]) + 1]:
        propose(step)
        verdict, _ = judge(step, scope.state.variables)
        if verdict.action == "ask" and step in gated:
            # A preview may fail only because an earlier call has not run. That call is asked later.
            with contextlib.suppress(ToolError, Suspended):
                log_verdict(step, verdict)
                await ask_if_needed(step, verdict)


# Observe


async def observe(step: ToolCallStep, result: CallResult) -> ToolResponse:
    """Log a call's result. That puts it in the conversation, after the reply that asked for it."""
    if isinstance(step.logged.ended, ev.ToolFinished):
        return step.logged.ended.response
    return await step.scope.execution.in_flight(_finish(step, result))


async def _finish(step: ToolCallStep, result: CallResult) -> ToolResponse:
    scope, tool, artifact = step.scope, step.tool, ""
    response, unknown, resolved_effect, reconciled = result
    if unknown:
        info = {**(response.error_info or {}), **_CHECK_FIRST}
        response = replace(response, text=f"{response.text} {_UNKNOWN}", error_info=info)
    if tool and tool.untrusted and (step.logged.started or resolved_effect):
        _mark_untrusted(step)
    if step.for_model:
        response, artifact = _cut(step, response)
        told = got_earlier_result(step.logged.verdict)
        if not told and scope.usage.repeats.is_repeat(step.proposal, response):
            response = replace(response, warning=WARNING)
    approval = step.logged.approval if step.logged.started else None
    if approval and (approval.arguments or approval.text):
        changed = f" They changed these arguments: {as_text(approval.arguments)}."
        said = changed * bool(approval.arguments) + f" They said: {approval.text}" * bool(
            approval.text
        )
        response = replace(response, warning=f"A person approved this call.{said}")
    polling = bool(tool and tool.polling)
    event = ev.ToolFinished(
        response, artifact, unknown, polling, resolved_effect, reconciled, step=step.key
    )
    event = scope.journal.add(event)
    await scope.journal.commit()
    return event.response


def _mark_untrusted(step: ToolCallStep) -> None:
    """Log that outside content has come in. From now on, a call that can send data out asks."""
    first = str(next(iter(step.call.arguments.values()), ""))
    source, sources = f"{step.call.name}({first[:100]})", step.scope.state.variables.untrusted
    if source not in sources:
        step.scope.note(UNTRUSTED, [*sources, source][-SOURCES_NAMED:])


def _cut(step: ToolCallStep, response: ToolResponse) -> tuple[ToolResponse, str]:
    """Cut a long result, and store the whole of it. Return it with the artifact's name."""
    journal, most = step.scope.journal, (step.tool or Tool).max_output
    message, window = response.to_message(), step.window
    whole_or_nothing = most == sys.maxsize or (step.tool and step.tool.lasting)
    if window and len(message) > window // 4 and not whole_or_nothing:
        most = min(most, max(len(clip(message, window // 4)), _SHORTEST_EXCERPT))
    if len(message) <= most:
        return response, ""
    whole = clean(whole_text(response))
    artifact = f"result-{digest(whole)[:10]}"
    journal.add_artifact(artifact, whole)
    step.scope.note(HAS_ARTIFACTS, True)
    return excerpt(response, whole, artifact, most), artifact
