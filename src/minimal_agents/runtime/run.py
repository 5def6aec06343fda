"""Calls an agent's `solve`, and gives it a `Run` through which to take steps."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from msgspec.structs import replace
from typing_extensions import TypeForm

from ..context.builder import Prompt
from ..contracts import events as ev
from ..contracts.errors import ConfigError, ModelError
from ..contracts.messages import NOTICE, Message, ToolCall, as_message
from ..contracts.model import TextDelta
from ..contracts.text import NOT_FROM_USER, as_text
from ..contracts.tools import ToolResponse
from ..log.variables import SKILL, THINKING, skill_key
from ..stores.nonblocking import off_loop
from ..threads import call_either
from ..tools.base import Tool
from ..tools.function import as_tool
from ..tools.results import to_plain
from ..tools.schema import OutputType
from . import checks, waits
from .budget import Limit
from .call_step import ToolCallStep
from .loop import LoopOptions, first_of, loop, together
from .model_call import call_model, infer
from .scope import AgentSpec, Concluded, OtherHistories, Scope, current_scope
from .tool_call import call_tool

T = TypeVar("T")
ToolLike = Tool | Callable[..., Any]

_MAX_DEPTH = 8
_MAX_RETRIES = 2  # of an answer that a check sends back
_RETRY = NOT_FROM_USER + " That answer was not accepted: {reason}\nGive a new, whole answer."
_WITHHELD = "The run stopped at a limit, before it had an answer that passed its checks."
_CLOSING = (
    "You have reached {reason}, and can use no more tools. Say what you have done so far, give "
    "your best partial conclusion, and say what is left. The task was: {task}"
)
# Inside a job of `run.parallel`: the scope that takes the place of each `Run`'s own.
_job_scopes: ContextVar[dict[Scope, Scope] | None] = ContextVar("job_scopes", default=None)


@dataclass(slots=True)
class Outcome:
    """How one agent's work on a task ended."""

    status: ev.Status
    text: str
    value: Any = None  # what the agent returned
    error: BaseException | None = None
    history: list[Message] | None = None  # set if the agent's code edited its history
    other_histories: OtherHistories = field(default_factory=dict)
    output: dict[str, Any] | None = None  # for `RunEnded.output`


async def run_agent(scope: Scope) -> Outcome:
    """Let the scope's agent work on its task, between its checks.

    At one of its limits it gives a partial answer.
    """
    task, outside = scope.input.input, current_scope.set(scope)
    authors: Sequence[Scope] = [scope]  # the agents whose checks the answer must pass
    try:
        if call := scope.input.call:
            return await _make_background_call(scope, call)
        if scope.input.is_script:
            return await _run_script(scope, task)
        try:
            outcome = await _solve(scope, task)
        except BaseExceptionGroup as group:  # from an agent's own TaskGroup
            raise first_of([group]) from None
    except Concluded as end:
        outcome, scope.history = Outcome(end.status, end.text, end.text), None
    except Limit as limit:
        if limit.owner != scope.key:
            raise
        if scope.input.is_script or scope.input.call:  # these have no model to conclude
            made = scope.state.run.describe_effects(scope.key)
            return Outcome("limit", f"Stopped at {limit.reason}. {made}".strip())
        text = await _partial_answer(limit, task)
        outcome, authors = Outcome("limit", text, text), limit.scope.agents[len(scope.agents) - 1 :]
    finally:
        current_scope.reset(outside)
    if checking := [agent for agent in authors if agent.spec.check_output]:
        outcome = await _release(scope, outcome, checking)
    if scope.history is not None and scope.history != scope.state.history(scope.key):
        outcome.history = list(map(as_message, scope.history))
    outcome.other_histories = scope.other_histories
    return outcome


async def _solve(scope: Scope, task: str) -> Outcome:
    spec, run = scope.spec, Run(scope)
    if scope.input.notice:  # it is no task, so the model only reads it and tells the user
        value = await run.loop(task, output_type=run.output_type)
    else:
        # A chat client sends the whole history again, with the messages that were refused.
        for number, message in enumerate((spec.check_input and scope.input.history) or ()):
            if message.role == "user" and message.origin != NOTICE:
                place, text = f"history{number}", message.content
                await checks.objection(scope, place, spec.check_input, text, _is_past(scope))
        if checks.may_object(scope, spec.check_input) and (
            found := await checks.objection(scope, "input", spec.check_input, task, _is_past(scope))
        ):
            raise Concluded("refused", found.message)
        value = await spec.solve(run, task)
    for attempt in itertools.count(1):
        outcome = value if isinstance(value, Outcome) else await _answer(scope, value)
        if outcome.status != "done" or not checks.may_object(scope, spec.check_output):
            break
        answer = outcome.text if outcome.value is None else outcome.value
        place = f"output{attempt}"
        found = await checks.objection(scope, place, spec.check_output, answer, _is_past(scope))
        if not found:
            break
        if found.verdict == "refuse":
            raise Concluded("refused", found.message)
        if attempt > _MAX_RETRIES:
            raise Concluded("refused", f"No answer passed the check {found.name}.")
        feedback = _RETRY.format(reason=found.message)
        if scope.last_answer is not value:  # this transcript has neither the task nor the answer
            feedback = f"The task: {task}\nYour answer: {outcome.text}\n\n{feedback}"
        scope.history = None
        value = await run.loop(feedback, output_type=run.output_type)
    return outcome


def _is_past(scope: Scope) -> bool:
    """Whether the log has gone on from the point that this agent's code has reached."""
    run, inside = scope.state.run, f"{scope.upcoming_key}."  # a parallel job has only inner steps
    return bool(scope.logged_next) or run.finished or any(k.startswith(inside) for k in run.steps)


async def _release(scope: Scope, outcome: Outcome, checking: Sequence[Scope]) -> Outcome:
    """Stream an answer that was held back. A partial one must pass these agents' checks too."""
    for agent in checking if outcome.status == "limit" else ():
        if agent.spec.output or await checks.objection(
            agent, "partial", agent.spec.check_output, outcome.text, _is_past(scope)
        ):
            outcome, scope.history = Outcome("limit", _WITHHELD, _WITHHELD), None
            break
    if scope.answers and not (scope.parent and scope.parent.holds_text) and not _is_past(scope):
        scope.journal.notify(TextDelta(outcome.text, scope.upcoming_key, is_answer=True))
    return outcome


async def _make_background_call(scope: Scope, call: ev.BackgroundCall) -> Outcome:
    from . import background

    scope, tool = background.scope_at(scope, call)
    key, wanted = scope.next_key(), ToolCall("", call.tool, call.arguments)
    response = await call_tool(ToolCallStep(scope, key, wanted, scope.visible_tools(key, [tool])))
    return Outcome("done", response.text, response.text)


async def _run_script(scope: Scope, code: str) -> Outcome:
    from ..tools.builtin.code.tool import RunCode, code_tool

    tool = next((tool for tool in scope.spec.tools() if isinstance(tool, RunCode)), None)
    response = await Run(scope).call(tool or code_tool(), {"code": code})
    return Outcome("done" if response.ok else "failed", response.text, response.text)


async def run_sub_agent(
    parent: Scope,
    spec: AgentSpec,
    task: str,
    history: list[Message] | None,
    via: str = "",
    handover: str = "",
) -> Outcome:
    """Like `run_agent`, in a new scope under the policies and budgets of `parent`.

    With no `history` it takes over the conversation, and reads `handover` before the task.
    """
    if len(parent.agents) >= _MAX_DEPTH:
        raise ConfigError(f"Agents nest more than {_MAX_DEPTH} deep. Does {spec.name} call itself?")
    given = await off_loop(spec.input_for, task)  # memory is read from a store
    if handover:
        given = replace(given, recalled="\n\n".join(filter(None, (given.recalled, handover))))
    scope = Scope(parent.execution, parent.open(spec.name, True, history), spec, given, parent)
    scope.via, scope.answers = via, parent.answers and history is None
    outcome = await run_agent(scope)
    parent.agents[-1].other_histories |= outcome.other_histories
    return outcome


class Run:
    """The steps that an agent's `solve` can take.

    Each step is logged, and is subject to the agent's permissions and budgets. On resume it returns
    what it returned before. So `solve` may depend only on its task and on the results of its steps.
    """

    def __init__(self, scope: Scope) -> None:
        self._home = scope

    @property
    def _scope(self) -> Scope:
        return (_job_scopes.get() or {}).get(self._home, self._home)

    @property
    def output_type(self) -> Any:
        """The type that the caller wants back, or None. Pass it to the step that answers."""
        return self._scope.spec.output

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The session's metadata, which the model never sees."""
        return copy.deepcopy(self._scope.state.metadata)

    @property
    def deps(self) -> Any:
        """What the agent's `deps=` function built for this session, in this process."""
        return self._scope.deps

    @property
    def skill(self) -> str | None:
        """The name of the skill whose instructions this run was given at its start, if any."""
        return self._scope.input.options.get("skill") if self._scope.guidance else None

    @overload
    async def ask(self, prompt: str, *, output_type: None = None, **options: Any) -> str: ...
    @overload
    async def ask(self, prompt: str, *, output_type: TypeForm[T], **options: Any) -> T: ...
    @overload
    async def ask(self, prompt: str, *, output_type: Mapping[str, Any], **options: Any) -> Any: ...
    async def ask(
        self,
        prompt: str,
        *,
        instructions: str = "",
        output_type: Any = None,
        max_repairs: int = 2,
        **options: Any,
    ) -> Any:
        """Ask the model, without tools, for text or a value of `output_type`.

        `instructions` join the agent's system prompt. An empty or ill-formed reply is sent back
        for repair, and raises `ModelError` once the repairs are used up.
        """
        settings = LoopOptions(
            instructions=instructions,
            output=_output(output_type),
            model_options=options,
            max_repairs=max_repairs,
        )
        return await _loop_alone(self._scope, prompt, settings)

    @overload
    async def loop(self, task: str, *, output_type: None = None, **options: Any) -> str: ...
    @overload
    async def loop(self, task: str, *, output_type: TypeForm[T], **options: Any) -> T: ...
    @overload
    async def loop(self, task: str, *, output_type: Mapping[str, Any], **options: Any) -> Any: ...
    async def loop(
        self,
        task: str,
        *,
        instructions: str = "",
        tools: Sequence[ToolLike] = (),
        until: str = "",
        output_type: Any = None,
        **options: Any,
    ) -> Any:
        """Ask the model and run the tools it calls, until it answers.

        `tools` are offered before the agent's own. A successful call of the tool named by `until`
        also ends the loop, with that tool's text as the answer.
        """
        settings = LoopOptions(
            instructions=instructions,
            tools=list(map(as_tool, tools)),
            until=until,
            output=_output(output_type),
            model_options=options,
        )
        return await _loop_alone(self._scope, task, settings)

    async def think(self, prompt: str, *, max_tokens: int = 80) -> str:
        """Ask the model for a short thought, which is shown to the user as `Result.thinking`.

        The model sees no earlier turn, tool, skill or memory, and its reply is never repaired.
        """
        scope, spec = self._scope, self._scope.spec
        options = {**spec.model_options, "max_tokens": max_tokens}
        question = Prompt(spec.model, [Message("user", prompt)], spec.instructions, options=options)
        reply = await call_model(scope.inner(scope.open(THINKING)), question)
        thought = (reply.content.strip() or reply.reasoning.strip())[: 8 * max_tokens]
        scope.note(THINKING, thought)
        return thought

    async def call(
        self,
        tool: str | ToolLike,
        arguments: Mapping[str, Any] | None = None,
        *,
        for_model: bool = False,
    ) -> ToolResponse:
        """Run one tool, given by name or as an object. It is judged like a call by the model.

        Say `for_model=True` if the result goes into a prompt. A long one is then cut, and the
        model can read the rest with `read_artifact`.
        """
        scope, key = self._scope, self._scope.next_key()
        given = [] if isinstance(tool, str) else [as_tool(tool)]
        name = tool if isinstance(tool, str) else given[0].name
        call = ToolCall("", name, to_plain(dict(arguments or {})))
        step = ToolCallStep(scope, key, call, scope.visible_tools(key, given), for_model=for_model)
        return copy.deepcopy(await call_tool(step))  # the state keeps the original for a resume

    def use_skill(self, name: str) -> None:
        """Activate one of the agent's skills, so that the model is now offered its tools."""
        scope = self._scope
        names = [needed for source in scope.spec.sources for needed in source.skills_for(name)]
        if not names:
            raise ConfigError(f"{scope.spec.name} has no skills, so it cannot use {name!r}.")
        for needed in names:
            scope.note(skill_key(scope.spec.name, needed), True)
        if not scope.state.run.skill:  # on resume, the model may have loaded another since
            scope.note(SKILL, names[-1])

    async def record(self, name: str, compute: Callable[[], Any]) -> Any:
        """Log a value that could differ next time, such as the time. It comes back as JSON data.

        After a crash `compute` may run again, so anything with an effect belongs in a tool.
        """
        journal, key = self._scope.journal, self._scope.next_key()
        step = journal.look_up(ev.Recorded(name, step=key))
        if step and isinstance(step.ended, ev.Recorded):
            return to_plain(step.ended.value)
        recorded = journal.add(ev.Recorded(name, to_plain(await call_either(compute)), step=key))
        await journal.commit()
        return to_plain(recorded.value)

    async def human(
        self, question: str, *, timeout: waits.Duration | None = None
    ) -> ev.HumanAnswered:
        """Wait for a person. The answer is true if they approved; `.text` has their words.

        It raises `TimeoutError` if nobody has answered within `timeout`.
        """
        until = waits.deadline(timeout)
        asked = ev.HumanAsked("question", question, until=until, step=self._scope.next_key())
        self._scope.journal.look_up(asked)
        return await waits.wait_for_human(self._scope, asked)

    async def sleep(self, duration: waits.Duration) -> None:
        """Wait for some seconds or a timedelta, or until a datetime.

        The run ends as "waiting" meanwhile. A worker, such as `agent.work()`, must run to wake it.
        """
        await self._wait("", 0 if duration is None else duration)

    async def wait(self, signal: str, *, timeout: waits.Duration | None = None) -> Any:
        """Return the value of `session.signal(signal, value)`, which may have come already.

        It raises `TimeoutError` if the signal was not sent within `timeout`.
        """
        if not (isinstance(signal, str) and signal):
            raise ConfigError(f"A signal's name is text, not {signal!r:.80}.")
        if not (ended := await self._wait(signal, timeout)).key:
            raise TimeoutError(f"The signal {signal!r} did not come in time.")
        return to_plain(ended.value)

    async def _wait(self, signal: str, timeout: waits.Duration | None) -> ev.WaitEnded:
        wanted = ev.WaitStarted(signal, waits.deadline(timeout), step=self._scope.next_key())
        self._scope.journal.look_up(wanted)
        return await waits.wait(self._scope, wanted)

    def patched(self, name: str) -> bool:
        """Guard a change to `solve`: write `if run.patched("a name"):` around the new steps.

        It is false for a run that passed this place before the change, and true for all others.
        """
        scope, run = self._scope, self._scope.state.run
        if name not in (known := scope.execution.patches):
            known[name] = name in run.patches or not _is_past(scope)
            if known[name] and name not in run.patches:
                scope.journal.annotate(ev.Patched(name, step=scope.key))
        return known[name]

    def child(
        self,
        name: str,
        *,
        history: bool = False,
        skill: bool = True,
        llm: Any = None,
        system_prompt: str | None = None,
        is_answer: bool = False,
    ) -> "Run":
        """Open a scope with its own transcript, which begins with the earlier turns if `history`.

        With `skill=False` it does not get the text of the skill that the run was given. `llm` and
        `system_prompt` take the place of the agent's. Budgets and permissions stay the same.
        With `is_answer=True`, the text that it streams is marked as the answer.
        """
        scope = self._scope.inner(self._scope.open(name, inherits=history))
        scope.answers = is_answer and self._scope.agents[-1].answers
        if not skill:
            scope.guidance = ""
        if llm is not None:
            model, options = scope.spec.connect(llm)
            scope.spec = dataclasses.replace(
                scope.spec, model=model, model_options=options, window=None
            )
        if system_prompt is not None:
            scope.spec = dataclasses.replace(scope.spec, instructions=system_prompt)
        return Run(scope)

    async def parallel(self, *jobs: Awaitable[T]) -> list[T]:
        """Await jobs side by side, and return their results in order.

        The steps that a job takes through this `Run` get numbers and a transcript of their own.
        """

        async def in_scope(job: Awaitable[T], scope: Scope) -> T:
            outside = _job_scopes.set({**(_job_scopes.get() or {}), self._home: scope})
            try:
                return await job
            finally:
                _job_scopes.reset(outside)

        scopes = [self._scope.inner(self._scope.next_key()) for _ in jobs]
        return await together(map(in_scope, jobs, scopes))


def _output(output_type: Any) -> OutputType | None:
    if output_type is None or isinstance(output_type, OutputType):
        return output_type
    return OutputType(output_type)


async def _loop_alone(scope: Scope, task: str, options: LoopOptions) -> Any:
    if scope.busy:
        raise ConfigError(
            "Two model calls overlap in one transcript. Use run.parallel, which gives each job "
            "its own scope."
        )
    scope.busy, scope.aside = True, bool(options.until) or options.output is not scope.spec.output
    try:
        return await loop(scope, task, options)
    finally:
        scope.busy = scope.aside = False


async def _answer(scope: Scope, value: Any) -> Outcome:
    """Check what `solve` returned. If it is not of the output type, the model restates it."""
    text = as_text(to_plain(value))
    if not (output := scope.spec.output):
        return Outcome("done", "" if value is None else text, value)
    accepted = scope.execution.accepted
    answer = None
    if not isinstance(scope.logged_next, ev.ScopeOpened):  # else the log has the model restate it
        went_on = _is_past(scope) or bool(scope.parent and scope.parent.logged_next)
        answer = output.as_answer(value, accepted.get(id(value)), again=went_on)
        with contextlib.suppress(ValueError):
            answer = answer or output.read(text, again=went_on)
    if answer is None:
        inner = scope.inner(scope.open("output"))
        value = await loop(inner, f"Restate this:\n{text}", LoopOptions(output=output))
        answer = accepted[id(value)]
    accepted[id(answer.value)] = answer  # an enclosing agent may return it too
    text, needed = output.to_log(answer)
    return Outcome("done", text, answer.value, output=needed)


async def _partial_answer(limit: Limit, task: str) -> str:
    """Ask the model, without tools, to conclude from what it has when a limit is reached."""
    scope, spec, key = limit.scope, limit.scope.spec, limit.scope.next_key()
    question = Message("user", _CLOSING.format(reason=limit.reason, task=task[:2000]))
    prompt = Prompt(spec.model, [*limit.unsent, question], spec.system, options=spec.model_options)
    if scope.last_prompt and scope.last_prompt.replaces:
        prompt.system, prompt.replaces = "", True
        if not limit.unsent:  # a resumed run has this question, and its answer, in the transcript
            logged = scope.state.run.steps.get(key)
            end = (
                logged.opened.keep if logged and isinstance(logged.opened, ev.ModelAsked) else None
            )
            prompt.messages = [*scope.state.transcript(scope.key, True).messages[:end], question]
    with contextlib.suppress(ModelError):
        reply = await infer(scope, key, prompt, past_limit=True)
        if reply.content.strip() and not reply.fault:
            return reply.content
    ends = (step.ended for step in scope.state.run.steps.values() if step.started)
    texts = [e.response.text for e in ends if isinstance(e, ev.ToolFinished) and e.response.ok]
    last = f" The last result was: {texts[-1][:500]}" if texts else ""
    return f"Stopped at {limit.reason}, and the model gave no conclusion.{last}"
