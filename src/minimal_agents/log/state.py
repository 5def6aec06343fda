"""State is the log, folded one event at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..contracts import events as ev
from ..contracts.events import lineage, parent_of
from ..contracts.messages import Message, Usage
from ..contracts.tools import ToolSpec
from .loop_detection import Repeats
from .transcript import INTERRUPTED, Transcript

Outcome = ev.ModelAnswered | ev.ModelFailed | ev.ToolFinished | ev.Recorded | ev.LimitReached


@dataclass(slots=True)
class Step:
    """How far one step has come."""

    opened: ev.Event
    notes: Mapping[str, Any]  # as they stood when it opened
    system: str = ""
    menu: int = 0
    decision: str = ""
    verdict: ev.ToolJudged | None = None
    question: ev.HumanAsked | None = None
    answer: ev.HumanAnswered | None = None  # cleared by the start that uses it
    started: ev.ToolStarted | None = None
    outcome: Outcome | None = None


@dataclass(slots=True)
class Tally:
    """What a scope has spent. Turns and repeats are its own; the rest includes its children's."""

    opened_at: float = 0.0
    turns: int = 0
    tool_calls: int = 0
    usage: Usage = field(default_factory=Usage)
    repeats: Repeats = field(default_factory=Repeats)


class RunState:
    """The latest run. Earlier ones leave only their conversation behind."""

    def __init__(self, started: ev.RunStarted) -> None:
        self.started = started
        self.ended: ev.RunEnded | None = None
        self.steps: dict[str, Step] = {}
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.transcripts: dict[tuple[str, bool], Transcript] = defaultdict(Transcript)
        self.histories: dict[str, list[Message]] = {}  # by the scope of each agent
        self.notes: dict[str, Any] = {}  # those made in this run
        self.summaries: Counter[str] = Counter()  # by the step that needed them
        self.spoke = False  # whether its input has joined the conversation
        self.idle = started.time  # the moment it began, moved on by every pause

    @property
    def finished(self) -> bool:
        return self.ended is not None and self.ended.status in ("done", "limit")

    @property
    def pending(self) -> list[ev.HumanAsked]:
        return [s.question for s in self.steps.values() if s.question and s.answer is None]

    def effects(self, scope: str) -> str:
        """The calls inside a scope that may have changed something, in words for a model."""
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

    def clock(self, now: float) -> float:
        """Seconds of work so far. Time spent waiting or crashed does not count."""
        return now - self.idle


class State:
    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.seq = 0
        self.time = 0.0
        self.run = RunState(ev.RunStarted("", "", step="0"))
        self.run.spoke = True
        self.turns: list[Message] = []  # inputs and answers alone
        self.conversation = Transcript()
        self._own_conversation = Transcript()  # of an agent that builds its requests itself
        self.menus: list[tuple[ToolSpec, ...]] = [()]
        self.notes: Mapping[str, Any] = {}  # replaced, never changed, so that steps can keep them
        self.doubts: set[str] = set()  # unsafe calls that may or may not have taken effect
        self.keys: dict[str, ev.RunStarted] = {}  # by their senders' idempotency keys
        for event in events:
            self.apply(event)

    def transcript(self, scope: str, own: bool = False) -> Transcript:
        """A run's transcript is the conversation. `own`: the one that the agent's code keeps."""
        if "." in scope:
            return self.run.transcripts[scope, own]
        return self._own_conversation if own else self.conversation

    def transcript_of(self, asked: ev.ModelAsked) -> Transcript:
        return self.transcript(parent_of(asked.step), own=asked.keep is not None)

    def history(self, scope: str) -> list[Message]:
        """The earlier turns of the agent that works in a scope."""
        histories = self.run.histories
        return next(histories[key] for key in lineage(scope) if key in histories)

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.ModelAsked() | ev.ModelAnswered() | ev.ModelFailed() | ev.Decided():
                self._model(event)
            case ev.ToolProposed() | ev.ToolJudged() | ev.ToolStarted() | ev.ToolFinished():
                self._tool(event)
            case ev.RunStarted() | ev.RunResumed() | ev.RunEnded():
                self._run(event)
            case ev.Forked() | ev.Rewound():
                self.run.idle += event.time - self.time
                newest = max((step.opened.seq for step in self.run.steps.values()), default=0)
                for step in self.run.steps.values():
                    if step.answer and (step.verdict or step.answer.seq > newest):
                        step.answer = None  # not yet acted on, and given for another branch
            case ev.ScopeOpened():
                self._step(event)
                self.run.tallies[event.step].opened_at = self.run.clock(event.time)
                if event.history is not None:
                    self.run.histories[event.step] = event.history
                if event.inherits:
                    self.transcript(event.step).messages += self.history(event.step)
            case ev.HumanAsked():
                step = self._step(event)
                step.question, step.answer = event, None
            case ev.HumanAnswered():
                self._step(event).answer = event
            case ev.Recorded() | ev.LimitReached():
                self._step(event).outcome = event
            case ev.Compacted():
                transcript = self.transcript(parent_of(event.step), event.own)
                earlier = transcript.fold.summarised if transcript.fold else 0
                self.run.summaries[event.step] += event.summarised != earlier
                transcript.fold = event
            case ev.MenuDefined():
                self.menus.append(event.tools)
            case ev.Noted():
                self.notes = {**self.notes, event.key: event.value}
                self.run.notes[event.key] = event.value
        self.seq, self.time = event.seq, event.time

    def _step(self, event: ev.Event) -> Step:
        steps = self.run.steps
        if event.step not in steps:
            steps[event.step] = Step(event, self.notes)
        return steps[event.step]

    def _run(self, event: ev.RunStarted | ev.RunResumed | ev.RunEnded) -> None:
        run, conversation = self.run, self.conversation
        match event:
            case ev.RunStarted():
                self._close_unfinished()
                self.run = RunState(event)
                if event.key:
                    self.keys[event.key] = event
                if event.history is not None:
                    self.turns = list(event.history)
                    self.conversation = Transcript(list(event.history))
                self.run.histories[event.step] = self.turns
            case ev.RunResumed():
                run.ended = None
                run.idle += event.time - self.time
            case ev.RunEnded(status="done" | "limit"):
                run.ended = event
                self._speak()
                answer = Message("assistant", event.text)
                last = conversation.messages[-1]
                if (last.role, last.content.strip()) != ("assistant", event.text.strip()):
                    conversation.messages.append(answer)
                usual = [Message("user", run.started.input), answer]
                turn = usual if event.turn is None else event.turn
                self.turns = self.turns[: event.keep] + turn
            case ev.RunEnded(status="cancelled"):
                run.ended = event
                run.withdraw_questions(event.step)
            case ev.RunEnded():
                run.ended = event

    def _close_unfinished(self) -> None:
        """A turn with no answer joins the history if it had effects, so that no one redoes them."""
        run, unspoken = self.run, not self.run.spoke
        self._speak()
        if not run.finished and (effects := run.effects(run.started.step)):
            notice = Message("assistant", f"[This turn was cut short. {effects}]")
            self.turns = [*self.turns, Message("user", run.started.input), notice]
            if unspoken:
                self.conversation.messages.append(notice)

    def _speak(self) -> None:
        """Add the input to the conversation, for a run that did all its work in other scopes."""
        if not self.run.spoke:
            self.conversation.messages.append(Message("user", self.run.started.input))
            self.run.spoke = True

    def _model(self, event: ev.ModelAsked | ev.ModelAnswered | ev.ModelFailed | ev.Decided) -> None:
        step, scope = self._step(event), parent_of(event.step)
        assert isinstance(step.opened, ev.ModelAsked)
        transcript = self.transcript_of(step.opened)
        match event:
            case ev.ModelAsked():
                transcript.ask(event, self.run.started)
                step.system, step.menu, step.outcome = transcript.system, event.menu, None
                step.notes = self.notes
                if event is step.opened:  # not a second try
                    tally = self.run.tallies[scope]
                    tally.turns += 1
                    tally.repeats.next_turn()
                self.run.spoke |= transcript is self.conversation
            case ev.ModelAnswered():
                step.outcome = event
                transcript.answer(event.response)
                for key in lineage(scope):
                    self.run.tallies[key].usage += event.response.usage
            case ev.ModelFailed():
                step.outcome = event
            case ev.Decided():
                step.decision = event.decision

    def _tool(
        self, event: ev.ToolProposed | ev.ToolJudged | ev.ToolStarted | ev.ToolFinished
    ) -> None:
        step, scope = self._step(event), parent_of(event.step)
        call = step.opened
        assert isinstance(call, ev.ToolProposed)
        match event:
            case ev.ToolProposed():
                for key in lineage(scope):
                    self.run.tallies[key].tool_calls += 1
            case ev.ToolJudged():
                step.verdict = event
            case ev.ToolStarted():
                step.started, step.question, step.answer = event, None, None
                if event.effect:
                    self.doubts.add(event.effect)
                if call.slot is not None:
                    self.transcript(scope).fill(call.slot, INTERRUPTED)
            case ev.ToolFinished():
                step.outcome, step.question, step.answer = event, None, None
                if step.started and not event.unknown:
                    self.doubts.discard(step.started.effect)
                if f"{event.step}.1" in self.run.steps:
                    self.run.withdraw_questions(event.step)
                if call.slot is not None:
                    self.transcript(scope).fill(call.slot, event.response)
                if call.by == "model" and not event.polling:
                    wrote = bool(step.started and not step.started.reads_only and event.response.ok)
                    self.run.tallies[scope].repeats.count(call, event.response, wrote)
