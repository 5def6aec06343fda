"""Detects a model that repeats tool calls: with no progress, or with an effect that it has had."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from ..contracts.events import ToolFinished, ToolJudged, ToolProposed, ToolStarted
from ..contracts.tools import ToolResponse

WARNING = (
    "You already made this call and got this result. Use it, or do something different; "
    "another repeat ends the run."
)
# The start of the rule in the verdict on a call that got an earlier result. A step's key follows.
ALREADY_DONE = "it already succeeded in step "

Turn = tuple[str, int]  # a scope, and the number of its model's reply; 0 in a script


@dataclass(slots=True)
class Repeats:
    """Counts equal calls with equal results since the last change.

    The second gets a warning. A third is not run if it is in the same reply, and ends the run if
    the model has read the warning. A change is a successful call that may write and has not been
    seen before: so test, edit, test is no repeat, while two writes that take turns for ever are.
    """

    stuck: bool = False
    _ever: set[int] = field(default_factory=set)
    _counts: Counter[int] = field(default_factory=Counter)
    _warned: set[int] = field(default_factory=set)  # the calls warned about in this turn

    def next_turn(self) -> None:
        self._warned.clear()

    def already_warned(self, call: ToolProposed) -> bool:
        return bool(self._warned) and _identity(call) in self._warned

    def is_repeat(self, call: ToolProposed, response: ToolResponse) -> bool:
        return _fingerprint(call, response) in self._counts

    def count(self, call: ToolProposed, response: ToolResponse, may_write: bool) -> None:
        seen = _fingerprint(call, response)
        if may_write and seen not in self._ever:
            self._counts.clear()
            self._warned.clear()
            self.stuck = False
        self._ever.add(seen)
        if self.already_warned(call):
            return
        self._counts[seen] += 1
        self.stuck |= self._counts[seen] > 2
        if self._counts[seen] > 1:
            self._warned.add(_identity(call))


@dataclass(slots=True)
class Success:
    """An unsafe call that succeeded."""

    finished: ToolFinished
    background: bool  # it only started the work, which may still fail
    told_in: Turn | None = None  # where a repeat first got this result in place of running


@dataclass(slots=True)
class Successes:
    """The unsafe calls of a run that have succeeded since the user's latest message."""

    by_effect: dict[str, Success] = field(default_factory=dict)
    last_write: str = ""  # the step of the latest successful call that may have changed something
    _by_step: dict[str, Success] = field(default_factory=dict)

    def add(self, started: ToolStarted | None, finished: ToolFinished) -> None:
        effect = started.effect if started else finished.resolved_effect
        if finished.response.ok and (effect or (started and not started.reads_only)):
            self.last_write = finished.step
            if effect:
                success = Success(finished, bool(started and started.background))
                self.by_effect[effect] = self._by_step[finished.step] = success

    def tell(self, verdict: ToolJudged, turn: Turn) -> None:
        if success := self._by_step.get(verdict.rule.removeprefix(ALREADY_DONE)):
            success.told_in = success.told_in or turn

    def take_message(self, from_user: bool) -> None:
        """The user may ask for anything again, and a notice may say that background work failed."""
        self.by_effect = {
            effect: success
            for effect, success in self.by_effect.items()
            if not (from_user or success.background)
        }


def got_earlier_result(verdict: ToolJudged | None) -> bool:
    return verdict is not None and verdict.rule.startswith(ALREADY_DONE)


def _identity(call: ToolProposed) -> int:
    return hash(msgspec.json.encode((call.tool, call.arguments), order="sorted"))


def _fingerprint(call: ToolProposed, response: ToolResponse) -> int:
    return hash((_identity(call), response.text, repr(response.data)))
