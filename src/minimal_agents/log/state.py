"""A session's state, which is made by folding its log one event at a time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.errors import StoreError
from ..contracts.events import lineage, parent_of
from ..contracts.messages import NOTICE, Message, Usage
from ..contracts.result import Result
from ..contracts.tools import ToolSpec
from ..stores.codec import metadata_of
from .loop_detection import Repeats, Successes, got_earlier_result
from .rewinds import Keyed, outlasting
from .script_effects import result_if_cut_short
from .transcript import DEFERRED, INTERRUPTED, Transcript, Turns
from .variables import BACKGROUND, SKILL, THINKING, Variables

StepEnd = (
    ev.ModelAnswered | ev.ModelFailed | ev.ToolFinished | ev.Recorded | ev.LimitReached | ev.Checked
)
_ModelEvent = ev.ModelAsked | ev.ModelAnswered | ev.ModelFailed | ev.Decided
_ToolEvent = ev.ToolProposed | ev.ToolJudged | ev.ToolStarted | ev.ToolFinished

_REFUSED = Message("user", "[This message was refused.]")
_MOST_PARTIAL_TEXT = 8000  # characters of an unfinished run's text that stay in the history


def start_key(key: str) -> str:
    """Return the name of a message with this idempotency key, in the inbox and in `State.keys`."""
    return f"start {key}"


def resume_key(key: str) -> str:
    """Like `start_key`, for a resume."""
    return f"resume {key}"


def outcome_keys(session: str) -> tuple[str, str]:
    """Return the names that the last message of the background call in `session` may have."""
    return start_key(f"{session} ended"), start_key(f"{session} cancelled")


@dataclass(slots=True)
class Step:
    """The events of one step so far."""

    opened: ev.Event
    variables: Variables  # as they were when it opened
    system: str = ""
    menu: int = 0
    decision: str = ""
    verdict: ev.ToolJudged | None = None
    question: ev.HumanAsked | None = None
    answer: ev.HumanAnswered | None = None  # cleared by the start that uses it
    started: ev.ToolStarted | None = None
    ended: StepEnd | None = None
    approval: ev.HumanAnswered | None = None  # the latest, with any changed arguments
    wait: ev.WaitStarted | None = None
    woke: ev.WaitEnded | None = None


@dataclass(slots=True)
class ScopeUsage:
    """What a scope has spent. Tool calls and tokens include those of the scopes inside it."""

    opened_at: float = 0.0
    turns: int = 0
    tool_calls: int = 0
    tokens: Usage = field(default_factory=Usage)
    repeats: Repeats = field(default_factory=Repeats)
    calling: str = "native"  # how the tools were offered for its latest reply


class RunState:
    """The latest run. Of earlier runs, only the conversation stays in the state."""

    def __init__(self, started: ev.RunStarted) -> None:
        self.started = started
        self.settings = started.settings  # the command's, as of the latest resume that had any
        self.ended: ev.RunEnded | None = None
        self.steps: dict[str, Step] = {}
        self.usage: dict[str, ScopeUsage] = defaultdict(ScopeUsage)
        self.transcripts: dict[tuple[str, bool], Transcript] = defaultdict(Transcript)
        self.histories: dict[str, Turns] = {}  # by the scope of each agent
        self.noted: dict[str, Any] = {}  # what its `noted` events say, so none is logged twice
        self.skill = self.thinking = ""  # the skill that it last activated, and its thought
        self.steers: dict[str, list[Message]] = {}  # by the model call that each one joined
        self.steered_at_start = False  # the first of them came before the model called any tool
        self.objections: dict[str, ev.Checked] = {}  # by the part of its step before the name
        self.refused_steering: ev.Checked | None = None
        self.patches: set[str] = set()
        self.successes = Successes()
        self.cancelled_at = 0  # the seq of its latest cancel
        self.summaries: Counter[str] = Counter()  # by the step that needed them
        self.input_appended = not started.seq  # whether its input is in the conversation
        self.steers_appended = False
        self.partial = ""  # what the model had streamed when it was stopped
        self.rewound = False  # it was rewound to its middle, and goes on only if it is resumed
        self.overflowed = False  # whether a server has found one of its requests too long
        self.idle = started.time  # its start time, moved later by each pause; see `clock`

    @property
    def finished(self) -> bool:
        """Whether the run gave an answer. Any other run can be resumed."""
        return self.ended is not None and self.ended.status in ("done", "limit", "refused")

    @property
    def pending(self) -> list[ev.HumanAsked]:
        """The questions that wait for a person."""
        return [s.question for s in self.steps.values() if s.question and s.answer is None]

    @property
    def waits(self) -> list[ev.WaitStarted]:
        """The signals and times that it waits for."""
        if self.ended and self.ended.status == "cancelled":
            return []
        return [s.wait for s in self.steps.values() if s.wait and not s.woke]

    @property
    def is_waiting(self) -> bool:
        return bool(self.pending or self.waits)

    @property
    def wake_time(self) -> float | None:
        """When its next timer is due, if it has one."""
        times = [*(wait.until for wait in self.waits), *(asked.until for asked in self.pending)]
        return min((until for until in times if until is not None), default=None)

    @property
    def inputs(self) -> list[Message]:
        """The messages that this run has taken, from the user or from background work."""
        first = Message("user", self.started.input, origin=NOTICE if self.started.notice else "")
        turns = list(self.steers.values())
        early = turns.pop(0) if self.steered_at_start else []
        return [*self.in_order([first], early), *chain(*turns)]

    def in_order(self, task: list[Message], taken: list[Message]) -> list[Message]:
        """Join a task and what was in the inbox when work on it began. Notices came before it."""
        if not task or self.started.notice:
            return [*task, *taken]
        notices = [message for message in taken if message.origin == NOTICE]
        return [*notices, *task, *(message for message in taken if message.origin != NOTICE)]

    def is_agents_own(self, key: str) -> bool:
        """Whether a step is the agent's own, and not inside a tool call, check or summary."""
        if ev.is_named(key):
            return False
        outer = (self.steps.get(scope) for scope in lineage(key)[1:])
        return all(step is None or isinstance(step.opened, ev.ScopeOpened) for step in outer)

    def drop_unchecked(self) -> bool:
        """Drop each message whose check was cut short. Return whether the run's input is one."""
        if self.finished or not self.started.checks_input:
            return False
        for key, taken in self.steers.items():
            if key not in self.steps and taken and taken[-1].origin != NOTICE:
                taken.pop()
        went_on = self.steers or not all(map(ev.is_named, self.steps))
        return not (self.started.notice or went_on)

    def has_scope(self, name: str) -> bool:
        opened = (step.opened for step in self.steps.values())
        return any(isinstance(event, ev.ScopeOpened) and event.name == name for event in opened)

    def describe_effects(self, scope: str) -> str:
        """Tell a model which calls inside a scope may have changed something."""
        calls = [
            f"{call.tool}({call.arguments!s:.200})"
            for key, step in self.steps.items()
            if key.startswith(f"{scope}.") and step.started and not step.started.reads_only
            if isinstance(call := step.opened, ev.ToolProposed)
        ]
        return f"These calls were already made: {', '.join(calls[-20:])}." if calls else ""

    def withdraw_questions(self, scope: str) -> None:
        for asked in self.pending:
            if asked.step.startswith(f"{scope}."):
                self.steps[asked.step].question = None

    def stop_waiting(self, scope: str) -> None:
        """Withdraw the questions and waits inside a step that has ended."""
        self.withdraw_questions(scope)
        for wait in self.waits:
            if wait.step.startswith(f"{scope}."):
                self.steps[wait.step].wait = None

    def clock(self, now: float) -> float:
        """Return the seconds of work so far. Time spent waiting or crashed does not count."""
        return now - self.idle


class State:
    """Everything that the runtime knows about a session. Only `apply` changes it."""

    def __init__(self) -> None:
        self.seq = 0
        self.time = 0.0
        self.run = RunState(ev.RunStarted("", "", step="0"))
        self.turns = Turns()
        self.conversation = Transcript()
        self.replaced_conversation = Transcript()
        self.menus: list[tuple[ToolSpec, ...]] = [()]
        self.variables = Variables()
        self.notes: dict[str, Any] = {}  # what tools have noted
        # Unsafe calls that may have happened without the model knowing: the `attempt` of each one's
        # start, by its `effect`. An equal call asks a person first.
        self.unknown_effects: dict[str, str] = {}
        # By a sender's idempotency key: the seq of the run that it went to, and a digest of it.
        self.keys: dict[str, tuple[int, str]] = {}
        self.metadata: dict[str, Any] = {}
        self.spent = Usage()  # by all of its runs, but not by a session that it was forked from
        self.checkpointed = 0  # the seq of the latest checkpoint

    @property
    def is_open(self) -> bool:
        """Whether the latest run has not ended. It is being advanced, or was interrupted."""
        return bool(self.run.started.seq) and self.run.ended is None and not self.run.rewound

    def transcript(self, scope: str, replaced: bool = False) -> Transcript:
        """Return a scope's transcript. That of a run's outermost scope is the conversation.

        Requests that replace the messages, and do not append to them, have a transcript apart.
        """
        if "." in scope:
            return self.run.transcripts[scope, replaced]
        return self.replaced_conversation if replaced else self.conversation

    def transcript_of(self, asked: ev.ModelAsked) -> Transcript:
        return self.transcript(parent_of(asked.step), asked.keep is not None)

    def history(self, scope: str) -> list[Message]:
        """Return the earlier turns of the agent that works in a scope."""
        histories = self.run.histories
        return next(histories[key] for key in lineage(scope) if key in histories).messages

    def background_calls(self) -> list[str]:
        """Return the session of each background call whose outcome has not joined this one."""
        sessions = (value for key, value in self.notes.items() if key.startswith(BACKGROUND))
        return [each for each in sessions if self.keys.keys().isdisjoint(outcome_keys(each))]

    def result(self, session: str) -> Result | None:
        """Return how the latest run ended, or None if it has not, as after a crash."""
        run = self.run
        if run.ended is None:
            return None
        return Result(
            run.ended.status,
            run.ended.text,
            session,
            run.usage[run.started.step].tokens,
            run.pending,
            thinking=run.thinking,
            skill=run.skill or run.started.options.get("skill"),
            waits=run.waits,
        )

    def fold(self, events: Sequence[ev.Event], session: str) -> "State":
        """Apply events that were read from a store. If one is a rewind, give the whole log."""
        last_rewind = next((e for e in reversed(events) if isinstance(e, ev.Rewound)), None)
        for event in ev.without_rewound(events) if last_rewind else events:
            try:
                self.apply(event)
                if event is last_rewind:
                    self._outlast([earlier for earlier in events if earlier.seq <= event.seq])
            except (AssertionError, LookupError) as error:
                raise StoreError(
                    f"The log of session {session!r} is damaged: event {event.seq} does not follow "
                    "from those before it. Restore the store from a backup, or start a new session."
                ) from error
        return self

    def _outlast(self, events: Sequence[ev.Event]) -> None:
        facts, started = outlasting(events), self.run.started
        for effect, attempt in facts.unknown_effects.items():  # a rewound attempt is the later one
            self.unknown_effects[effect] = attempt or self.unknown_effects.get(effect, "")
        for event, run in facts.keyed:
            if not getattr(event, "notice", None):  # the model may need a rewound outcome again
                self._keep_key(event, run)
        self.run.usage[started.step].tokens = facts.spent[started.seq]
        self.metadata, self.spent = metadata_of(events), facts.total

    def _take_notice(self, notice: ev.Notice) -> None:
        for effect in notice.unknown_effects:
            self.unknown_effects.setdefault(effect, "")
        self.variables = self.variables.with_outside(notice.untrusted, notice.has_artifact)

    def _checked(self, event: ev.Checked) -> None:
        """A message that a check refuses never joins the conversation."""
        run, place = self.run, event.step.rpartition(":")[0]
        self._step(event).ended = event
        run.stop_waiting(event.step)
        if event.verdict != "pass":
            run.objections[place] = event
            scope, _, name = place.rpartition(".")
            if name.startswith("steer"):  # then the number of the model call that it joined
                run.refused_steering = event
                run.steers[f"{scope}.{name.removeprefix('steer').partition('-')[0]}"].pop()
            elif name.startswith("history"):  # then its position in the history that was given
                position, turns = int(name.removeprefix("history")), list(self.turns.messages)
                turns[position] = self.conversation.messages[position] = _REFUSED
                self.turns = run.histories[scope] = Turns(turns)

    def _keep_key(self, event: Keyed, run: int) -> None:
        match event:
            case ev.RunStarted(input=text) | ev.Steered(text=text):
                self.keys[start_key(event.key)] = run, digest(text)
            case ev.RunResumed():
                self.keys[resume_key(event.key)] = run, event.request_digest
            case ev.WaitEnded():
                self.keys[f"signal {event.key}"] = run, ""

    def apply(self, event: ev.Event) -> None:
        match event:
            case _ if isinstance(event, _ModelEvent):  # one test costs less than four patterns
                self._model(event)
            case _ if isinstance(event, _ToolEvent):
                self._tool(event)
            case ev.RunStarted() | ev.RunResumed() | ev.RunEnded():
                self._run(event)
            case ev.HumanAsked():
                step = self._step(event)
                step.question, step.answer = event, None
                if not step.started:  # once started, a call keeps the arguments that it ran with
                    step.approval = None
            case ev.HumanAnswered():
                step = self._step(event)
                step.answer = event
                if event.approved:
                    earlier_changes = step.approval.arguments if step.approval else {}
                    step.approval = replace(event, arguments=earlier_changes | event.arguments)
            case ev.WaitStarted():
                step = self._step(event)
                step.wait = event
                if step.started:  # a tool that defers its result has done its own part
                    self.unknown_effects.pop(step.started.effect, None)
                    if (slot := getattr(step.opened, "slot", None)) is not None:
                        self.transcript(parent_of(event.step)).set_result(slot, DEFERRED)
            case ev.WaitEnded():
                step = self._step(event)
                step.woke, step.question = event, None
                if event.key:
                    self._keep_key(event, self.run.started.seq)
            case ev.Steered():
                origin = NOTICE if event.notice else ""
                message = Message("user", event.text, origin=origin, images=event.images)
                if event.notice:
                    self._take_notice(event.notice)
                if not self.run.steers:
                    slots = (getattr(s.opened, "slot", None) for s in self.run.steps.values())
                    self.run.steered_at_start = all(slot is None for slot in slots)
                self.run.steers.setdefault(event.step, []).append(message)
                self.run.successes.take_message(from_user=not event.notice)
                self._keep_key(event, self.run.started.seq)
            case ev.Checked():
                self._checked(event)
            case ev.Patched():
                self.run.patches.add(event.name)
            case ev.UsageAdded():
                self._spend(event.step, event.usage)
            case ev.Forked() | ev.Rewound():
                if isinstance(event, ev.Forked):
                    self.run.partial = event.partial or self.run.partial
                    self.spent = Usage()
                else:
                    self.run.rewound = True
                self.run.idle += event.time - self.time
                newest = max((step.opened.seq for step in self.run.steps.values()), default=0)
                for step in self.run.steps.values():
                    if step.answer and step.question and step.question.calls:
                        step.question = step.answer = None  # the script asks about what is left
                    if step.answer and (step.verdict or step.answer.seq > newest):
                        step.answer = None  # it is not used yet, and was given on another branch
            case ev.ScopeOpened():
                self._step(event)
                self.run.usage[event.step].opened_at = self.run.clock(event.time)
                if event.history is not None:
                    self.run.histories[event.step] = Turns(event.history)
                if event.inherits:
                    self.transcript(event.step).messages += self.history(event.step)
            case ev.Recorded() | ev.LimitReached():
                self._step(event).ended = event
            case ev.Compacted():
                transcript = self.transcript(parent_of(event.step), event.own)
                earlier = transcript.compaction.summarised if transcript.compaction else 0
                self.run.summaries[event.step] += event.summarised != earlier
                transcript.compact(event)
            case ev.MenuDefined():
                self.menus.append(event.tools)
            case ev.Noted():
                self._noted(event)
        self.seq, self.time = event.seq, event.time

    def _step(self, event: ev.Event) -> Step:
        steps = self.run.steps
        if event.step not in steps:
            steps[event.step] = Step(event, self.variables)
        return steps[event.step]

    def _spend(self, scope: str, usage: Usage) -> None:
        self.spent += usage
        for key in lineage(scope):
            self.run.usage[key].tokens += usage

    def _noted(self, event: ev.Noted) -> None:
        run, step = self.run, self.run.steps.get(event.step)
        run.noted[event.key] = event.value
        at_model_call = step is not None and isinstance(step.opened, ev.ModelAsked)
        if variables := self.variables.after(event, at_model_call, run.overflowed):
            self.variables = variables
        elif event.key == SKILL and self.variables.has_skill(event.value):
            run.skill = event.value
        elif event.key == THINKING and run.has_scope(THINKING):
            run.thinking = event.value
        else:
            self.notes[event.key] = event.value

    def _run(self, event: ev.RunStarted | ev.RunResumed | ev.RunEnded) -> None:
        run, conversation = self.run, self.conversation
        match event:
            case ev.RunStarted():
                self._close_unfinished(event.keeps_unfinished)
                self.run, self.metadata = RunState(event), event.metadata or self.metadata
                if event.history is not None:
                    self.turns = Turns(event.history)
                    self.conversation = Transcript(list(event.history))
                self.run.histories[event.step] = self.turns
                if event.notice:
                    self._take_notice(event.notice)
                if event.call:
                    self.variables = self.variables.with_outside(event.call.untrusted)
            case ev.RunResumed():
                run.ended, run.rewound, run.partial = None, False, ""
                run.idle += event.time - self.time
                run.settings = event.settings or run.settings
            case ev.RunEnded(status="refused") if f"{event.step}.input" in run.objections:
                run.ended, run.input_appended = event, True
            case ev.RunEnded(status="done" | "limit" | "refused"):
                run.ended = event
                self._append_input()
                answer = Message("assistant", event.text)
                last = conversation.messages[-1]
                if (last.role, last.content.strip()) != ("assistant", event.text.strip()):
                    conversation.messages.append(answer)
                turn = [*run.inputs, answer] if event.turn is None else event.turn
                self.turns = self.turns.plus(turn, event.keep)
            case ev.RunEnded(status="cancelled"):
                run.ended, run.partial = event, event.partial or run.partial
                run.cancelled_at = event.seq
                run.withdraw_questions(event.step)
            case ev.RunEnded(status="failed"):
                run.ended = event
                for one in (conversation, self.replaced_conversation, *run.transcripts.values()):
                    one.overflowed = None  # the server's window may be raised before a resume
            case ev.RunEnded():
                run.ended = event
        if not isinstance(event, ev.RunEnded) and event.key:
            self._keep_key(event, self.run.started.seq)

    def _close_unfinished(self, keep: bool) -> None:
        """Add a turn that has no answer to the history, if `keep` or if it had effects."""
        run, unknown_to_the_model = self.run, not self.run.input_appended
        if run.drop_unchecked():
            return
        self._append_input()
        for key, step in () if run.finished else run.steps.items():
            slot = getattr(step.opened, "slot", None)
            if slot is not None and (result := result_if_cut_short(key, run.steps)):
                self.transcript(parent_of(key)).set_result(slot, result.to_message())
        effects = "" if run.finished else run.describe_effects(run.started.step)
        if not (keep or effects):
            return

        def notice(*texts: str) -> Message:
            said = "\n\n".join(filter(None, texts))[-_MOST_PARTIAL_TEXT:] if keep else ""
            mark = f"This turn was cut short. {effects}".strip()
            return Message("assistant", f"{said}\n\n[{mark}]".strip())

        ends = (step.ended for key, step in run.steps.items() if run.is_agents_own(key))
        answered = (end for end in ends if isinstance(end, ev.ModelAnswered))
        replies = [end.response.content for end in answered if not end.needs_check]
        whole = notice(*replies, run.partial)
        self.turns = self.turns.plus([*run.inputs, whole])
        if unknown_to_the_model:
            self.conversation.messages.append(whole)
        elif keep and run.partial:
            self.conversation.messages.append(notice(run.partial))

    def _append_input(self) -> None:
        """Add the run's messages that no request of the conversation itself has had."""
        run = self.run
        if not run.input_appended:
            self.conversation.messages += run.inputs
        elif not run.steers_appended:
            for key, taken in run.steers.items():
                if key.count(".") > 1 or key not in run.steps:
                    self.conversation.messages += taken
        run.input_appended = run.steers_appended = True

    def _model(self, event: _ModelEvent) -> None:
        run, step, scope = self.run, self._step(event), parent_of(event.step)
        assert isinstance(step.opened, ev.ModelAsked)
        transcript = self.transcript(scope, step.opened.keep is not None)
        match event:
            case ev.ModelAsked():
                transcript.add_request(event, run.started)
                step.system, step.menu, step.ended = transcript.system, event.menu, None
                step.variables = self.variables
                if event is step.opened:  # not a retry
                    run.usage[scope].turns += 1
                    run.usage[scope].repeats.next_turn()
                run.input_appended |= transcript is self.conversation
            case ev.ModelAnswered(response=response):
                step.ended = event
                transcript.add_reply(response, step.menu)
                run.usage[scope].calling = response.calling
                self._spend(scope, response.usage)
            case ev.ModelFailed():
                step.ended = event
                if event.fault == "overflow":
                    run.overflowed, transcript.overflowed = True, transcript.as_sent(step.menu)
            case ev.Decided():
                step.decision = event.decision

    def _tool(self, event: _ToolEvent) -> None:
        step, scope = self._step(event), parent_of(event.step)
        call = step.opened
        assert isinstance(call, ev.ToolProposed)
        match event:
            case ev.ToolProposed():
                for key in lineage(scope):
                    self.run.usage[key].tool_calls += 1
            case ev.ToolJudged():
                step.verdict, step.variables = event, self.variables
            case ev.ToolStarted():
                step.started, step.question, step.answer = event, None, None  # uses the approval
                if event.effect:
                    self.unknown_effects[event.effect] = event.attempt
                if call.slot is not None:
                    self.transcript(scope).set_result(call.slot, INTERRUPTED)
            case ev.ToolFinished():
                step.ended, step.question, step.answer = event, None, None
                if not event.unknown:
                    effect = step.started.effect if step.started else event.resolved_effect
                    self.unknown_effects.pop(effect, None)
                if f"{event.step}.1" in self.run.steps:
                    self.run.stop_waiting(event.step)
                if call.slot is not None:
                    text, images = event.response.to_message(), event.response.images
                    self.transcript(scope).set_result(call.slot, text, images)
                self.run.successes.add(step.started, event)
                if step.verdict and got_earlier_result(step.verdict):
                    self.run.successes.tell(step.verdict, (scope, self.run.usage[scope].turns))
                elif call.by == "model" and not event.polling:
                    wrote = bool(step.started and not step.started.reads_only and event.response.ok)
                    self.run.usage[scope].repeats.count(call, event.response, wrote)


def digest(text: str) -> str:
    """Return a short value that is equal only for equal texts."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
