"""One tool call, whoever proposes it.

`act` judges the call, gets a person's approval if it needs one, commits "started" and runs the
tool. `observe` shapes the result and commits "finished". A resumed call enters at the top, and the
events that its step already has decide how it goes on.
"""

import asyncio
import contextlib
import contextvars
import copy
import difflib
import json
import secrets
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..context.builder import Prompt
from ..context.compaction import HISTORY, as_history
from ..context.excerpts import excerpt, whole_text
from ..context.tokens import clip, estimate
from ..context.tool_selection import VisibleTools
from ..contracts import events as ev
from ..contracts.messages import Message, ToolCall
from ..contracts.scripts import for_script
from ..contracts.text import REDACTED, as_text, clean
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse
from ..log.journal import Halted, Suspended
from ..log.loop_detection import ALREADY_DONE, WARNING, got_earlier_result
from ..log.script_effects import result_if_cut_short
from ..log.state import State, Step, digest
from ..log.transcript import NOT_RUN
from ..log.variables import (
    BACKGROUND,
    HAS_ARTIFACTS,
    SOURCES_NAMED,
    UNTRUSTED,
    Variables,
    key_of_note,
)
from ..permission.policy import Verdict, strictest
from ..threads import ThreadTracker, call_either, start_task, track_executor_jobs, tracker
from ..tools.base import Tool
from ..tools.delegation import Delegation
from ..tools.results import to_failure, to_plain, to_response
from ..tools.schema import OutputType
from . import abandoned, budget, inbox, repeats, waits
from .model_call import call_model, window_for_results
from .scope import Scope, current_scope

_REPEATED = "repeated in one reply"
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


class Handoff(Tool):
    """A tool whose successful call ends the loop, and lets another agent give the answer."""

    risk = "read"  # handing over does nothing by itself; each call afterwards is judged

    async def take_over(self, scope: Scope, task: str, note: str, output: OutputType | None) -> Any:
        raise NotImplementedError


def runs_in_parallel(tool: Tool | None) -> bool:
    """Whether a call of this tool may run beside other such calls."""
    if isinstance(tool, Delegation):
        return not tool.in_order
    return tool is not None and tool.risk == "read"


class CallResult(NamedTuple):
    response: ToolResponse
    unknown: bool = False  # the call may or may not have taken effect
    settles: str = ""  # the `effect` of an earlier call whose result this really is


@dataclass(eq=False)
class ToolCallStep:
    """A proposed call, with all that is needed to judge and run it."""

    scope: Scope
    key: str
    call: ToolCall
    tools: VisibleTools
    slot: int | None = None  # its place among the calls of the model's latest reply
    offered: Sequence[str] = ()  # the names of the tools in the request that got that reply
    for_model: bool = True  # a model reads the result, so a long one is cut
    window: int | None = None  # the result may take a quarter of these tokens
    # For a script's call that needs a person: returns the seq of a question that approves it, or 0.
    ask_for_all: Callable[[], Awaitable[int]] | None = None
    approved_in: int = 0
    script: "ToolCallStep | None" = None  # the call whose script makes this one

    def __post_init__(self) -> None:
        self.tool = self.tools.by_name.get(self.call.name)

    @property
    def reads_only(self) -> bool:
        """Whether the call changes nothing. A built-in tool may decide that by its arguments."""
        if only_reads := getattr(self.tool, "only_reads", None):
            return bool(only_reads(self.call.arguments))
        return self.tool is not None and self.tool.risk == "read"

    @property
    def repeatable(self) -> bool:
        return self.tool is not None and (self.reads_only or self.tool.idempotent)

    @cached_property
    def logged(self) -> Step:
        """The events of this step so far."""
        return self.scope.state.run.steps[self.key]

    @property
    def proposal(self) -> ev.ToolProposed:
        assert isinstance(self.logged.opened, ev.ToolProposed)
        return self.logged.opened

    @property
    def interrupted(self) -> bool:
        """Whether an unsafe call was started earlier, and has no result."""
        return bool(self.logged.started and self.logged.started.effect)

    @cached_property
    def meaning(self) -> dict[str, Any]:
        """The arguments as the tool will understand them, in its order, however they are spelt."""
        assert self.tool
        meaning = self.tool.meaning_of(self.call.arguments)
        order = self.tool.get_schema().get("properties", ())
        return {**{name: None for name in order if name in meaning}, **meaning}

    @property
    def effect(self) -> str:
        """A digest that is equal for two valid calls that would do the same.

        A built-in tool may list arguments that do not count, such as a command's time limit.
        """
        ignored = getattr(self.tool, "incidental_arguments", ())
        return self._digest({k: v for k, v in self.meaning.items() if k not in ignored})

    def _digest(self, meaning: dict[str, Any]) -> str:
        return digest(json.dumps([self.call.name, meaning], sort_keys=True))

    @property
    def unknown_effect(self) -> str:
        """This call's `effect`, if it or an equal call was started and has no known outcome."""
        if self.logged.started:
            return self.logged.started.effect
        if self.tool and not self.reads_only and (unknown := self.scope.state.unknown_effects):
            with contextlib.suppress(ToolError):  # invalid arguments are equal to nothing
                digests = self.effect, self._digest(self.meaning)  # format 1 counts every argument
                return next((effect for effect in digests if effect in unknown), "")
        return ""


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
    if later := result.response.deferred:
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
        return CallResult(answer.result, settles=step.unknown_effect)
    if answer is not None and not answer.approved:
        reason = f" Their reason: {answer.text}" if answer.text else ""
        denial = f"{'A person' if answer.by else 'The user'} denied this call.{reason}"
        return CallResult(_error(ToolErrorCode.PERMISSION_DENIED, denial), step.interrupted)

    verdict, refusal = judge(step, step.scope.state.variables)
    if answer and answer.arguments and (refusal or step.unknown_effect):
        why = refusal.text if refusal else "An equal call has an unknown outcome."
        step.call = replace(step.call, arguments=step.proposal.arguments)
        question = f"Run {step.call.name}? The changed arguments were refused: {why}"
        await _ask(step, "approval", question, await preview_of(step), again=True)
    _log_verdict(step, verdict)
    if refusal:
        of_a_script = result_if_cut_short(step.key, step.scope.state.run.steps, refusal.text)
        return CallResult(of_a_script or refusal, step.interrupted)
    assert tool
    if answer is None and (handed_over := await _hand_over(step, tool, verdict)):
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
            await _ask_about_unknown_outcome(step, why)
        elif not logged.started:
            verdict, earlier = _guard_repeat(step, verdict)
            if earlier:
                return CallResult(earlier)
            try:
                await _ask_if_needed(step, verdict)
            except ToolError as hopeless:  # the preview shows that the call cannot work
                return CallResult(hopeless.response)
        elif step.interrupted and (found := await _reconcile(step, tool)):
            return CallResult(found)
        await _commit_start(step, tool)
        return await _run(step, tool)


def _background_path(step: ToolCallStep) -> list[str] | None:
    """Say how a session of its own finds the call's tool, if the call is to run in one."""
    tool, scope = step.tool, step.scope
    if not (tool and tool.background and step.for_model) or scope.state.run.started.call:
        return None
    from . import background

    return background.path_to(scope, tool)


async def _hand_over(step: ToolCallStep, tool: Tool, verdict: Verdict) -> ToolResponse | None:
    """Give a background call to a session of its own. Return None for any other call."""
    scope, started, path = step.scope, step.logged.started, _background_path(step)
    if path is None or (not started.background if started else step.unknown_effect):
        return None
    from . import background

    async with scope.call_lock:
        if not step.logged.started:
            latest = scope.state.notes.get(note := BACKGROUND + step.effect)
            if latest and (same := await background.already_under_way(scope.journal, latest)):
                return same
            guarded, earlier = _guard_repeat(step, verdict)
            if earlier:
                return earlier
            if guarded != verdict:
                await _ask_if_needed(step, guarded)
            session = f"{scope.journal.session[:180]}~{secrets.token_hex(6)}"
            scope.note(note, session)
            await _commit_start(step, tool, session)
        started, untrusted = step.logged.started, scope.state.variables.untrusted
        assert started
        call = ev.BackgroundCall(
            scope.journal.session, started.seq, tool.name, step.call.arguments, path, untrusted
        )
        return await background.start(scope, started.background, call, verdict.action == "ask")


async def _is_steered(step: ToolCallStep) -> bool:
    """Whether a new message has come, which the model must read before this call of its starts."""
    if step.slot is None or step.logged.started or not step.scope.state.run.is_agents_own(step.key):
        return False
    return any(entry.kind == "steer" for entry in await step.scope.journal.inbox())


def _log_verdict(step: ToolCallStep, verdict: Verdict) -> None:
    old = step.logged.verdict
    if not old or (old.action, old.rule) != verdict:
        step.scope.journal.add(ev.ToolJudged(*verdict, step=step.key))


def _guard_repeat(step: ToolCallStep, verdict: Verdict) -> tuple[Verdict, ToolResponse | None]:
    """Return the verdict, which asks if the model insists on a repeat, and any earlier result."""
    verdict, earlier = repeats.judge(step, verdict)
    if earlier:
        _log_verdict(step, verdict)
    return verdict, earlier


def judge(step: ToolCallStep, variables: Variables) -> tuple[Verdict, ToolResponse | None]:
    """Return the verdict and, if the call may not run, what the model is told."""
    call, tool, scope = step.call, step.tool, step.scope
    if tool is None:
        return Verdict("deny", "no such tool"), _no_such_tool(step)

    policies = [agent.spec.policy for agent in scope.agents]
    verdict = next(filter(None, (policy.bars(tool) for policy in policies)), None)
    if not verdict and step.slot is not None and tool.name not in step.offered:
        verdict = Verdict("deny", "it was not offered in this request")
    existing = (*step.tools.added, *scope.tools(variables))
    if not verdict and all(other.name != tool.name for other in existing):
        verdict = Verdict("deny", "it has been switched off")
    if not verdict:
        try:
            _validate(step, tool)
        except ToolError as error:
            return Verdict("deny", "invalid arguments"), error.response
        verdict = _policy_verdict(step, variables)
    if verdict.action == "deny":
        message = f"{tool.name} may not run: {verdict.rule}."
        return verdict, _error(ToolErrorCode.PERMISSION_DENIED, message)
    repeated = not step.logged.verdict and scope.usage.repeats.already_warned(step.proposal)
    if repeated and any(requested.name == call.name for requested in scope.requested):
        return Verdict("deny", _REPEATED), _error(ToolErrorCode.INVALID_PARAM, WARNING)
    return verdict, None


def _policy_verdict(step: ToolCallStep, variables: Variables | None = None) -> Verdict:
    assert step.tool
    untrusted = (variables or step.scope.state.variables).untrusted
    return strictest(
        a.spec.policy.judge(step.tool, step.meaning, untrusted) for a in step.scope.agents
    )


def _validate(step: ToolCallStep, tool: Tool) -> None:
    if step.call.fault:
        raise ToolError(ToolErrorCode.INVALID_PARAM, step.call.fault)
    meaning = step.meaning  # raises if the arguments do not fit
    if tool.risk != "read" and REDACTED in str(meaning):
        raise ToolError(
            ToolErrorCode.INVALID_PARAM,
            f"{REDACTED} stands for a key that you are not shown, and would be written as it is.",
            suggestion="Leave the part that holds the key untouched.",
        )


def _no_such_tool(step: ToolCallStep) -> ToolResponse:
    name, known = step.call.name[:100], step.offered or [spec.name for spec in step.tools.specs]
    names = difflib.get_close_matches(name, known, n=30, cutoff=0)
    advice = f"Call one of: {', '.join(names)}." if names else "Answer without tools."
    return _error(ToolErrorCode.NOT_FOUND, f"There is no tool named {name!r}.", suggestion=advice)


async def _commit_start(step: ToolCallStep, tool: Tool, background: str = "") -> None:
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
        if not scope.execution.leaving:  # a worker that is stopping finishes this step first
            scope.execution.stop_if_cancelled()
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
    if old and old.action != verdict.action and not old.rule.startswith((_REPEATED, ALREADY_DONE)):
        was, now = (f"{v.action} ({v.rule})" for v in (old, verdict))
        step.scope.journal.mismatch(step.key, f"the verdict changed from {was} to {now}")
    if isinstance(step.tool, Delegation) and logged.started:
        with contextlib.suppress(budget.Limit):
            await step.tool.execute_call(step.call.arguments, CallContext(step))
    if not logged.ended:
        raise Suspended  # the log ends here


# Unknown outcomes, and questions for a person


async def _late(step: ToolCallStep, wait: float = 0) -> abandoned.Late:
    """Look for a call with the same effect that was abandoned while it ran."""
    started, effect = step.logged.started, step.unknown_effect
    key = effect and (step.scope.state.unknown_effects.get(effect) or (started and started.attempt))
    return await abandoned.look_up(step.scope.journal, key, wait) if key else abandoned.Late()


def _result_of_earlier(step: ToolCallStep, late: ToolResponse) -> CallResult:
    response = late if step.logged.started else replace(late, warning=_LATE)
    return CallResult(response, settles=step.unknown_effect)


async def _ask_if_needed(step: ToolCallStep, verdict: Verdict) -> None:
    if step.unknown_effect:
        await _ask_about_unknown_outcome(step, "An earlier, equal call was cut short or rewound")
    if verdict.action == "ask" and step.ask_for_all:
        step.approved_in = await step.ask_for_all()
    if verdict.action == "ask" and not step.approved_in:
        question = f"Run {step.call.name}? ({verdict.rule})"
        await _ask(step, "approval", question, await preview_of(step))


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
    await _ask_about_unknown_outcome(step, why)
    return None


def unknown_outcome(tool: str, why: str) -> str:
    """Word the question about a call that may already have happened."""
    return (
        f"{tool}: outcome unknown. {why}. Check whether it took effect; approve to run it again, "
        "resolve to give its result, or deny to go on without."
    )


async def _ask_about_unknown_outcome(step: ToolCallStep, why: str) -> None:
    try:
        preview = await preview_of(step)
    except ToolError as error:  # perhaps because the effect did happen
        preview = str(error)
    await _ask(step, "unknown_outcome", unknown_outcome(step.call.name, why), preview)


async def preview_of(step: ToolCallStep) -> str:
    assert step.tool
    context = CallContext(step)
    try:
        preview = await call_either(step.tool.preview_call, step.call.arguments, context)
    except ToolError:
        raise
    except Exception as error:
        preview = f"There is no preview: {error!r}"
    context.log_notes()
    return str(preview)


async def _ask(
    step: ToolCallStep, kind: ev.QuestionKind, question: str, preview: str, again: bool = False
) -> None:
    arguments = step.call.arguments
    asked = ev.HumanAsked(kind, question, step.call.name, arguments, preview, step=step.key)
    if again:
        step.scope.journal.add(asked)
    await waits.wait_for_human(step.scope, asked)


async def ask_ahead(later: Sequence[ToolCallStep]) -> None:
    """While a call waits, ask about the later ones of its reply too. They still run in order."""
    if not later or later[0].scope.journal.replaying:
        return
    scope, gated = later[0].scope, list[ToolCallStep]()
    for step in later:
        if step.key in scope.state.run.steps and (step.logged.question or step.logged.approval):
            continue
        with contextlib.suppress(ToolError):
            if step.tool and not step.call.fault and _policy_verdict(step).action == "ask":
                asks_later = _background_path(step) is not None or repeats.may_repeat(step)
                gated += [] if asks_later else [step]
    if not gated or not budget.allows_calls(scope, len(later)):
        return
    for step in later[: later.index(gated[-1]) + 1]:
        propose(step)
        verdict, _ = judge(step, scope.state.variables)
        if verdict.action == "ask" and step in gated:
            # A preview may fail only because an earlier call has not run. That call is asked later.
            with contextlib.suppress(ToolError, Suspended):
                _log_verdict(step, verdict)
                await _ask_if_needed(step, verdict)


# Observe


async def observe(step: ToolCallStep, result: CallResult) -> ToolResponse:
    """Log a call's result. That puts it in the conversation, after the reply that asked for it."""
    if isinstance(step.logged.ended, ev.ToolFinished):
        return step.logged.ended.response
    return await step.scope.execution.in_flight(_finish(step, result))


async def _finish(step: ToolCallStep, result: CallResult) -> ToolResponse:
    scope, tool, artifact, (response, unknown, settles) = step.scope, step.tool, "", result
    if unknown:
        info = {**(response.error_info or {}), **_CHECK_FIRST}
        response = replace(response, text=f"{response.text} {_UNKNOWN}", error_info=info)
    if tool and tool.untrusted and (step.logged.started or settles):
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
    event = ev.ToolFinished(response, artifact, unknown, polling, settles, step=step.key)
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


class CallContext:
    """The `ToolContext` of one call. The steps that the tool takes are numbered inside the call."""

    def __init__(self, step: ToolCallStep) -> None:
        self._step, self.scope = step, step.scope.inner(step.key)
        if not isinstance(step.tool, Delegation):
            self.scope.call_lock = asyncio.Lock()  # this call may hold the outer lock
        call = self.scope.state.run.started.call
        self.session = call.session if call else step.scope.journal.session
        self._noted: dict[str, Any] = {}  # logged with the result, since tools run on other threads

    @property
    def idempotency_key(self) -> str:
        started = self._step.logged.started
        return started.idempotency_key if started else ""

    @property
    def metadata(self) -> Mapping[str, Any]:
        return copy.deepcopy(self.scope.state.metadata)

    @property
    def deps(self) -> Any:
        return self.scope.deps

    def note(self, key: str, value: Any) -> None:
        self._noted[key_of_note(key)] = to_plain(value)

    def noted(self, key: str) -> Any:
        notes, stored = self.scope.state.notes, key_of_note(key)
        if stored in self._noted:
            return self._noted[stored]
        return notes.get(stored, notes.get(key))  # the first release used the key as it was

    def artifact(self, name: str) -> str | None:
        caller = self._step.scope
        if not name.startswith(HISTORY):
            return caller.journal.store.get_artifact(self.session, name)
        replaced = bool(caller.last_prompt and caller.last_prompt.replaces)
        transcript = caller.state.transcript(caller.key, replaced)
        end = max(transcript.first_result - 1, 0)  # or a search would find its own call
        if transcript.omitted:
            log = caller.journal.store.read(self.session)
            transcript = State().fold(log, self.session).transcript(caller.key, replaced)
        return as_history(transcript.messages[:end], name)

    async def ask(self, prompt: str) -> str:
        question = Prompt(self.scope.spec.model, [Message("user", prompt)], replaces=True)
        return (await call_model(self.scope, question, extra_turns=1)).content

    # For the runtime's own tools.

    def script_steps(self) -> Any:
        return self.scope.execution.script_steps(self._step, self.scope)

    def notify(self, text: str, *, key: str) -> None:
        journal = self.scope.journal
        inbox.notify(journal.store, journal.session, journal.state, text, key)

    @property
    def variables(self) -> Variables:
        return self.scope.state.variables

    def set_variable(self, key: str, value: Any) -> None:
        self._noted[key] = value

    def fits(self, text: str) -> bool:
        """Whether a result with this text, and one more line, would reach the model whole."""
        window = self._step.window
        return not window or len(text) <= 400 or estimate(text) + 50 <= window // 4

    def log_notes(self) -> None:
        for key, value in self._noted.items():
            self._step.scope.note(key, value)
