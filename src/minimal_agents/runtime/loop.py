"""The agent loop: prepare, infer, decide, act, observe, guard.

Nothing here knows whether it is running for the first time. On resume each finished step returns
its recorded result at once, and the first unfinished one goes live.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import Message, ToolCall
from ..contracts.tools import ToolResponse
from ..tools.base import Tool
from ..tools.output import OutputType
from .asking import Prompt
from .decide import CallTools, Decision, Fail, Finish, Repair, answer_format, conclude, decide
from .inference import guard, infer
from .menu import Menu, as_sent, menu_for
from .parallel import together
from .pipeline import call_tool
from .scope import Scope


@dataclass(frozen=True, slots=True)
class Brief:
    """What stays the same from one turn of a loop to the next."""

    instructions: str = ""  # joins the agent's system prompt
    tools: Sequence[Tool] | None = ()  # offered before the agent's own; None offers no tool at all
    until: str = ""  # the tool whose result is the answer
    output: OutputType | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    max_repairs: int = 2  # of unusable replies in a row


async def loop(scope: Scope, task: str, brief: Brief) -> Any:
    request = task if brief.tools is None else scope.kit.request(task)
    news, repairs = [Message("user", request)], brief.max_repairs
    while True:
        key = scope.next_key()
        menu, prompt = prepare(scope, key, task, news, brief)
        guard(scope, key, prompt)
        reply = await infer(scope, key, prompt)
        decision = decide(reply, repairs, brief.output, "max_tokens" in prompt.options)
        log_decision(scope, key, decision)

        if isinstance(decision, CallTools):
            results = await act(scope, decision.calls, as_sent(scope, key, menu), brief.until)
            decision = observe(decision, results, repairs, brief)

        match decision:
            case Finish(value):
                return value
            case Fail(reason):
                raise ModelError(reason, "unusable")
            case Repair(message):
                news, repairs = [Message("user", message)], repairs - 1
            case CallTools():
                news, repairs = [], brief.max_repairs  # the log puts the results in the transcript


def prepare(
    scope: Scope, key: str, task: str, news: list[Message], brief: Brief
) -> tuple[Menu, Prompt]:
    """Choose what the model sees this turn."""
    kit, output = scope.kit, brief.output
    menu = Menu() if brief.tools is None else menu_for(scope, key, brief.tools, task)
    parts = (
        kit.system,
        kit.rules,
        scope.guidance,
        brief.instructions,
        answer_format(output) if output else "",
    )
    return menu, Prompt(
        news,
        system="\n\n".join(filter(None, parts)),
        tools=menu.specs,
        task=task,
        pages=brief.tools is not None,
        options={**kit.options, **brief.options},
        schema=output.schema if output and not menu.specs else None,
    )


async def act(scope: Scope, calls: list[ToolCall], menu: Menu, until: str) -> list[ToolResponse]:
    """Run a reply's calls in order. Neighbours that cannot disturb each other run together."""
    groups: list[list[int]] = []
    for slot, call in enumerate(calls):
        if slot and menu.is_parallel(call.name) and menu.is_parallel(calls[slot - 1].name):
            groups[-1].append(slot)
        else:
            groups.append([slot])
        if call.name == until:
            break
    # Every call is numbered first, so that keys do not depend on how the calls are grouped.
    keys = [scope.next_key() for group in groups for _ in group]
    results = []
    for group in groups:
        results += await together(call_tool(scope, keys[i], calls[i], menu, i) for i in group)
    return results


def observe(made: CallTools, results: list[ToolResponse], repairs: int, brief: Brief) -> Decision:
    """The loop goes on, unless the tool that gives the answer has succeeded."""
    call, result = made.calls[len(results) - 1], results[-1]
    if brief.until and call.name == brief.until and result.ok:
        return conclude(result.text, repairs, brief.output)
    return made


def log_decision(scope: Scope, key: str, decision: Decision) -> None:
    if not scope.state.run.steps[key].decision and not scope.journal.strict:
        name = {Finish: "finish", CallTools: "call tools", Repair: "repair", Fail: "fail"}
        scope.journal.add(ev.Decided(name[type(decision)], step=key))
