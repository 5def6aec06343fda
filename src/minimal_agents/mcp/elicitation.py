"""A server's questions during a tool call (elicitation), as questions for a person.

Since 2026-07-28 a server returns its questions, and the call is sent again with the answers. An
older server waits inside the call, which the connection then holds while the run is suspended.
Either way the questions are logged as steps inside the call, so any process can answer them.
"""

import asyncio
import json
from collections.abc import Callable
from itertools import count
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.text import NO, YES, as_text
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ..log.journal import Suspended
from ..runtime.call_context import CallContext
from ..runtime.run import Run
from ..tools.results import cut_off
from ..tools.schema import Checker
from .connection import Connection, is_paused

Json = dict[str, Any]

_MAX_ROUNDS = 20
_POLL_SECONDS = 0.25  # before a call is sent again to a server that returned no question
_LONGEST_QUESTION = 4000  # characters
# The SDK's error has only a general code, so it is known by its text.
_UNSENT = "Cannot send 'elicitation/create': this transport context has no back-channel"
_USE_LEGACY = (
    "The tool asks its question inside the call, which only the older MCP protocol allows. "
    "The user must set `legacy_protocol: true` for this server, and an HTTP server must use "
    "neither `stateless_http` nor `json_response`."
)


class ServerCall:
    """One call of a server's tool, with its rounds of questions and answers."""

    def __init__(
        self, connection: Connection, name: str, arguments: Json, seconds: float, repeatable: bool
    ) -> None:
        self._connection, self._request = connection, (name, arguments, seconds)
        self._name, self._repeatable = name, repeatable
        self._run: Run | None = None
        self._logged: Callable[[], bool] = lambda: False  # whether the log has the next step
        self._steps = 0
        self._given: list[tuple[Json, Json]] = []  # each question with its answer
        self._reusable: list[tuple[Json, Json]] = []  # those from before the call started again

    async def result(self, context: ToolContext | None = None) -> Json:
        """Return the server's result. Outside a run, its questions are cancelled."""
        if isinstance(context, CallContext):
            self._run, scope = Run(context.scope), context.scope
            self._logged = lambda: f"{scope.key}.{self._steps + 1}" in scope.state.run.steps
        paused, answers = Json(), Json()
        for _ in range(_MAX_ROUNDS):
            reply = Json()
            if not self._logged():
                await asyncio.sleep(_POLL_SECONDS if paused and not answers else 0)
                reply = await self._connection.call_tool(*self._request, paused, answers)
                if not is_paused(reply) and "lost" not in reply:
                    return reply
            reply = await self._record(reply)
            if "lost" in reply:
                await self._ask_to_start_again(reply["lost"], answers)
                paused, answers, self._reusable, self._given = {}, {}, self._given, []
            else:
                requests = reply.get("inputRequests") or {}
                paused, answers = reply, {k: await self._answer(v) for k, v in requests.items()}
        raise _stopped(f"{self._name} still wanted input after {_MAX_ROUNDS} rounds.")

    async def _record(self, reply: Json) -> Json:
        self._steps += 1
        return await self._run.record("MCP input request", lambda: reply) if self._run else reply

    async def _ask(self, question: str) -> ev.HumanAnswered:
        self._steps += 1
        return await self._run.human(question) if self._run else ev.HumanAnswered(False)

    async def _ask_to_start_again(self, why: str, answers: Json) -> None:
        if any(answer["action"] != "accept" for answer in answers.values()):
            raise _stopped(f"The user did not answer the question of {self._name}, so it stopped.")
        question = (
            f"{why} Start {self._name} again with the same answers? "
            "Whatever it did before it asked would happen a second time."
        )
        if not self._repeatable and not await self._ask(question):
            raise _stopped(f"{why} The user chose not to start {self._name} again.")

    async def _answer(self, request: Json) -> Json:
        if request.get("method") != "elicitation/create":
            raise _failure(f"{self._name} needs {request.get('method')}, which is not supported.")
        if not self._run:
            return {"action": "cancel"}
        asked = {k: v for k, v in request["params"].items() if k not in ("_meta", "elicitationId")}
        if earlier := next((pair for pair in self._reusable if pair[0] == asked), None):
            self._reusable.remove(earlier)
        self._given.append(earlier or (asked, await self._fill_in(asked)))
        return self._given[-1][1]

    async def _fill_in(self, asked: Json) -> Json:
        """Ask until the person declines, or gives an answer that fits the server's form."""
        form = asked.get("requestedSchema") or {}
        message = asked["message"][:_LONGEST_QUESTION]
        question = f"{self._connection.title} asks, for {self._name}: {message}"
        if "url" in asked:
            question += f"\nOpen {asked['url']} if you trust it, and approve when you are done."
        question += _how_to_answer(form)
        try:
            checker, fault = Checker(form), ""
        except ConfigError as error:
            raise _failure(f"{self._name} asked a question that cannot be read. {error}") from None
        while answer := await self._ask(fault + question):
            if "url" in asked:
                return {"action": "accept"}
            content = checker.read(_content(answer.text.strip(), form))
            if not (faults := checker.faults(content)):
                return {"action": "accept", "content": content}
            fault = f"That answer does not fit: {'; '.join(faults)}.\n"
        return {"action": "decline"}


def explain_unsent_question(response: ToolResponse) -> ToolResponse:
    """Add the remedy to the failure of a tool whose server could not send its question.

    The tool ran as far as the question, so an equal call asks first.
    """
    if response.ok or _UNSENT not in response.text:
        return response
    return _stopped(f"{response.text} {_USE_LEGACY}").response


def stopped_at_a_question(context: ToolContext) -> bool:
    """Whether a call's latest attempt ended by asking a person, and so has sent nothing since.

    If that question has no answer yet, the run is suspended again.
    """
    assert isinstance(context, CallContext)
    key, steps = context.scope.key, context.scope.state.run.steps
    taken = next(n for n in count() if f"{key}.{n + 1}" not in steps)
    last, started = steps.get(f"{key}.{taken}"), steps[key].started
    if not (last and last.question and started and last.opened.seq > started.seq):
        return False
    if last.answer is None:
        raise Suspended
    return True


def _main_field(form: Json) -> str | None:
    """Name the field that plain words fill in, if the form has just one that needs a value."""
    fields = form.get("properties", {})
    needed = [name for name in form.get("required", ()) if name in fields] or list(fields)
    return needed[0] if len(needed) == 1 else None


def _how_to_answer(form: Json) -> str:
    fields, lines = form.get("properties", {}), [""]
    for name, field in fields.items():
        options = field.get("items", field)
        titled = options.get("oneOf") or options.get("anyOf") or ()
        choices = options.get("enum") or [choice.get("const") for choice in titled]
        facts = [field.get("type", "text"), *["required"] * (name in form.get("required", ()))]
        facts += [f"from {as_text(choices)}"] if choices else []
        facts += [f"default {as_text(field['default'])}"] if "default" in field else []
        about = field.get("description") or field.get("title", "")
        lines.append(f"- {name} ({', '.join(map(str, facts))}): {about}".removesuffix(": "))
    main = _main_field(form)
    if main and len(fields) == 1 and fields[main].get("type") == "boolean":
        lines.append('Approve for yes, or approve with the answer "no".')
    elif main:
        lines.append(f"Answer with the value of {main}{', or a JSON object' * (len(fields) > 1)}.")
    elif fields:
        lines.append("Answer with a JSON object of these fields.")
    return "\n".join(lines)


def _content(text: str, form: Json) -> Any:
    """Read a person's words as a form's values. A bare approval is "true" to a yes-or-no form."""
    fields, main = form.get("properties", {}), _main_field(form)
    values = {name: field["default"] for name, field in fields.items() if "default" in field}
    try:
        given = json.loads(text)
    except ValueError:
        given = text
    if isinstance(given, dict) and given.keys() <= fields.keys():
        return values | {name: _value(value, fields[name]) for name, value in given.items()}
    if main and fields[main].get("type") == "boolean":
        return values | {main: _value(text or "yes", fields[main])}
    if not (text and fields):
        return values
    return values | {main: text} if main else text


def _value(given: Any, field: Json) -> Any:
    """Read a word for yes or no as a boolean, if the field wants one."""
    word = str(given).lower()
    return word in YES if field.get("type") == "boolean" and word in YES + NO else given


def _failure(message: str) -> ToolError:
    return ToolError(ToolErrorCode.EXECUTION_ERROR, message)


def _stopped(message: str) -> ToolError:
    """The failure of a call that may have done part of its work, so an equal call asks first."""
    error = _failure(message)
    error.response = cut_off(error.response)
    return error
