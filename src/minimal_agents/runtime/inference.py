"""One model call as a step."""

from collections.abc import Sequence

from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.text import clean
from ..contracts.tools import ToolSpec
from ..log.state import RunState, Step
from ..stores.codec import as_stored
from . import accounts, budget
from .asking import Prompt, ask_model
from .room import Room
from .scope import Scope

_MAX_OVERFLOWS = 4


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

    accounts.require_price(scope, model.name)
    sizes: list[int] = []  # of the requests that the server found too long
    while True:
        room = Room(scope, key, prompt, model)
        await room.make()
        try:
            reply = await ask_model(scope, key, prompt, model)
        except ModelError as error:
            if error.fault != "overflow" or len(sizes) == _MAX_OVERFLOWS or room.size() in sizes:
                raise
            sizes.append(room.size())
            room.learn_from(error)
        else:
            room.gauge.anchor(reply.usage.input_tokens)
            return reply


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
        ("tools", _names(scope.state.menus[step.menu]), _names(menu)),
        ("tool definitions", scope.state.menus[step.menu], menu),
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
