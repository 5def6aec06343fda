"""A log as runs and steps, for everything that shows or checks a session.

The server sends these structs as JSON, so they only ever gain fields.
"""

import re
from collections.abc import Callable, Iterable
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from ..contracts import events as ev
from ..contracts.messages import Usage

_Ending = (
    ev.ModelAnswered
    | ev.ModelFailed
    | ev.ToolFinished
    | ev.Recorded
    | ev.LimitReached
    | ev.WaitEnded
    | ev.Checked
)
_Opening = ev.ModelAsked | ev.ToolProposed | ev.ScopeOpened | ev.HumanAsked | ev.WaitStarted
_Instant = ev.Recorded | ev.LimitReached  # one event both opens and ends the step
_BAD_CODE = r"code (-?[1-9]|0, but)"  # "but" tells of a failure inside a pipeline
_BAD_EXIT = re.compile(
    rf"Exit {_BAD_CODE}|Job \d+ \(.*\) (ended with exit {_BAD_CODE}|could not start)"
)


class StepView(Struct):
    """One model call, tool call, scope, question, wait or recorded value, with its events."""

    key: str  # the step's key, such as "2.3"
    opened: _Opening | _Instant  # the event that began the step
    # The number of a model call's latest request, from 1 in the whole log.
    request: int | None = None
    decision: str = ""  # what the loop did with a model call's reply
    verdict: ev.ToolJudged | None = None  # the policy's latest verdict on a tool call
    question: ev.HumanAsked | None = None  # the latest question about this step
    answer: ev.HumanAnswered | None = None  # the answer to that question
    started: ev.ToolStarted | None = None  # the first start of a tool call
    outcome: _Ending | None = None  # the event that ended the step, if it has ended
    events: list[ev.AnyEvent] = []  # all events of this step, in order
    last_seq: int = 0  # the seq of the last event in this step, or in a step inside it
    last_time: float = 0.0  # the Unix time of that event


class RunView(Struct):
    """One run with its steps, as `session.runs()` returns it."""

    key: str  # the run's number, as text
    started: ev.RunStarted  # the event that began the run, which has its input
    # The event that ended it. This is None again once it is resumed.
    ended: ev.RunEnded | None = None
    thinking: str = ""  # the text of its latest `run.think`
    usage: Usage = Usage()  # its tokens and cost
    steps: list[StepView] = []  # its steps in the order in which they began, with the nested ones
    last_seq: int = 0  # the seq of its last event
    last_time: float = 0.0  # the Unix time of that event
    steers: list[ev.Steered] = []  # the messages that came during the run


class RunChanges(Struct):
    """The runs and steps that changed, up to event `seq`. Each replaces the one with its key."""

    seq: int
    complete: bool  # these are all the runs and steps, so drop any others
    runs: list[RunView]


class SessionView:
    """A session's runs, built one event at a time. Only a rewind costs more in a longer log."""

    def __init__(self) -> None:
        self.runs: list[RunView] = []
        self.steps: dict[str, StepView] = {}  # of every run, by key
        self.parent = ""  # the session that this one was forked from
        self.keys: set[str] = set()  # of every message that was taken, also if it was rewound
        self._log: list[ev.Event] = []
        self._requests: dict[int, int] = {}  # request numbers, by seq
        self._rewound_at = 0

    def add(self, event: ev.Event) -> None:
        """Take the next event of the log."""
        self._log.append(event)
        if isinstance(event, ev.ModelAsked):
            self._requests[event.seq] = len(self._requests) + 1
        if isinstance(event, ev.RunStarted | ev.Steered):
            self.keys.add(event.key)
        if isinstance(event, ev.Forked):
            self.parent = event.parent
        if isinstance(event, ev.Rewound):
            self.runs, self.steps, self._rewound_at = [], {}, event.seq
            for kept in ev.without_rewound(self._log):
                self._add_to_run(kept)
        else:
            self._add_to_run(event)

    def caught_up(self, read_after: Callable[[int], list[ev.Event]]) -> "SessionView":
        """This view with the newer events added, or a new view if the session was replaced."""
        events = read_after(self._log[-1].seq - 1 if self._log else 0)
        if self._log and not (events and events.pop(0).time == self._log[-1].time):
            return SessionView().caught_up(read_after)
        for event in events:
            self.add(event)
        return self

    def changes(self, after: int) -> RunChanges:
        """What a reader lacks who has seen the log up to event `after`."""
        seq = self._log[-1].seq if self._log else 0
        if after == 0 or after < self._rewound_at or after > seq:
            return RunChanges(seq, True, self.runs)
        changed = [
            replace(run, steps=[step for step in run.steps if step.last_seq > after])
            for run in self.runs
            if run.last_seq > after
        ]
        return RunChanges(seq, False, changed)

    def _add_to_run(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            self.runs.append(RunView(event.step, event))
        if not self.runs or isinstance(event, ev.Rewound):
            return
        run = self.runs[-1]
        run.last_seq, run.last_time = event.seq, event.time
        match event:
            case ev.RunEnded():
                run.ended = event
            case ev.RunResumed():
                run.ended = None
            case ev.ModelAnswered():
                run.usage += event.response.usage
            case ev.UsageAdded():
                run.usage += event.usage
            case ev.Steered():
                run.steers.append(event)
            case ev.Noted(key="thinking"):
                run.thinking = event.value
        if event.step not in self.steps and isinstance(event, _Opening | _Instant):
            self.steps[event.step] = StepView(event.step, event)
            run.steps.append(self.steps[event.step])
        if step := self.steps.get(event.step):
            self._add_to_step(step, event)
        for key in ev.lineage(event.step):
            if step := self.steps.get(key):
                step.last_seq, step.last_time = event.seq, event.time

    def _add_to_step(self, step: StepView, event: ev.Event) -> None:
        step.events.append(cast(ev.AnyEvent, event))
        match event:
            case ev.ModelAsked():
                step.request, step.outcome = self._requests[event.seq], None
            case ev.Decided():
                step.decision = event.decision
            case ev.ToolJudged():
                step.verdict = event
            case ev.HumanAsked():
                step.question, step.answer = event, None
            case ev.HumanAnswered():
                step.answer = event
            case ev.ToolStarted():
                step.started = step.started or event
        if isinstance(event, _Ending):
            step.outcome = event


def runs(events: Iterable[ev.Event]) -> list[RunView]:
    """The runs of a whole log, without what was rewound."""
    view = SessionView()
    for event in events:
        view.add(event)
    return view.runs


def tool_calls(runs: Iterable[RunView]) -> list[tuple[ev.ToolProposed, StepView]]:
    """Every tool call that was proposed in these runs, with its step."""
    steps = (step for run in runs for step in run.steps)
    return [(step.opened, step) for step in steps if isinstance(step.opened, ev.ToolProposed)]


def successful_calls(runs: Iterable[RunView]) -> list[tuple[ev.ToolProposed, ev.ToolFinished]]:
    """The tool calls that ended without an error, with their results."""
    ends = ((call, step.outcome) for call, step in tool_calls(runs))
    finished = ((call, end) for call, end in ends if isinstance(end, ev.ToolFinished))
    return [(call, end) for call, end in finished if end.response.ok]


def text_of(finished: ev.ToolFinished) -> str:
    """Return a result's text. A long one begins with a line for the model, which is left out."""
    text = finished.response.text
    return text.partition("\n")[2] if finished.artifact else text


def has_failed(finished: ev.ToolFinished) -> bool:
    """Whether a call failed. To the model, a command that exits with an error is a result."""
    return not finished.response.ok or bool(_BAD_EXIT.match(text_of(finished)))
