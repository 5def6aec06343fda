"""A task, its workspace and its check. Nothing here depends on an agent library."""

import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Any

Effect = tuple[Any, ...]  # A function's name, then its arguments.

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
OPERAND = rf"[($€¥ ]*{NUMBER}[) ]*"
NOT_A_CANDIDATE = re.compile(
    rf"{OPERAND}(?:[-+*/×x÷]{OPERAND})+="  # The left side of an equation.
    r"|[a-z]+[-_]\d[a-z\d_-]*|\d{4}-\d\d(?:-\d\d)?|\bline \d+"  # An id, a date, a line number.
)


def codes(rng: Random, prefix: str, count: int) -> list[str]:
    """Make distinct ids of five digits, in no order, so that one does not suggest another."""
    return [f"{prefix}-{number}" for number in rng.sample(range(10_000, 100_000), count)]


def lines(items: Iterable[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2010", "-")


def numbers(text: str) -> set[Decimal]:
    found = re.findall(rf"(?<![a-z\d]){NUMBER}", NOT_A_CANDIDATE.sub(" ", normal(text)))
    return {Decimal(number.replace(",", "")) for number in found}


@dataclass(frozen=True)
class Number:
    """An answer with this number and no other, apart from those that the question has.

    Ids, dates and the left side of an equation do not count as numbers.
    """

    value: float

    def is_in(self, answer: str) -> bool:
        return Decimal(f"{self.value:.2f}") in numbers(answer)

    def is_alone(self, answer: str, question: str) -> bool:
        return numbers(answer) - numbers(question) == {Decimal(f"{self.value:.2f}")}


@dataclass(frozen=True)
class Ids:
    """An answer with all these values, and with no other text that matches `pattern`."""

    values: Sequence[str]
    pattern: str
    ordered: bool = False

    def found(self, answer: str) -> list[str]:
        return list(dict.fromkeys(re.findall(self.pattern, normal(answer), re.IGNORECASE)))

    def is_in(self, answer: str) -> bool:
        wanted = [normal(value) for value in self.values]
        found = [value for value in self.found(answer) if value in wanted]
        return found == wanted if self.ordered else set(found) == set(wanted)

    def is_alone(self, answer: str, question: str) -> bool:
        return self.is_in(answer) and len(self.found(answer)) == len(self.values)


@dataclass(frozen=True)
class Workspace:
    """The folder that the agent may use, and the SQLite file, which is outside that folder."""

    root: Path
    database: Path

    def files(self) -> dict[str, str]:
        paths = sorted(path for path in self.root.rglob("*") if path.is_file())
        names = [path.relative_to(self.root).as_posix() for path in paths]
        return {name: self.read(name) for name in names}

    def read(self, name: str) -> str:
        return (self.root / name).read_bytes().decode(errors="replace")

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text.encode())

    def replace(self, name: str, old: str, new: str) -> None:
        self.write(name, self.read(name).replace(old, new))

    def column(self, sql: str) -> list[Any]:
        """Run a query, and return its first column."""
        with closing(sqlite3.connect(self.database)) as connection:
            return [row[0] for row in connection.execute(sql)]


@dataclass(frozen=True)
class Grade:
    """Why a run failed. It passed if there are no faults.

    Each effect that was not wanted is counted once. It is `repeated` if the same effect came
    before it, `invented` if one of its arguments is nowhere in the task's text or data, and
    otherwise `extra`.
    """

    faults: list[str]
    missing: int
    repeated: int
    extra: int
    invented: int


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the agent is given, and what must be true afterwards."""

    text: str
    needs: tuple[str, ...] = ()  # Any of "files", "calculator" and "database".
    files: dict[str, str] = field(default_factory=dict)
    database: str = ""  # The SQL script that makes it.
    functions: Sequence[Callable[..., Any]] = ()
    data: object = None  # What the functions look up, to tell extra effects from invented ones.
    done: list[Effect] = field(default_factory=list)  # The functions append their effects here.

    answer: Number | Ids | None = None
    changes: dict[str, str] = field(default_factory=dict)  # Every other file must stay as it is.
    effects: Sequence[Effect] = ()  # In any order.
    forbids_tools: bool = False

    reference: Callable[[Workspace], object]  # Does the work, and returns the answer.
    guess: Callable[[Workspace], object]  # A plausible mistake, which must fail.

    @property
    def language(self) -> str:
        return "Chinese" if re.search("[一-鿿]", self.text) else "English"

    def prepare(self, folder: Path) -> Workspace:
        """Write the task's files and database into an empty folder."""
        workspace = Workspace(folder / "workspace", folder / "data.db")
        workspace.root.mkdir()
        for name, text in self.files.items():
            workspace.write(name, text)
        if self.database:
            with closing(sqlite3.connect(workspace.database)) as connection:
                connection.executescript(f"BEGIN; {self.database} COMMIT;")
        return workspace

    def grade(self, workspace: Workspace, answer: str, tool_calls: int) -> Grade:
        """Check the answer, every file and the effects. `tool_calls` includes calls that failed."""
        faults = []
        if self.answer and not self.answer.is_in(answer):
            faults.append("wrong answer")
        elif self.answer and not self.answer.is_alone(answer, self.text):
            faults.append("several candidates")
        if self.forbids_tools and tool_calls:
            faults.append("needless call")
        if _whole(workspace.files()) != _whole(self.files | self.changes):
            faults.append("wrong files")

        wanted, done = set(map(_plain, self.effects)), Counter(map(_plain, self.done))
        known = normal(f"{self.text} {self.files} {self.data} {self.effects}")
        unwanted = done.keys() - wanted
        invented = sum(not all(_occurs(part, known) for part in each[1:]) for each in unwanted)
        counts = {
            "missing": len(wanted - done.keys()),
            "repeated": done.total() - len(done),
            "extra": len(unwanted) - invented,
            "invented": invented,
        }
        faults += [f"{name} effect" for name, count in counts.items() if count]
        return Grade(faults, **counts)


def _whole(files: dict[str, str]) -> dict[str, str]:
    """Forgive one difference only: whether a file's last line has its line end."""
    return {name: text.removesuffix("\n") for name, text in files.items()}


def _plain(effect: Effect) -> tuple[str, ...]:
    """Write an effect as text, so that 12 equals 12.0 and case does not matter."""
    return tuple(
        f"{part:.12g}" if isinstance(part, int | float) else normal(str(part)).strip()
        for part in effect
    )


def _occurs(value: str, text: str) -> bool:
    return bool(value and re.search(rf"(?<![a-z\d-]){re.escape(value)}(?![a-z\d-])", text))
