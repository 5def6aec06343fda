"""The calls of a script, as steps. One question covers all the writes that a rehearsal finds.

A rehearsal and its question have the step "N:rehearsal", where N is the call that needs a person.
So they take no number, and a script's steps are the same with or without them.
"""

import asyncio
import contextlib
import dataclasses
import posixpath
import secrets
from collections import Counter, deque
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from ..contracts import events as ev
from ..contracts.messages import ToolCall
from ..contracts.scripts import Call, Rehearse, ScriptStopped
from ..contracts.tools import ToolError, ToolErrorCode, ToolResponse
from ..log.loop_detection import got_earlier_result
from ..log.script_effects import BEGUN, brief, brief_call, effects_of
from ..log.state import Step
from ..stores.codec import as_stored
from ..tools.base import Tool
from ..tools.delegation import Delegation
from . import budget, repeats, waits
from .call_step import CallResult, Handoff, ToolCallStep
from .gates import judge, preview_of
from .loop import together
from .scope import Scope
from .tool_call import call_tool, observe, propose

_READS_AT_ONCE = 16
_MOST_IN_A_QUESTION = 1000  # calls
_SHOWN_WHOLE, _SHOWN_OF_A_TOOL = 12, 5  # calls in a question's preview


class ScriptSteps:
    def __init__(self, outer: ToolCallStep, scope: Scope) -> None:
        self._outer, self._scope = outer, scope
        policies = [agent.spec.policy for agent in scope.agents]
        loops_own = (*getattr(scope.spec.owner, "_loop_tools", ()), outer.tool)
        self.tools: Sequence[Tool] = [
            tool
            for tool in outer.tools.by_name.values()
            if not (tool in loops_own or isinstance(tool, Handoff))
            if not any(policy.bars(tool) for policy in policies)
        ]
        self._approved = deque[ev.ListedCall]()  # the calls of the last question that are left
        self._question = 0  # its seq
        self._remarks: list[str] = []
        self._not_repeated: list[str] = []  # the calls that got an earlier result

    @property
    def is_new(self) -> bool:
        return self._scope.logged_next is None and not self._scope.journal.replaying

    async def begin(self) -> tuple[str, str]:
        journal = self._scope.journal
        value = [datetime.now().astimezone().isoformat(), secrets.token_hex(8)]
        wanted = ev.Recorded(BEGUN, value, step=self._scope.next_key())
        logged = step.opened if (step := journal.look_up(wanted)) else journal.add(wanted)
        assert isinstance(logged, ev.Recorded)
        return logged.value[0], logged.value[1]

    async def make(self, calls: Sequence[Call], rehearse: Rehearse) -> Sequence[ToolResponse]:
        """Make calls of one tool: reads side by side, others in order up to the first failure."""
        try:
            return await self._make(calls, rehearse)
        except budget.Limit as limit:
            raise ScriptStopped(f"The run has reached {limit.reason}.") from None

    async def _make(self, calls: Sequence[Call], rehearse: Rehearse) -> Sequence[ToolResponse]:
        results = list[ToolResponse]()
        reads = len(calls) > 1 and self._only_reads(calls[0])
        at_once = _READS_AT_ONCE if reads else 1
        for start in range(0, len(calls), at_once):
            steps = [self._step(self._scope, call) for call in calls[start : start + at_once]]
            if reads and not any(map(self._needs_a_person, steps)):
                results += await together(map(call_tool, steps))
                continue
            for step in steps:
                results.append(await self._make_one(step, partial(_after, len(results), rehearse)))
            if not (reads or results[-1].ok):
                break
        return results

    def _needs_a_person(self, step: ToolCallStep) -> bool:
        steps = self._scope.state.run.steps
        logged = steps.get(step.key)
        verdict = (
            logged.verdict
            if logged and logged.ended
            else judge(_trial(step), step.scope.state.variables)[0]
        )
        return f"{step.key}:rehearsal" in steps or bool(verdict and verdict.action == "ask")

    def report(self, failed: bool) -> str:
        lines = list(self._remarks)
        if self._not_repeated:
            shown = ", ".join(self._not_repeated[:_SHOWN_WHOLE])
            lines.append(repeats.IN_A_SCRIPT.format(count=len(self._not_repeated), calls=shown))
        if failed:
            lines.append(effects_of(self._scope.key, self._scope.state.run.steps))
        return "\n".join(lines)

    def _step(self, scope: Scope, call: Call) -> ToolCallStep:
        key, wanted, outer = scope.next_key(), ToolCall("", call.tool, call.arguments), self._outer
        return ToolCallStep(scope, key, wanted, outer.tools, for_model=False, script=outer)

    def _only_reads(self, call: Call) -> bool:
        tool = self._outer.tools.by_name[call.tool]
        return tool.risk == "read" and not isinstance(tool, Delegation)

    async def _make_one(self, step: ToolCallStep, rehearse: Rehearse) -> ToolResponse:
        call = step.call
        asked = self._scope.state.run.steps.get(f"{step.key}:rehearsal")
        if asked and asked.question:
            await self._take_answer(step, asked.question)
        step.ask_for_all = partial(self._ask_for_all, step, rehearse)
        response = await call_tool(step)
        action = step.logged.verdict and step.logged.verdict.action
        if self._approved and self._is_next(step):
            self._approved.popleft()
        elif action == "ask" or (action == "allow" and not step.reads_only):
            self._approved.clear()  # the script has left the path that was approved
        if got_earlier_result(step.logged.verdict):
            self._not_repeated.append(brief_call(call.name, call.arguments))
        if response.warning and step.logged.approval:
            self._remarks.append(f"{brief_call(call.name, call.arguments)}: {response.warning}")
        ended = step.logged.ended
        denied = action == "ask" and not (response.ok or step.logged.started)
        if denied or (
            isinstance(ended, ev.ToolFinished) and ended.unknown
        ):  # a script may catch it
            self._remarks.append(f"{brief_call(call.name, call.arguments)}: {response.text}")
        return response

    async def _take_answer(self, step: ToolCallStep, question: ev.HumanAsked) -> None:
        """Wait for the answer, and keep to it, even if today's rules would not ask."""
        propose(step)
        answer = await waits.wait_for_human(self._scope, question)
        if not answer.approved:
            reason = f" Their reason: {answer.text}" if answer.text else ""
            text = f"The user denied its {len(question.calls)} calls.{reason}"
            denial = ToolResponse.error(ToolErrorCode.PERMISSION_DENIED, text)
            await observe(step, CallResult(denial))
            raise ScriptStopped(text)
        self._approved, self._question = deque(question.calls), question.seq
        if answer.text:
            self._remarks.append(f"A person approved the calls, and said: {answer.text}")

    def _is_next(self, step: ToolCallStep) -> bool:
        listed, call = self._approved[0], step.proposal
        return (listed.tool, repr(listed.arguments)) == (call.tool, repr(call.arguments))

    async def _ask_for_all(self, step: ToolCallStep, rehearse: Rehearse) -> int:
        """Return the seq of the question that approves this call, or 0 to ask about it alone."""
        if self._approved and self._is_next(step):
            return self._question
        key = f"{step.key}:rehearsal"
        logged = self._scope.state.run.steps.get(key)
        if logged and logged.question:  # it listed another call than the script now makes
            return 0
        rehearsal, stopped = _Rehearsal(self, self._scope.inner(key)), ""
        try:
            await rehearse(rehearsal.make)
        except ScriptStopped as stop:
            stopped = f"It may ask again after these calls, because {stop}."
        if len(rehearsal.listed) > 1:
            question = _question(rehearsal.listed, stopped, self._outer.call.name, key)
            await waits.wait_for_human(self._scope, question)  # it suspends the run
        return 0


def _trial(step: ToolCallStep) -> ToolCallStep:
    """Return a copy of a step that can be judged, and is never logged."""
    trial = dataclasses.replace(step)
    proposal = as_stored(ev.ToolProposed(step.call.name, step.call.arguments))
    trial.logged = Step(proposal, step.scope.state.variables)
    return trial


async def _after(made: int, rehearse: Rehearse, make: Any) -> None:
    """Rehearse from the middle of a `parallel`, whose first calls are already made."""

    async def make_the_rest(calls: Sequence[Call]) -> Sequence[ToolResponse | None]:
        nonlocal made
        skipped, made = made, 0
        return [*[None] * skipped, *await make(calls[skipped:])]

    await rehearse(make_the_rest)


class _Rehearsal:
    """Makes a script's reads, and lists its other calls without making them."""

    def __init__(self, steps: ScriptSteps, scope: Scope) -> None:
        self._steps, self._scope = steps, scope
        scope.call_lock = asyncio.Lock()  # the call that needs a person holds the outer lock
        self.listed: list[ev.ListedCall] = []
        self._writes: list[ToolCallStep] = []
        self._calls = 0
        self._untrusted = False  # a held-back call would bring in outside content

    async def make(self, calls: Sequence[Call]) -> Sequence[ToolResponse | None]:
        results = list[ToolResponse | None]()
        for call in calls:
            results.append(result := await self._make_one(call))
            if result and not result.ok:
                break
        return results

    async def _make_one(self, call: Call) -> ToolResponse | None:
        scope, step = self._scope, self._steps._step(self._scope, call)
        scope.execution.stop_if_cancelled()
        if isinstance(step.tool, Delegation):
            raise ScriptStopped(f"it then hands a task to {call.tool}")
        if step.tool and step.reads_only and (step.tool.polling or step.tool.lasting):
            # These count as reads, but can stop a job, use up its output or activate a skill.
            raise ScriptStopped(f"it then calls {call.tool}, which cannot be rehearsed")
        if len(self.listed) == _MOST_IN_A_QUESTION:
            raise ScriptStopped(f"a question lists {_MOST_IN_A_QUESTION:,} calls at most")
        self._calls += 1  # the script makes each call itself, and this one may be a read as well
        if not budget.allows_calls(scope, self._calls + 1):
            raise ScriptStopped("it then comes near the run's limit on calls or time")
        trial = _trial(step)
        verdict, refusal = judge(trial, scope.state.variables)
        if not refusal:
            verdict, refusal = repeats.judge(trial, verdict, after_write=bool(self._writes))
        if refusal:
            return refusal
        reads, preview = trial.reads_only, ""
        if not reads or verdict.action == "ask":
            if self.listed and trial.unknown_effect:
                raise ScriptStopped(f"a call of {call.tool} then has an unknown outcome")
            try:
                preview = await preview_of(trial)
            except ToolError:
                raise ScriptStopped(
                    f"a call of {call.tool} cannot work as things are now"
                ) from None
        if reads or (preview and "path" in trial.meaning):  # a diff is made from a read
            for write in self._writes:
                if _could_change(write, trial):
                    raise ScriptStopped(f"{call.tool} then reads what {write.call.name} may change")
        if reads and verdict.action == "allow":
            if trial.tool and trial.tool.outbound and self._untrusted:
                raise ScriptStopped(f"{call.tool} could then send out what they return")
            logged = scope.state.run.steps.get(step.key)
            if logged and (logged.opened.tool, logged.opened.arguments) != (  # type: ignore[attr-defined]
                trial.proposal.tool,
                trial.proposal.arguments,
            ):
                raise ScriptStopped("the rules have changed since it was last rehearsed")
            return await call_tool(step)
        rule = verdict.rule if verdict.action == "ask" else ""
        self.listed.append(ev.ListedCall(call.tool, call.arguments, preview, rule))
        self._writes += [] if reads else [trial]
        self._untrusted |= bool(trial.tool and trial.tool.untrusted)
        return None


def _could_change(write: ToolCallStep, read: ToolCallStep) -> bool:
    """Guess whether a write could change what a read returns.

    A wrong "no" is safe: the script then makes other calls than were listed, and those ask again.
    """
    assert write.tool and read.tool
    zone, wrote, wants = write.tool.zone, write.meaning, read.meaning
    if "execute" in (write.tool.risk, read.tool.risk):
        return True
    if zone and read.tool.zone:
        paths = [posixpath.normpath(str(one.get("path") or ".")) + "/" for one in (wrote, wants)]
        overlap = "./" in paths or paths[0].startswith(paths[1]) or paths[1].startswith(paths[0])
        return zone == read.tool.zone and overlap
    subject = next(iter(wrote.values()), None)
    shared = (
        value == subject
        or value == wrote.get(name)
        or (type(value) is str and value in wrote.values())
        for name, value in read.call.arguments.items()
        if value not in (None, "") and type(value) is not bool
    )
    return not read.call.arguments or any(shared)


def _question(calls: list[ev.ListedCall], stopped: str, tool: str, key: str) -> ev.HumanAsked:
    counts = Counter(call.tool for call in calls)
    kinds = ", ".join(f"{count} of {name}" for name, count in counts.items())
    kinds = f": {kinds}" if len(counts) > 1 else f" of {calls[0].tool}"
    why = "; ".join(dict.fromkeys(call.rule for call in calls if call.rule))
    question = f"Let the script make these {len(calls)} calls{kinds}? ({why})"
    lines, seen = list[str](), Counter[str]()
    for number, call in enumerate(calls, 1):
        seen[call.tool] += 1
        if len(calls) <= _SHOWN_WHOLE or seen[call.tool] <= _SHOWN_OF_A_TOOL:
            lines.append(describe(number, call))
    for name, count in counts.items() if len(calls) > _SHOWN_WHOLE else ():
        if count > _SHOWN_OF_A_TOOL:
            totals = _totals([call.arguments for call in calls if call.tool == name])
            lines.append(f"... and {count - _SHOWN_OF_A_TOOL} more of {name}.{totals}")
    preview = "\n".join([*lines, stopped]).strip()
    return ev.HumanAsked("approval", question, tool, preview=preview, calls=calls, step=key)


def describe(number: int, call: ev.ListedCall) -> str:
    return f"{number}. {brief_call(call.tool, call.arguments)}\n{call.preview}".strip()


def _totals(calls: list[dict[str, Any]]) -> str:
    """Sum up each argument of all the calls, so that a summary hides no odd amount or recipient."""
    text = ""
    for name in dict.fromkeys(name for call in calls for name in call):
        values = [call[name] for call in calls if name in call]
        numbers = [n for n in map(_number, values) if n is not None]
        counts = Counter(map(repr, values))
        if numbers and any(type(value) in (int, float) for value in values):
            least, most, total = (f"{n:f}" for n in (min(numbers), max(numbers), sum(numbers)))
            text += f" Of all, {name} is {least} to {most}, and sums to {total}."
            if others := len(calls) - len(numbers):
                text += f" It is no number, or not given, in {others}."
        elif len(counts) <= _SHOWN_OF_A_TOOL:
            kinds = {repr(value): brief(value) for value in values}
            text += (
                f" Of all, {name} is {', '.join(f'{kinds[k]} in {n}' for k, n in counts.items())}."
            )
        else:
            text += f" Of all, {name} has {len(counts)} different values."
    return text


def _number(value: Any) -> Decimal | None:
    """A tool that takes a number also takes its digits as text."""
    with contextlib.suppress(InvalidOperation):
        if (number := Decimal(str(value))).is_finite() and abs(number.adjusted()) < 400:
            return number
    return None
