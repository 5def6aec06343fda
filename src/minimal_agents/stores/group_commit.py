"""Group commit: runs that append to one SQLite store at the same moment share a transaction.

Most of an append's cost is the transaction, and not its rows. Each run still waits until its own
events are stored. If the shared transaction fails or would have to wait, it changes nothing, and
each run appends by itself. So one session's error never reaches another.
"""

import asyncio
import contextlib
from collections.abc import Sequence

from ..contracts.errors import StoreError
from ..contracts.events import Event
from ..contracts.store import Store
from .nonblocking import WouldWait, at_once
from .sqlite.store import SQLiteStore


class Group:
    """The appends that one pass of the event loop makes to one store."""

    def __init__(self, store: SQLiteStore) -> None:
        self._store, self._key = store, (store, asyncio.get_running_loop())
        self._waiting: dict[str, Sequence[Event]] = {}
        self.stored: dict[str, bool] = {}  # for each session, what `Store.append` would return

    async def append(self, session: str, events: Sequence[Event]) -> None:
        """Try to store the events. If `stored` then lacks the session, nothing was written."""
        self._waiting[session] = events
        try:
            await asyncio.sleep(0)  # the other runs that are ready join meanwhile
        finally:
            if _open.get(self._key) is self:  # the first to wake writes for all
                del _open[self._key]
                with contextlib.suppress(WouldWait, StoreError):
                    self.stored = at_once(self._store.append_all, self._waiting)


_open: dict[tuple[Store, asyncio.AbstractEventLoop], Group] = {}


def group_for(store: Store) -> Group | None:
    """Return the group to append in, or None if no other run could join it."""
    if not (isinstance(store, SQLiteStore) and store.shares_commits):
        return None
    key = store, asyncio.get_running_loop()
    return _open.get(key) or _open.setdefault(key, Group(store))
