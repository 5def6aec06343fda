"""The interface of a store, which keeps logs, artifacts and memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from .events import Event
from .memory import Records


class SessionInfo(Struct, frozen=True):
    id: str
    status: str  # a run's status, "running", or "interrupted" when its writer died
    title: str
    updated: float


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

    def append(self, session: str, events: Sequence[Event]) -> None:
        """Write all of the events or none. They survive the death of this process."""

    @property
    def on_disk(self) -> bool:
        """Whether `sync` has anything to do."""

    def sync(self) -> None:
        """Make what was appended survive a power cut too."""

    def read(self, session: str, after: int = 0) -> list[Event]: ...

    def sessions(self, limit: int | None = None, status: str | None = None) -> list[SessionInfo]:
        """List the sessions, or those that have this status, with the latest first."""

    def put_artifact(self, session: str, name: str, text: str) -> None:
        """Add or replace an artifact. This needs no lease."""

    def get_artifact(self, session: str, name: str) -> str | None: ...

    def put_checkpoint(self, session: str, data: bytes) -> None:
        """Replace the session's one cached value. Without the lease, raise `SessionBusy`."""

    def get_checkpoint(self, session: str) -> bytes | None: ...

    def delete(self, session: str) -> None:
        """Remove a session with its artifacts and its checkpoint."""
