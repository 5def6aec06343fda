"""Memory records and their storage. Records are stored, so never remove or rename a field."""

import json
import math
from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

MemoryScope = Literal["user", "project", "repo", "global"]
Source = Literal["explicit_user_rule", "verified_observation", "agent_summary"]


class Record(Struct, frozen=True):
    """One remembered statement, with its owner, its source and how far it is trusted."""

    id: str  # the id that `confirm`, `forget` and `supersedes` take
    content: str  # the statement
    scope: MemoryScope  # the kind of owner that shares it
    owner: str  # the name of that user, project or repository
    source: Source  # whether the user stated it, a tool result supports it, or neither
    confidence: float  # how far it is trusted, from 0 to 1
    created: float  # when it was stored, in Unix time
    verified: float | None = None  # when a person or an observation last confirmed it
    expires: float | None = None  # when it stops being recalled, if ever
    session: str = ""  # the id of the session that it came from
    step: str = ""  # the key of the step that it came from
    held: bool = False  # whether it is a proposal that is not recalled until a person confirms it
    supersedes: str = ""  # the id of the record that it replaces
    superseded_by: str = ""  # the id of the record that has replaced it
    # Narrows the scope to one user, or to one user, project and repository. Any may be "".
    private_to: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        """Who sees the record, as one key such as "project:shop"."""
        return place_of(self.scope, self.owner, self.private_to)

    @property
    def in_force(self) -> bool:
        """Whether it may be recalled until it expires."""
        return not (self.held or self.superseded_by)

    @property
    def in_force_until(self) -> float:
        """When recall of the record stops, in Unix time. It is 0 if held or superseded."""
        return (self.expires or math.inf) if self.in_force else 0.0

    @property
    def is_rule(self) -> bool:
        """Whether the user stated or confirmed it. Rules go into the system prompt."""
        return self.source == "explicit_user_rule"


def place_of(scope: str, owner: str, private_to: Sequence[str]) -> str:
    return json.dumps([scope, owner, *private_to]) if private_to else f"{scope}:{owner}"


class Records(Protocol):
    """A store's memory. Every list has the newest first."""

    def put(self, records: Sequence[Record]) -> None:
        """Add or replace all of them, or none."""

    def get(self, ids: Sequence[str]) -> list[Record]: ...

    def delete(self, id: str) -> None: ...

    def every(self, places: Sequence[str]) -> list[Record]: ...

    def rules(self, places: Sequence[str], now: float, limit: int) -> list[Record]:
        """The user's rules that are in force."""

    def matching(
        self, groups: Sequence[Sequence[str]], places: Sequence[str], now: float, limit: int
    ) -> list[list[str]]:
        """For each group of terms, the ids of records in force that have all of them."""
