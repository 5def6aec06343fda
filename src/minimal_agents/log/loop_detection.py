"""Detects a model that repeats the same tool calls and makes no progress."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from ..contracts.events import ToolProposed
from ..contracts.tools import ToolResponse

WARNING = (
    "You already made this call and got this result. Use it, or do something different; "
    "another repeat ends the run."
)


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


def _identity(call: ToolProposed) -> int:
    return hash(msgspec.json.encode((call.tool, call.arguments), order="sorted"))


def _fingerprint(call: ToolProposed, response: ToolResponse) -> int:
    return hash((_identity(call), response.text, repr(response.data)))
