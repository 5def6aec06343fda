"""A task, and the program that judges an answer to it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?")


@dataclass(frozen=True)
class Task:
    kind: str  # a task of the kind "none" fails if any tool is called
    question: str
    wanted: tuple[str | float, ...]  # numbers and patterns, all of which must occur
    unwanted: tuple[str, ...] = ()  # so that reciting a whole file does not pass
    writes: str = ""  # this file is judged in place of the answer
    database: bool = False
    tools: Callable[[list], list] | None = None  # makes a user's tools, which note their effects
    effects: Sequence[tuple] = ()  # exactly these must happen, in any order

    @property
    def chinese(self) -> bool:
        return bool(re.search("[一-鿿]", self.question))

    def passes(self, answer: str, calls: int, workspace: Path, effects: list[tuple]) -> bool:
        if self.writes:
            file = workspace / self.writes
            answer = file.read_text("utf-8") if file.exists() else ""
        return (
            not (self.kind == "none" and calls)
            and sorted(effects) == sorted(self.effects)
            and all(_occurs(part, answer) for part in self.wanted)
            and not any(_occurs(part, answer) for part in self.unwanted)
        )


def _occurs(part: str | float, text: str) -> bool:
    if isinstance(part, str):
        return bool(re.search(part, text, re.IGNORECASE))
    return any(abs(float(n.replace(",", "")) - part) < 0.006 for n in _NUMBER.findall(text))
