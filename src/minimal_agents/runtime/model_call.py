"""One model call: check the budgets, fit the request to the window, ask, and log the reply."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..context.builder import Prompt
from ..context.window import ASSUMED_WINDOW, ContextWindow
from ..contracts import events as ev
from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse, Message
from ..contracts.text import clean
from ..contracts.tools import ToolSpec
from ..log.state import RunState, Step
from ..log.variables import COMPACT, HAS_ARTIFACTS, window_key
from ..stores.codec import as_stored
from . import budget
from .scope import Scope, current_scope

_MAX_OVERFLOWS = 4
_NO_TIME_LIMIT = contextlib.nullcontext()


async def call_model(scope: Scope, prompt: Prompt, extra_turns: int = 0) -> LLMResponse:
    """Make one model call as a step, outside the loop."""
    key = scope.next_key()
    guard(scope, key, prompt, extra_turns)
    return await infer(scope, key, prompt)


def guard(scope: Scope, key: str, prompt: Prompt, extra_turns: int = 0) -> None:
    """Raise `Limit` if a budget does not allow this call, or did not when it was logged."""
    scope.last_prompt = prompt
    step = scope.journal.look_up(ev.ModelAsked(prompt.model.name, step=key))
    try:
        if step:
            budget.raise_if_logged(scope, step)
        else:
            budget.check_model_call(scope, key, extra_turns)
    except budget.Limit as limit:
        if not (step and isinstance(step.opened, ev.ModelAsked)):  # else time ran out during it
            limit.unsent = prompt.messages
        raise


async def infer(scope: Scope, key: str, prompt: Prompt, past_limit: bool = False) -> LLMResponse:
    """Return the logged reply if there is one. Otherwise ask the model, and retry an overflow."""
    journal = scope.journal
    if step := journal.look_up(ev.ModelAsked(prompt.model.name, step=key)):
        if journal.replaying:
            _compare(scope, step, prompt)
        match step.ended:
            case ev.ModelAnswered(response=response):
                scope.requested = response.tool_calls
                return response
            case ev.ModelFailed() as end if journal.replaying or _was_caught(scope.state.run, end):
                raise ModelError(end.message, end.fault)

    budget.require_price(scope, prompt.model)
    too_long: list[int] = []  # the sizes of the requests that overflowed
    while True:
        tokens = await _window_tokens(scope, prompt)
        await _fit(scope, key, prompt, tokens)
        try:
            return await _ask(scope, key, prompt, past_limit)
        except ModelError as error:
            if error.fault != "overflow" or len(too_long) == _MAX_OVERFLOWS:
                raise
            window = _window(scope, key, prompt, tokens or ASSUMED_WINDOW)
            if window.estimate() in too_long:
                raise
            too_long.append(window.estimate())
            if not tokens or (error.window and error.window < tokens):
                learned = error.window or int(window.size() * 0.9)
                scope.note(window_key(prompt.model.name, scope.spec.window), learned)


async def _ask(scope: Scope, key: str, prompt: Prompt, past_limit: bool) -> LLMResponse:
    """Log the request, send it, and log the reply."""
    execution, journal, model = scope.execution, scope.journal, prompt.model
    execution.stop_if_cancelled()
    asked = execution.builder.log(journal, key, prompt)
    request = execution.builder.build(scope.state, asked)
    await journal.commit()
    execution.stop_step_if_cancelled()

    seconds = budget.seconds_past_limit(scope) if past_limit else budget.seconds_left(scope)
    outside = current_scope.set(None)  # if a backend calls another model, that is not a step
    try:
        async with _NO_TIME_LIMIT if seconds is None else asyncio.timeout(seconds):
            reply = await execution.in_flight(execution.call_model(scope, key, model, request))
    except TimeoutError:
        if not past_limit:
            budget.check_time(scope, key, slack=0.1)
        journal.add(ev.ModelFailed("The model ran out of time.", "cut", step=key))
        raise ModelError("The model ran out of time.", "cut") from None
    except ModelError as error:
        journal.add(ev.ModelFailed(str(error), error.fault, step=key))
        raise
    finally:
        current_scope.reset(outside)
    reply = replace(reply, usage=budget.usage_of(scope, model, request, reply))
    answered = journal.add(ev.ModelAnswered(reply, scope.holds_text, step=key))
    _log_version(scope, asked, reply.model)
    execution.charge(reply.usage)
    await journal.commit()
    scope.requested = answered.response.tool_calls
    return answered.response


def _log_version(scope: Scope, asked: ev.ModelAsked, version: str) -> None:
    """Log it when another version answers. A sub-agent's is compared with that of its own model."""
    key = "model" if scope.spec is scope.agents[0].spec else f"model {asked.model}"
    earlier = scope.state.variables.versions.get(key)
    if version and version != earlier:
        scope.journal.add(ev.Noted(key, version, step=asked.step))
        if earlier:
            scope.journal.add(ev.ModelChanged(earlier, version, step=asked.step))


def _was_caught(run: RunState, failure: ev.ModelFailed) -> bool:
    """Whether the agent caught this failure and took further steps, so that it must fail again."""
    around = ev.lineage(failure.step)[1:]
    later = (key for key, step in run.steps.items() if step.opened.seq > failure.seq)
    return any(ev.parent_of(key) in around for key in later)


# The context window


async def window_for_results(scope: Scope, key: str) -> int | None:
    """Return the tokens by which the result of step `key` is cut, if a window is known."""
    prompt = scope.last_prompt
    if prompt and (tokens := await _window_tokens(scope, prompt)):
        return _window(scope, key, prompt, tokens).for_results()
    return None


async def _window_tokens(scope: Scope, prompt: Prompt) -> int | None:
    given = scope.spec.window or await prompt.model.window()
    if not (windows := scope.state.variables.windows):
        return given or None
    learned = windows.get(window_key(prompt.model.name, scope.spec.window))
    return min(filter(None, (given, learned)), default=None)


def _window(scope: Scope, key: str, prompt: Prompt, tokens: int) -> ContextWindow:
    def lasting() -> set[str]:
        return {tool.name for tool in scope.tools(scope.state.variables) if tool.lasting}

    return ContextWindow(tokens, scope.state, scope.execution.builder, key, prompt, lasting)


async def _fit(scope: Scope, key: str, prompt: Prompt, tokens: int | None) -> None:
    """Compact if the user has asked for it, or if the request does not fit a known window."""
    if scope.state.variables.compact and scope.parent is None:
        await _compact(scope, _window(scope, key, prompt, tokens or ASSUMED_WINDOW), forced=True)
        scope.note(COMPACT, False)
    if tokens and not (window := _window(scope, key, prompt, tokens)).fits():
        await _compact(scope, window)


async def _compact(scope: Scope, window: ContextWindow, forced: bool = False) -> None:
    prompt = window.prompt
    try:
        compacted = await window.compact(partial(_summarise, scope, window.key, prompt), forced)
    except ModelError:
        learned = window_key(prompt.model.name, scope.spec.window)
        if scope.state.variables.windows.get(learned):
            scope.note(learned, None)  # the server's window may be raised before a resume
        raise
    if compacted:
        scope.journal.add(compacted)
        scope.note(HAS_ARTIFACTS, True)
        prompt.tools = window.tools


async def _summarise(
    scope: Scope, key: str, prompt: Prompt, upto: int, request: Callable[[int], str]
) -> tuple[int, LLMResponse]:
    """Ask for a summary. Its range is logged first, so that a resume can use a logged reply."""
    steps, earlier = scope.state.run.steps, scope.state.run.summaries[key]
    range_key, call_key = f"{key}.{2 * earlier + 1}", f"{key}.{2 * earlier + 2}"
    if range_key in steps and isinstance(logged := steps[range_key].ended, ev.Recorded):
        upto = logged.value
    else:
        scope.journal.add(ev.Recorded("summarise", upto, step=range_key))
    if call_key in steps and isinstance(answered := steps[call_key].ended, ev.ModelAnswered):
        return upto, answered.response
    question = Prompt(prompt.model, [Message("user", request(upto))], replaces=True)
    with contextlib.suppress(ModelError):
        return upto, await _ask(scope.inner(key), call_key, question, past_limit=True)
    return upto, LLMResponse()


# Replay


def _compare(scope: Scope, step: Step, prompt: Prompt) -> None:
    """Halt if today's code makes another request than the logged one."""

    def texts(messages: Sequence[Message]) -> list[str]:
        return [f"{message.role}: {message.content}" for message in messages]

    logged, logged_tools = step.opened, scope.state.menus[step.menu]
    assert isinstance(logged, ev.ModelAsked)
    wanted = as_stored(ev.ModelAsked("", list(prompt.messages), options=dict(prompt.options)))
    tools = as_stored(ev.MenuDefined(prompt.tools)).tools
    for part, was, now in (
        ("system prompt", step.system, clean(prompt.system)),
        ("messages", texts(logged.added), texts(wanted.added[logged.keep :])),
        ("tools", [tool.name for tool in logged_tools], [tool.name for tool in tools]),
        ("tool definitions", _without_examples(logged_tools), _without_examples(tools)),
        ("options", logged.options, wanted.options),
    ):
        if was != now:
            scope.journal.mismatch(logged.step, f"the {part} changed {_contrast(was, now)}")


def _without_examples(specs: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Leave out the examples, so that a recording still replays after they have changed."""

    def bare(field: Any) -> Any:
        return field | {"examples": []} if isinstance(field, dict) else field

    def schema(spec: ToolSpec) -> dict[str, Any]:
        fields = spec.parameters.get("properties", {})
        return spec.parameters | {"properties": {name: bare(fields[name]) for name in fields}}

    return [replace(spec, parameters=schema(spec), examples=()) for spec in specs]


def _contrast(was: object, now: object) -> str:
    old, new = repr(was), repr(now)
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    start = max(0, same - 40)
    lead = "..." if start else ""
    return f"from {lead}{old[start:]:.200} to {lead}{new[start:]:.200}"
