"""The interface of a store, which keeps logs, artifacts and memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec import Struct

from .events import Event, RunStarted
from .memory import Records


class SessionInfo(Struct, frozen=True):
    """One entry of the list that `agent.sessions()` returns."""

    id: str  # the session's id
    status: str  # the latest run's status, or "running", "rewound", or "interrupted" after a crash
    title: str  # the first 200 characters of the first message
    updated: float  # the Unix time of the last event
    metadata: dict[str, Any] = {}  # the session's metadata


class Entry(Struct, frozen=True, omit_defaults=True):
    """Something in a session's inbox, which any process may add to. Only a runner takes it out."""

    key: str  # unique in the session
    # An "outcome" or a "notice" joins a run like a "steer". A notice never starts a run.
    kind: Literal["queue", "steer", "outcome", "notice", "signal", "cancel", "timer"]
    time: float = 0.0  # when it was sent
    due: float | None = 0.0  # when a worker should look at it. None: not until the run moves on
    started: RunStarted | None = None  # a message, as the run that it would start
    name: str = ""  # of a signal
    value: Any = None
    seen: int = 0  # the last event that whoever cancels had seen
    metadata: dict[str, Any] | None = None  # the session's, as a signal's sender gave it

    @property
    def owner(self) -> dict[str, Any] | None:
        """The metadata of the session that it is meant for, if its sender named any."""
        return self.started.metadata if self.started else self.metadata


class Store(Protocol):
    """Every method may be called from any thread, and raises `StoreError` when it cannot act.

    A method waits for 10 seconds at most. Async code calls it through `off_loop`.
    """

    @property
    def records(self) -> Records: ...

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file and folder that belongs to the store, whether or not it exists now."""

    def acquire(self, session: str) -> None:
        """Take the session's lease and so become its one writer, or raise `SessionBusy`.

        Any name can be leased. A name that has no events is never listed.
        """

    def release(self, session: str) -> None:
        """Give the lease back. If the store is unavailable, that is retried in the background."""

    def is_held(self, session: str) -> bool:
        """Whether a live writer holds the lease, in this process or another."""

    def append(self, session: str, events: Sequence[Event]) -> bool:
        """Write all of the events or none. They survive the death of this process.

        Return whether the session's inbox has a new entry, which saves a run from asking.
        """

    @property
    def on_disk(self) -> bool:
        """Whether `sync` has anything to do."""

    def sync(self) -> None:
        """Make what was appended survive a power cut too."""

    def read(self, session: str, after: int = 0) -> list[Event]: ...

    def sessions(
        self,
        limit: int | None = None,
        status: str | None = None,
        metadata: Mapping[str, Any] = {},
        before: tuple[float, str] | None = None,
    ) -> list[SessionInfo]:
        """List the sessions that have this status and metadata, with the latest first.

        `before` is the `updated` and `id` of the last session of the previous page.
        """

    def post(self, session: str, agent: str, entry: Entry) -> None:
        """Add an entry to the inbox, unless one with its key is there. This needs no lease."""

    def inbox(self, session: str) -> list[Entry]:
        """Return the entries in the order in which they were added. No later one comes in front."""

    def update_inbox(
        self, session: str, remove: Sequence[str], park: Sequence[str], wake: Sequence[str]
    ) -> None:
        """By their keys: remove some entries, set `due` to None for some, and to 0 for others."""

    def replace_entry(self, session: str, old: Entry, new: Entry) -> bool:
        """Change an entry, but not its key, if it is still as it was read. Return whether it is."""

    def due(self, agent: str, now: float, limit: int, skip_held: bool = False) -> list[str]:
        """Return the agent's sessions that have an entry which is due.

        A timer or a queued message stays due while a writer advances the session. `skip_held`
        leaves such sessions out before `limit` applies, so that they hide no others.
        """

    def put_artifact(self, session: str, name: str, text: str) -> None:
        """Add or replace an artifact. This needs no lease."""

    def get_artifact(self, session: str, name: str) -> str | None: ...

    def put_checkpoint(self, session: str, data: bytes) -> None:
        """Replace the session's one cached value. Without the lease, raise `SessionBusy`."""

    def get_checkpoint(self, session: str) -> bytes | None: ...

    def delete(self, session: str) -> None:
        """Remove a session with its artifacts, its inbox and its checkpoint."""
