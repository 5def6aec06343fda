"""Notices a model that goes round in circles."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from ..contracts.events import ToolProposed
from ..contracts.observation import ToolResponse


def signature(call: ToolProposed) -> bytes:
    """Equal for two calls of one tool with the same arguments, in whatever order."""
    return msgspec.json.encode((call.tool, call.arguments), order="sorted")


def fingerprint(call: ToolProposed, response: ToolResponse) -> int:
    return hash((signature(call), response.text, msgspec.json.encode(response.data)))


@dataclass(slots=True)
class Repeats:
    """Counts equal calls with equal results since the last change.

    A change is a successful call that may write and that has not been seen before. So test, edit,
    test is no repeat, while two writes that take turns for ever are.
    """

    ever: set[int] = field(default_factory=set)
    since_change: Counter[int] = field(default_factory=Counter)
    latest: int = 0  # the highest count among the calls since the model was last asked

    def count(self, fingerprint: int, may_write: bool) -> None:
        if may_write and fingerprint not in self.ever:
            self.since_change.clear()
            self.latest = 0
        self.ever.add(fingerprint)
        self.since_change[fingerprint] += 1
        self.latest = max(self.latest, self.since_change[fingerprint])
