"""The errors that both stores raise."""

from ..contracts.errors import SessionBusy, StoreError
from .codec import FORMAT_VERSION


def held_elsewhere(session: str) -> SessionBusy:
    return SessionBusy(
        f"Session {session!r} is being advanced by another writer. "
        "Wait for that run to end, or stop it."
    )


def taken_over(session: str) -> SessionBusy:
    return SessionBusy(f"Another writer has taken over session {session!r}.")


def check_format(version: int, where: object) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The store {where} has the newer format {version}, and this version reads "
            f"up to {FORMAT_VERSION}. Upgrade minimal-agents to open it."
        )
