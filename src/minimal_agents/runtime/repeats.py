"""The guard against repeated effects, for models that send a call again after it has succeeded.

The first repeat gets the earlier result. If the model has read that and insists, a person is asked.
"""

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.tools import ToolResponse
from ..log.loop_detection import ALREADY_DONE, Success
from ..permission.policy import Verdict
from .call_step import ToolCallStep

_TOLD = (
    "This call has already succeeded, so it was not run again. This is its earlier result. "
    "Do not send it again unless the user wants it done twice."
)
IN_A_SCRIPT = (
    "Calls that had already succeeded were not run again, and returned their earlier results "
    "({count:,} in all): {calls}. Do not send them again unless the user wants them done twice."
)
_INSISTS = "the same call has already succeeded, and this would repeat it"


def judge(
    step: ToolCallStep, verdict: Verdict, after_write: bool = False
) -> tuple[Verdict, ToolResponse | None]:
    """Return the verdict on a call that the policy does not deny, and any result to use instead.

    `after_write` is for a rehearsal, whose writes are not in the log.
    """
    if not (earlier := _earlier(step, after_write)):
        return verdict, None
    finished = earlier.finished
    turn = (step.script.key, 0) if step.script else (step.scope.key, step.scope.usage.turns)
    # A script needs the whole result, and the log has only an excerpt of a long one.
    if earlier.told_in not in (None, turn) or (step.script and finished.artifact):
        also = f"; {verdict.rule}" if verdict.action == "ask" else ""
        return Verdict("ask", _INSISTS + also), None
    return Verdict("deny", ALREADY_DONE + finished.step), replace(finished.response, warning=_TOLD)


def may_repeat(step: ToolCallStep) -> bool:
    """Whether the guard may stop this call, once those before it in its reply have run."""
    before = ((call.name, call.arguments) for call in step.scope.requested[: step.slot])
    return is_guarded(step) and (
        (step.call.name, step.call.arguments) in before
        or step.effect in step.scope.state.run.successes.by_effect
    )


def is_guarded(step: ToolCallStep) -> bool:
    """Whether this is an unsafe call of the model's, and the guard is on for that model."""
    if step.tool is None or step.repeatable or step.tool.polling:
        return False
    own = step.script or step
    scope = own.scope
    if not (own.for_model and any(call.name == own.call.name for call in scope.requested)):
        return False
    if chosen := {agent.spec.guard_effects for agent in scope.agents} - {None}:
        return any(chosen)  # a sub-agent cannot loosen what the agent above it has set
    model = scope.last_prompt.model if scope.last_prompt else scope.spec.model
    return scope.usage.calling != "native" or getattr(model, "self_hosted", False)


def _earlier(step: ToolCallStep, after_write: bool) -> Success | None:
    """Return the success that this call would repeat, if there is one."""
    successes, tool = step.scope.state.run.successes, step.tool
    if not (tool and successes.by_effect and is_guarded(step)) or step.unknown_effect:
        return None
    if not (earlier := successes.by_effect.get(step.effect)):
        return None
    made_in = ev.parent_of(earlier.finished.step)
    if step.script and step.script.key == made_in:
        return None  # a loop in one script means what it says
    if tool.risk not in (None, "execute") and tool.zone != "files":
        return earlier
    # What these tools do depends on other writes, so test, edit, test is no repeat.
    unchanged = successes.last_write == earlier.finished.step or (
        ev.parent_of(successes.last_write) == made_in and _tries_again(step, made_in)
    )
    return earlier if unchanged and not after_write else None


def _tries_again(step: ToolCallStep, key: str) -> bool:
    """Whether this call's script is the script of step `key` again, or corrects its failure."""
    other = step.scope.state.run.steps.get(key)
    if not (step.script and other and isinstance(other.opened, ev.ToolProposed)):
        return False
    failed = isinstance(other.ended, ev.ToolFinished) and not other.ended.response.ok
    return failed or other.opened.arguments == step.script.proposal.arguments
