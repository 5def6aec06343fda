"""The second gate: whether a call may run. Resolve, check the menu, validate, ask the policies."""

import difflib

from ..contracts.text import REDACTED
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse
from ..log.loop_detection import WARNING
from ..permission.policy import Verdict, strictest
from ..tools.base import Tool
from .attempt import UNTRUSTED, Attempt
from .menu import Menu, still_exists

REPEATED = "repeated in one reply"


def judge(attempt: Attempt) -> tuple[Verdict, ToolResponse | None]:
    """The verdict and, if nothing may run, what the model is told."""
    call, tool, scope = attempt.call, attempt.tool, attempt.scope
    if tool is None:
        return Verdict("deny", "no such tool"), _no_such_tool(call.name, attempt.menu)

    policies = [agent.kit.policy for agent in scope.agents]
    verdict = next(filter(None, (policy.bars(tool) for policy in policies)), None)
    if not verdict and attempt.proposal.slot is not None and tool.name not in attempt.menu.offered:
        verdict = Verdict("deny", "it was not offered in this request")
    if not verdict and not still_exists(scope, attempt.menu, tool):
        verdict = Verdict("deny", "it has been switched off")
    if not verdict:
        try:
            _validate(attempt, tool)
        except ToolError as error:
            return Verdict("deny", "invalid arguments"), error.response
        notes = attempt.step.notes if scope.journal.strict else scope.state.notes
        untrusted = notes.get(UNTRUSTED, ())
        verdict = strictest(policy.judge(tool, attempt.meaning, untrusted) for policy in policies)
    if verdict.action == "deny":
        message = f"{tool.name} may not run: {verdict.rule}."
        return verdict, ToolResponse.error(ToolErrorCode.PERMISSION_DENIED, message)
    from_model = attempt.proposal.slot is not None or any(
        c.name == call.name for c in scope.offered_calls
    )
    if (
        from_model
        and not attempt.step.verdict
        and scope.tally.repeats.already_warned(attempt.proposal)
    ):
        return Verdict("deny", REPEATED), ToolResponse.error(ToolErrorCode.INVALID_PARAM, WARNING)
    return verdict, None


def _validate(attempt: Attempt, tool: Tool) -> None:
    call = attempt.call
    if call.fault:
        raise ToolError(ToolErrorCode.INVALID_PARAM, call.fault)
    meaning = attempt.meaning  # raises if the arguments do not fit
    if tool.risk != "read" and REDACTED in str(meaning):
        raise ToolError(
            ToolErrorCode.INVALID_PARAM,
            f"{REDACTED} stands for a key that you are not shown, and would be written as it is.",
            suggestion="Leave the part that holds the key untouched.",
        )


def _no_such_tool(name: str, menu: Menu) -> ToolResponse:
    names = difflib.get_close_matches(
        name[:100], menu.offered or [s.name for s in menu.specs], n=30, cutoff=0
    )
    advice = f"Call one of: {', '.join(names)}." if names else "Answer without tools."
    message = f"There is no tool named {name[:100]!r}."
    return ToolResponse.error(ToolErrorCode.NOT_FOUND, message, suggestion=advice)
