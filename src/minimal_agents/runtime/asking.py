"""One request to a model, logged as its difference from the transcript."""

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
from ..log.state import State
from ..stores.codec import as_stored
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
    closing: bool = False  # asked even past a limit: the closing question, or a summary
    task: str = ""  # the request that the loop is working on, which is never compacted away
    pages: bool = False  # read_artifact may join the tools


def messages_after(scope: Scope, key: str, prompt: Prompt) -> list[Message]:
    """The transcript as it will be once this request is logged."""
    transcript = scope.state.transcript(scope.key, prompt.own)
    keep, added = _change(scope, key, prompt)
    return [*transcript.messages[:keep], *added]


def _change(scope: Scope, key: str, prompt: Prompt) -> tuple[int | None, list[Message]]:
    if not prompt.own:
        return None, [] if key in scope.state.run.steps else list(prompt.messages)
    keep = shared_prefix(scope.state.transcript(scope.key, own=True).messages, prompt.messages)
    return keep, list(prompt.messages[keep:])


async def ask_model(scope: Scope, key: str, prompt: Prompt, model: Model) -> LLMResponse:
    """Log the request, make it, and log the reply."""
    journal = scope.journal
    journal.stop_if_cancelled()
    asked = journal.add(_difference(scope, key, prompt, model))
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
    messages = project(transcript.system, transcript.messages, transcript.fold, transcript.memo)
    return Request(messages, state.menus[asked.menu], asked.options, asked.schema, transcript.memo)


def _difference(scope: Scope, key: str, prompt: Prompt, model: Model) -> ev.ModelAsked:
    """A request is logged as what it adds, so the log grows with the run and not its square."""
    transcript = scope.state.transcript(scope.key, prompt.own)
    keep, added = _change(scope, key, prompt)
    return ev.ModelAsked(
        model.name,
        added=added,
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
