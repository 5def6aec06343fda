"""The one way to run a tool, whoever proposes the call.

Resolve, check that it was offered, validate, judge, commit "started", execute under a time limit,
shape the observation, commit "finished". A resumed call enters at the top and skips what is logged.
"""

import asyncio
import contextlib
import difflib
import hashlib
import uuid

from msgspec.structs import replace

from ..context.excerpts import excerpt, whole_text
from ..contracts import events as ev
from ..contracts.messages import ToolCall
from ..contracts.observation import ToolError, ToolErrorCode, ToolResponse
from ..permission.policy import Verdict, strictest
from ..session.codec import as_stored, clean
from ..session.repeats import fingerprint, signature
from ..session.state import Step
from ..tools.base import Tool
from ..tools.results import to_failure
from . import budget
from .journal import Halted, Suspended
from .menu import HAS_ARTIFACTS, Delegation, Menu
from .people import answer_to
from .scope import Scope, current_scope
from .tool_context import CallContext

_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_REPEATED = (
    "You already made this call and got this result. Use it, or do something different; "
    "another repeat ends the run."
)


async def call_tool(
    scope: Scope, key: str, call: ToolCall, menu: Menu, slot: int | None = None, code: bool = False
) -> ToolResponse:
    """`code`: the result goes to the agent's code and not to a model, so it is left whole."""
    journal = scope.journal
    proposal = ev.ToolProposed(
        call.name, call.arguments, slot, "code" if code else "model", step=key
    )
    step = journal.recall(proposal)
    budget.replay_limit(scope, step)
    if step is None:
        if not journal.strict:
            budget.guard_call(scope, key)
        journal.add(proposal)
    attempt = _Attempt(scope, scope.state.run.steps[key], call, menu)
    if journal.strict:
        return await attempt.replay()
    if isinstance(attempt.step.outcome, ev.ToolFinished):
        return attempt.step.outcome.response
    with journal.working():
        return await attempt.advance()


class _Attempt:
    def __init__(self, scope: Scope, step: Step, call: ToolCall, menu: Menu) -> None:
        assert isinstance(step.opened, ev.ToolProposed)
        self.scope, self.journal, self.step = scope, scope.journal, step
        self.proposal, self.key = step.opened, step.opened.step
        self.call, self.menu, self.tool = call, menu, menu.tools.get(call.name)
        self.delegates = isinstance(self.tool, Delegation)

    @property
    def in_doubt(self) -> bool:
        """Whether an unsafe start is logged, and nothing after it."""
        return bool(self.step.started and not self.step.started.repeatable)

    async def advance(self) -> ToolResponse:
        step, tool = self.step, self.tool
        if step.question and step.answer is None:
            raise Suspended  # whatever today's policy says: resuming is never consent
        if step.answer is not None and not step.answer.approved:
            return self.refuse(_denial(step.answer))
        verdict, refusal = self.judge()
        if not step.verdict or (step.verdict.action, step.verdict.rule) != verdict:
            self.journal.add(ev.ToolJudged(*verdict, step=self.key))
        if refusal:
            return self.refuse(refusal)
        assert tool
        alone = not self.menu.is_parallel(tool.name)
        async with self.scope.effects if alone else contextlib.nullcontext():
            if self.in_doubt and step.answer is None:
                if found := await self.reconcile(tool):
                    return self.finish(found)
            elif step.answer is None and not step.started:
                if signature(self.proposal) in self.scope.state.doubts:
                    self.ask_about_doubt("An earlier, equal call was cut short")
                if verdict.action == "ask":
                    self.ask("approval", f"Run {tool.name}? ({verdict.rule})")
            return await self.execute(tool)

    def judge(self) -> tuple[Verdict, ToolResponse | None]:
        """The verdict and, if nothing may run, what the model is told."""
        call, tool, menu = self.call, self.tool, self.menu
        if tool is None:
            return Verdict("deny", "no such tool"), _no_such_tool(call.name, menu)
        policies = [agent.kit.policy for agent in self.scope.agents]
        understood = tool.read_arguments(call.arguments)  # rules must see what the tool will see
        verdict = strictest(policy.judge(tool, understood) for policy in policies)
        unseen = self.proposal.slot is not None and tool.name not in menu.offered
        if unseen and verdict.action != "deny":
            verdict = Verdict("deny", "it was not offered in this request")
        if verdict.action == "deny":
            message = f"{tool.name} may not run: {verdict.rule}."
            return verdict, ToolResponse.error(ToolErrorCode.PERMISSION_DENIED, message)
        try:
            if call.fault:
                raise ToolError(ToolErrorCode.INVALID_PARAM, call.fault)
            tool.check_arguments(call.arguments)
        except ToolError as error:
            return Verdict("deny", "invalid arguments"), error.response
        return verdict, None

    def ask(self, kind: ev.QuestionKind, question: str) -> None:
        call = self.proposal
        answer_to(
            self.scope, ev.HumanAsked(kind, question, call.tool, call.arguments, step=self.key)
        )

    def ask_about_doubt(self, what: str) -> None:
        advice = "Check whether it took effect; approve to run it again, or deny to go on without"
        self.ask("unknown_outcome", f"{self.call.name}: outcome unknown. {what}. {advice}.")

    async def reconcile(self, tool: Tool) -> ToolResponse | None:
        """The result of an interrupted call, or None if it had no effect. Else a person decides."""
        why = "It was started, and the run stopped before it finished"
        if tool.reconcile:
            try:
                async with asyncio.timeout(tool.timeout):
                    return await tool.reconcile_call(self.call.arguments, self.context())
            except Exception as error:
                why += f", and its reconcile function failed ({error!r})"
        self.ask_about_doubt(why)
        return None

    def context(self) -> CallContext:
        inner = Scope(self.journal, self.key, self.scope.kit, self.scope)
        if not self.delegates:
            inner.effects = asyncio.Lock()  # this call holds the outer one
        return CallContext(inner, self.step.started.idempotency_key if self.step.started else "")

    async def execute(self, tool: Tool) -> ToolResponse:
        earlier, reads = self.step.started, tool.risk == "read"
        idempotency_key = earlier.idempotency_key if earlier else uuid.uuid4().hex
        repeatable = reads or tool.idempotent or self.delegates
        self.journal.add(ev.ToolStarted(idempotency_key, repeatable, reads, step=self.key))
        if repeatable:
            self.journal.commit()
        else:
            await self.journal.commit_durably()

        context = self.context()
        # A sub-agent watches the clock itself, step by step.
        seconds = tool.timeout if self.delegates else budget.seconds_left(self.scope, tool.timeout)
        outside, unknown = current_scope.set(context.scope), False
        try:
            async with asyncio.timeout(seconds):
                response = await tool.execute_call(self.call.arguments, context)
            context.scope.left = True
        except TimeoutError:
            message = f"{tool.name} did not finish within {seconds:.3g} seconds."
            response = ToolResponse.error(ToolErrorCode.TIMEOUT, message, retryable=repeatable)
            unknown = not repeatable  # a thread cannot be killed, so it may still take effect
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            response = to_failure(error)  # it came from something that the tool awaited
        except budget.Limit as limit:
            message = f"{tool.name} was stopped at {limit.reason}."
            response = ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message)
            unknown = not repeatable
        finally:
            current_scope.reset(outside)
            context.scope.halt = Halted()  # a thread that is left running takes no more steps
        for name, value in context.notes.items():
            self.scope.note(name, value)
        return self.finish(response, unknown)

    def refuse(self, response: ToolResponse) -> ToolResponse:
        return self.finish(response, self.in_doubt)

    def finish(self, response: ToolResponse, unknown: bool = False) -> ToolResponse:
        if unknown:
            response = replace(response, text=f"{response.text} {_UNKNOWN}")
        artifact, polling = "", bool(self.tool and self.tool.polling)
        if self.proposal.by == "model":
            response, artifact = self.fit(response)
            seen = fingerprint(self.proposal, as_stored(ev.ToolFinished(response)).response)
            if self.scope.tally.repeats.since_change[seen] + 1 >= budget.WARN_AT_REPEAT:
                response = replace(response, warning=_REPEATED)
        event = self.journal.add(
            ev.ToolFinished(response, artifact, unknown, polling, step=self.key)
        )
        self.journal.commit()
        return event.response

    def fit(self, response: ToolResponse) -> tuple[ToolResponse, str]:
        """Cut a result to the tool's budget, and keep the whole as an artifact."""
        room = (self.tool or Tool).max_output
        if len(response.to_message()) <= room:
            return response, ""
        whole = clean(whole_text(response))
        artifact = f"result-{hashlib.sha256(whole.encode()).hexdigest()[:10]}"
        with self.journal.storing():
            self.journal.store.put_artifact(self.journal.session, artifact, whole)
        self.scope.note(HAS_ARTIFACTS, True)
        return excerpt(response, whole, artifact, room), artifact

    async def replay(self) -> ToolResponse:
        """Judge the call afresh, and follow a sub-agent's steps, but cause no effect."""
        logged, (verdict, _) = self.step.verdict, self.judge()
        if logged and logged.action != verdict.action:
            was, now = f"{logged.action} ({logged.rule})", f"{verdict.action} ({verdict.rule})"
            self.journal.mismatch(self.key, f"the verdict changed from {was} to {now}")
        if self.tool and self.delegates and self.step.started:
            with contextlib.suppress(budget.Limit):
                await self.tool.execute_call(self.call.arguments, self.context())
        if isinstance(self.step.outcome, ev.ToolFinished):
            return self.step.outcome.response
        raise Suspended  # the log ends here


def _denial(answer: ev.HumanAnswered) -> ToolResponse:
    reason = f" Their reason: {answer.text}" if answer.text else ""
    return ToolResponse.error(
        ToolErrorCode.PERMISSION_DENIED, f"The user denied this call.{reason}"
    )


def _no_such_tool(name: str, menu: Menu) -> ToolResponse:
    names = difflib.get_close_matches(name[:100], menu.offered, n=30, cutoff=0)
    advice = f"Call one of: {', '.join(names)}." if names else "Answer without tools."
    message = f"There is no tool named {name[:100]!r}."
    return ToolResponse.error(ToolErrorCode.NOT_FOUND, message, suggestion=advice)
