"""The agent loop: prepare, guard, infer, decide, act, observe.

The loop does not know whether it is running for the first time. On resume each finished step
returns its logged result at once, and the first unfinished one really runs.
"""

import asyncio
import json
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..context.builder import Prompt
from ..context.tool_selection import VisibleTools
from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import NOTICE, LLMResponse, Message, ToolCall
from ..contracts.model import Retrying
from ..contracts.tools import ToolResponse
from ..log.journal import Suspended
from ..tools.base import Tool
from ..tools.schema import Accepted, OutputType
from . import checks
from .budget import Limit
from .call_step import Handoff, ToolCallStep, runs_in_parallel
from .model_call import guard, infer
from .scope import Concluded, Scope
from .tool_call import act, ask_ahead, observe

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class LoopOptions:
    """What stays the same from one turn of a loop to the next."""

    instructions: str = ""  # joins the agent's system prompt
    tools: Sequence[Tool] | None = None  # offered before the agent's own; None offers no tool
    until: str = ""  # the tool whose result is the answer
    output: OutputType | None = None
    model_options: Mapping[str, Any] = field(default_factory=dict)
    max_repairs: int = 2  # of unusable replies in a row


async def loop(scope: Scope, task: str, options: LoopOptions) -> Any:
    """Ask the model and run the tools that it calls, until it answers."""

    async def use_tool(step: ToolCallStep) -> ToolResponse:
        result = await act(step)  # pass the gates, and run the tool
        return await observe(step, result)  # the result joins the conversation

    text = task if options.tools is None else scope.with_memories(task)
    new_messages, repairs = [Message("user", text)], options.max_repairs
    while True:
        key = scope.next_key()
        if options.tools is not None and (scope.journal.may_have_mail or scope.state.run.steers):
            await _take_steering(scope, key)
        if taken := scope.state.run.steers.get(key):
            new_messages = scope.state.run.in_order(new_messages, taken)
        prompt, tools = prepare(scope, key, task, new_messages, options)
        guard(scope, key, prompt)  # stop if a budget is spent
        reply = await infer(scope, key, prompt)  # the reply joins the conversation
        logged = scope.state.run.steps[key].decision
        decision = decide(reply, repairs, options.output, "max_tokens" in prompt.options, logged)
        if not logged:
            _log_decision(scope, key, decision)

        if isinstance(decision, CallTools):
            options = _without_forced_call(options, prompt)
            groups = _in_groups(scope, key, decision.calls, tools, options.until)
            for number, steps in enumerate(groups, 1):
                try:
                    results = await together(map(use_tool, steps))
                except Suspended:
                    await ask_ahead([step for group in groups[number:] for step in group])
                    raise
                last = steps[-1]
                if isinstance(last.tool, Handoff) and results[-1].ok:
                    note = str(last.call.arguments.get("note") or "")
                    return await last.tool.take_over(scope, task, note, options.output)
                if options.until and last.call.name == options.until and results[-1].ok:
                    decision = _conclude(results[-1].text, repairs, options.output, logged)
                    if options.output and options.output.runs_own_code and logged not in _VERDICTS:
                        _log_decision(scope, key, decision)

        match decision:
            case Finish(Accepted() as answer):
                scope.execution.accepted[id(answer.value)] = answer
                scope.last_answer = answer.value
                return answer.value
            case Finish(plain):
                scope.last_answer = plain
                return plain
            case Fail(reason):
                raise ModelError(reason, "unusable")
            case Repair(message):
                if options.output and scope.answers and not (logged or scope.holds_text):
                    scope.journal.notify(Retrying("The answer did not fit its type.", step=key))
                if options.output and isinstance(asked := scope.logged_next, ev.ModelAsked):
                    message = asked.added[-1].content if asked.added else message  # as it was sent
                new_messages, repairs = [Message("user", message)], repairs - 1
            case CallTools():
                new_messages, repairs = [], options.max_repairs


# Prepare


def prepare(
    scope: Scope, key: str, task: str, new_messages: list[Message], options: LoopOptions
) -> tuple[Prompt, VisibleTools]:
    """Choose the system prompt and the tools that the model sees this turn."""
    spec, output, first = scope.spec, options.output, options.tools
    tools = VisibleTools() if first is None else scope.visible_tools(key, first, task)
    parts = [
        spec.system,
        *tools.usage_notes,
        scope.input.rules,
        scope.guidance,
        options.instructions,
    ]
    if output:
        schema = json.dumps(output.schema, ensure_ascii=False)
        parts.append(f"Give your final answer as JSON alone, matching this schema: {schema}")
    prompt = Prompt(
        spec.model,
        new_messages,
        system="\n\n".join(filter(None, parts)),
        tools=tools.specs,
        options={**spec.model_options, **options.model_options},
        schema=output.schema if output and not tools.specs else None,
        task=task,
        may_add_tools=first is not None,
    )
    return prompt, tools


async def _take_steering(scope: Scope, key: str) -> None:
    """Move the messages that have come during the run from the inbox into this turn."""
    run, journal = scope.state.run, scope.journal
    if not run.is_agents_own(key):
        return
    is_past, taken = key in run.steps, run.steers.get(key)
    if taken is not None:  # before a crash, or a wait inside a check
        await _check_steering(scope, key, is_past)
    for entry in await journal.inbox() if journal.may_have_mail and not is_past else ():
        is_new = entry.key not in scope.state.keys  # a parallel loop may take it during a check
        if entry.kind != "queue" and is_new and (sent := entry.started):
            journal.add(ev.Steered(sent.input, sent.key, sent.images, sent.notice, step=key))
            await _check_steering(scope, key, False)


async def _check_steering(scope: Scope, key: str, is_past: bool) -> None:
    """Check the latest steering message like any input. If it is refused, the run ends."""
    run = scope.state.run
    if refused := run.refused_steering:
        if not is_past:
            raise Concluded("refused", refused.message)
    elif (message := run.steers[key][-1]).origin != NOTICE:
        place = f"steer{key.rpartition('.')[2]}-{len(run.steers[key])}"
        for number, agent in enumerate(scope.agents):
            wanted = agent.spec.check_input
            if found := await checks.objection(
                scope, f"{place}-{number}", wanted, message.content, is_past
            ):
                raise Concluded("refused", found.message)


def _without_forced_call(options: LoopOptions, prompt: Prompt) -> LoopOptions:
    """A `tool_choice` that forces a call holds for one reply, so that the model can answer."""
    if prompt.options.get("tool_choice", "auto") in ("auto", "none"):
        return options
    return replace(options, model_options={**options.model_options, "tool_choice": "auto"})


# Decide


@dataclass(frozen=True, slots=True)
class Finish:
    answer: str | Accepted


@dataclass(frozen=True, slots=True)
class CallTools:
    calls: list[ToolCall]


@dataclass(frozen=True, slots=True)
class Repair:
    message: str


@dataclass(frozen=True, slots=True)
class Fail:
    reason: str


Decision = Finish | CallTools | Repair | Fail
_LOGGED_AS = {Finish: "finish", CallTools: "call tools", Repair: "repair", Fail: "fail"}
_VERDICTS = ("finish", "repair", "fail")


def decide(
    reply: LLMResponse, repairs: int, output: OutputType | None, capped: bool, logged: str = ""
) -> Decision:
    """Say what a reply means. A logged reply always means the same.

    `repairs` is how many may still be asked for, and `capped` is whether the user set a length.
    `logged` is the decision in the log. It outranks a validator, which may read live data.
    """
    if reply.tool_calls:  # whatever the server gave as its reason for stopping
        return CallTools(reply.tool_calls)
    if reply.fault:
        return _repair(reply.fault, repairs)
    if not reply.content.strip():
        return _repair("The reply was empty. Give the answer, or call a tool.", repairs)
    if reply.stop == "length" and not capped:
        return _repair("The reply was cut off at the length limit. Answer more briefly.", repairs)
    return _conclude(reply.content, repairs, output, logged)


def _conclude(text: str, repairs: int, output: OutputType | None, logged: str) -> Decision:
    if output is None:
        return Finish(text)
    try:
        answer = output.read(text, again=logged == "finish")
    except ValueError as error:
        return _repair(str(error), repairs)
    if logged in ("repair", "fail"):
        return _repair("The answer was not accepted. Reply with only the corrected JSON.", repairs)
    return Finish(answer)


def _repair(problem: str, repairs: int) -> Decision:
    return Repair(problem) if repairs else Fail(f"The model gave no usable answer. {problem}")


def _log_decision(scope: Scope, key: str, decision: Decision) -> None:
    scope.journal.annotate(ev.Decided(_LOGGED_AS[type(decision)], step=key))


# The order of a reply's calls


def _in_groups(
    scope: Scope, key: str, calls: list[ToolCall], tools: VisibleTools, until: str
) -> list[list[ToolCallStep]]:
    """Number the calls up to `until` or a handoff, and group neighbours that may run together."""
    offered = [spec.name for spec in scope.state.menus[scope.state.run.steps[key].menu]]
    groups: list[list[ToolCallStep]] = []
    for slot, call in enumerate(calls):
        step = ToolCallStep(scope, scope.next_key(), call, tools, slot, offered)
        if groups and runs_in_parallel(step.tool) and runs_in_parallel(groups[-1][-1].tool):
            groups[-1].append(step)
        else:
            groups.append([step])
        if call.name == until or isinstance(step.tool, Handoff):
            break
    return groups


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Await jobs side by side. If one fails or must wait, the others finish first."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]]
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise first_of(errors)
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


def first_of(errors: Iterable[BaseException]) -> BaseException:
    """Choose the error to raise. A question comes first: the rest recur once it is answered."""
    leaves = [first_of(e.exceptions) if isinstance(e, BaseExceptionGroup) else e for e in errors]
    return min(leaves, key=lambda e: (not isinstance(e, Suspended), not isinstance(e, Limit)))
