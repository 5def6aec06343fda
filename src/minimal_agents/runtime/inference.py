"""One model call as a step."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..context.projection import project, shared_prefix
from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.model import Model, Request
from ..contracts.tools import ToolSpec
from ..session.codec import as_stored, clean
from ..session.state import RunState, State, Step
from . import accounts, budget
from .scope import Scope, current_scope


@dataclass(slots=True)
class Prompt:
    """What an agent wants to put to the model."""

    messages: Sequence[Message]  # to add to the transcript; or all of them, if `own`
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    schema: dict[str, Any] | None = None
    own: bool = False  # the agent's code keeps the messages itself
    model: Model | None = None
    closing: bool = False  # the one question that is still asked past a limit


def guard(scope: Scope, key: str, prompt: Prompt) -> None:
    """Raise `Limit` if this step is, or was, one too many."""
    step = scope.state.run.steps.get(key)
    scope.journal.visited.add(key)
    scope.keeps_messages = prompt.own
    try:
        if step:
            budget.replay_limit(scope, step)
        elif not scope.journal.strict:
            # An agent with its own loop may put its own closing question, without tools.
            budget.guard_turn(scope, key, grace=1 if prompt.own and not prompt.tools else 0)
    except budget.Limit as limit:
        if not (step and isinstance(step.opened, ev.ModelAsked)):  # else the clock cut it short
            limit.unsent = prompt.messages
        raise


async def infer(scope: Scope, key: str, prompt: Prompt) -> LLMResponse:
    """The recorded reply if there is one, and otherwise the model's."""
    journal, model = scope.journal, prompt.model or scope.kit.model
    step = journal.recall(ev.ModelAsked(model.name, step=key))
    if step and journal.strict:
        _compare(scope, step, prompt)
    match step and step.outcome:
        case ev.ModelAnswered(response=response):
            return response
        case ev.ModelFailed() as failure if journal.strict or _went_on(scope.state.run, failure):
            raise ModelError(failure.message, failure.fault)

    journal.stop_if_cancelled()
    accounts.require_price(scope, model.name)
    asked = journal.add(_difference(scope, key, prompt, model, step))
    journal.commit()

    request = request_of(scope.state, asked)
    seconds = budget.seconds_to_conclude(scope) if prompt.closing else budget.seconds_left(scope)
    inside = current_scope.set(None)  # a backend that calls another model takes no step of ours
    try:
        with journal.working():
            async with asyncio.timeout(seconds):
                response = await journal.respond(key, model, request)
    except TimeoutError:
        if not prompt.closing:
            budget.guard_time(scope, key, slack=0.1)
        journal.add(ev.ModelFailed("The model ran out of time.", "cut", step=key))
        raise ModelError("The model ran out of time.", "cut") from None
    except ModelError as error:
        journal.add(ev.ModelFailed(str(error), error.fault, step=key))
        raise
    finally:
        current_scope.reset(inside)
    response = accounts.with_cost(scope, model.name, request, response)
    answered = journal.add(ev.ModelAnswered(response, step=key))
    accounts.report_change(scope, asked, response.model)
    journal.commit()
    return answered.response


def request_of(state: State, asked: ev.ModelAsked) -> Request:
    """The whole request, given the state just after it was logged."""
    transcript = state.transcript_of(asked)
    messages = project(transcript.system, transcript.messages)
    return Request(messages, state.menus[asked.menu], asked.options, asked.schema, transcript.memo)


def _difference(
    scope: Scope, key: str, prompt: Prompt, model: Model, tried: Step | None
) -> ev.ModelAsked:
    """A request is logged as what it adds, so the log grows with the run and not its square."""
    transcript = scope.state.transcript(scope.key, prompt.own)
    keep = shared_prefix(transcript.messages, prompt.messages) if prompt.own else None
    return ev.ModelAsked(
        model.name,
        added=[] if tried and not prompt.own else list(prompt.messages[keep:]),
        system=None if prompt.system == transcript.system else prompt.system,
        keep=keep,
        menu=_menu_number(scope, prompt.tools),
        options=dict(prompt.options),
        schema=prompt.schema,
        step=key,
    )


def _menu_number(scope: Scope, tools: tuple[ToolSpec, ...]) -> int:
    menus = scope.state.menus
    if tools not in menus:
        defined = as_stored(ev.MenuDefined(tools, step=scope.key))
        if defined.tools not in menus:
            scope.journal.add(defined)
        tools = defined.tools
    return menus.index(tools)


def _went_on(run: RunState, failure: ev.ModelFailed) -> bool:
    """Whether the agent caught this failure and took further steps, so that it must recur."""
    around = ev.lineage(failure.step)[1:]
    later = (key for key, step in run.steps.items() if step.opened.seq > failure.seq)
    return any(ev.parent_of(key) in around for key in later)


def _compare(scope: Scope, step: Step, prompt: Prompt) -> None:
    logged = step.opened
    assert isinstance(logged, ev.ModelAsked)
    wanted = as_stored(ev.ModelAsked("", list(prompt.messages), options=dict(prompt.options)))
    menu = as_stored(ev.MenuDefined(prompt.tools)).tools
    for part, was, now in (
        ("system prompt", step.system, clean(prompt.system)),
        ("messages", _texts(logged.added), _texts(wanted.added[logged.keep :])),
        ("tools", _names(scope.state.menus[logged.menu]), _names(menu)),
        ("tool definitions", scope.state.menus[logged.menu], menu),
        ("options", logged.options, wanted.options),
    ):
        if was != now:
            scope.journal.mismatch(logged.step, f"the {part} changed {_contrast(was, now)}")


def _texts(messages: Sequence[Message]) -> list[str]:
    return [f"{message.role}: {message.content}" for message in messages]


def _names(tools: Sequence[ToolSpec]) -> list[str]:
    return [tool.name for tool in tools]


def _contrast(was: object, now: object) -> str:
    old, new = repr(was), repr(now)
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    start = max(0, same - 40)
    lead = "..." if start else ""
    return f"from {lead}{old[start:]:.200} to {lead}{new[start:]:.200}"
