"""Where logs are kept."""

from collections.abc import Sequence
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
    """Every method may be called from any thread, and raises `StoreError` when it cannot act."""

    @property
    def records(self) -> Records: ...

    def acquire(self, session: str) -> None:
        """Become the session's one writer, or raise `SessionBusy`."""

    def release(self, session: str) -> None: ...

    def append(self, session: str, events: Sequence[Event]) -> None:
        """Write all of the events or none. They survive the death of this process."""

    @property
    def on_disk(self) -> bool:
        """Whether `sync` has anything to do."""

    def sync(self) -> None:
        """Make what was appended survive a power cut too."""

    def read(self, session: str, after: int = 0) -> list[Event]: ...

    def sessions(self) -> list[SessionInfo]:
        """The latest first."""

    def put_artifact(self, session: str, name: str, text: str) -> None: ...

    def get_artifact(self, session: str, name: str) -> str | None: ...

    def delete(self, session: str) -> None:
        """Remove a session and its artifacts."""
