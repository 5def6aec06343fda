"""The checks before a tool runs: its arguments, the policies, and the questions for a person."""

import difflib

from ..contracts import events as ev
from ..contracts.text import REDACTED
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse
from ..log.loop_detection import WARNING
from ..log.variables import Variables
from ..permission.policy import Verdict, strictest
from ..threads import call_either
from ..tools.base import Tool
from . import guesses, repeats, waits
from .call_context import CallContext
from .call_step import ToolCallStep

REPEATED = "repeated in one reply"
_error = ToolResponse.error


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
        verdict = policy_verdict(step, variables)
    if verdict.action == "deny":
        message = f"{tool.name} may not run: {verdict.rule}."
        return verdict, _error(ToolErrorCode.PERMISSION_DENIED, message)
    repeated = not step.logged.verdict and scope.usage.repeats.already_warned(step.proposal)
    if repeated and any(requested.name == call.name for requested in scope.requested):
        return Verdict("deny", REPEATED), _error(ToolErrorCode.INVALID_PARAM, WARNING)
    return verdict, None


def policy_verdict(step: ToolCallStep, variables: Variables | None = None) -> Verdict:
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


def log_verdict(step: ToolCallStep, verdict: Verdict) -> None:
    old = step.logged.verdict
    if not old or (old.action, old.rule) != verdict:
        step.scope.journal.add(ev.ToolJudged(*verdict, step=step.key))


def guard_effect(step: ToolCallStep, verdict: Verdict) -> tuple[Verdict, ToolResponse | None]:
    """Return the verdict, and what the model is told if its call is a repeat or a guess."""
    guarded, told = repeats.judge(step, verdict)
    if guarded == verdict:
        guarded, told = guesses.judge(step, verdict)
    if told:
        log_verdict(step, guarded)
    return guarded, told


# Questions for a person


async def ask_if_needed(step: ToolCallStep, verdict: Verdict) -> None:
    if step.unknown_effect:
        await ask_about_unknown_outcome(step, "An earlier, equal call was cut short or rewound")
    if verdict.action == "ask" and step.ask_for_all:
        step.approved_in = await step.ask_for_all()
    if verdict.action == "ask" and not step.approved_in:
        question = f"Run {step.call.name}? ({verdict.rule})"
        await ask(step, "approval", question, await preview_of(step))


def unknown_outcome(tool: str, why: str) -> str:
    """Word the question about a call that may already have happened."""
    return (
        f"{tool}: outcome unknown. {why}. Check whether it took effect; approve to run it again, "
        "resolve to give its result, or deny to go on without."
    )


async def ask_about_unknown_outcome(step: ToolCallStep, why: str) -> None:
    try:
        preview = await preview_of(step)
    except ToolError as error:  # perhaps because the effect did happen
        preview = str(error)
    await ask(step, "unknown_outcome", unknown_outcome(step.call.name, why), preview)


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


async def ask(
    step: ToolCallStep, kind: ev.QuestionKind, question: str, preview: str, again: bool = False
) -> None:
    arguments = step.call.arguments
    asked = ev.HumanAsked(kind, question, step.call.name, arguments, preview, step=step.key)
    if again:
        step.scope.journal.add(asked)
    await waits.wait_for_human(step.scope, asked)
