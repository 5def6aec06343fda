"""Noticing a cancel that another process has sent, while a run waits for a model or a tool.

The runs of one agent share one query, so that waiting costs about the same for 1 run and for 200.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator

from ..contracts.errors import StoreError
from ..contracts.store import Store
from ..log.journal import Journal
from ..log.state import State
from ..stores.nonblocking import off_loop
from . import inbox

_POLL_SECONDS = 0.25
_IDS_A_RUN = 50  # listing more sessions than this costs as much as reading the run's own inbox


class _Watch:
    """Looks for a cancel of any of the runs that an agent has under way on one event loop."""

    def __init__(self, store: Store, agent: str) -> None:
        self.store, self.agent = store, agent
        self.runs: dict[str, tuple[State, Callable[[], object]]] = {}  # by session
        apart = contextvars.Context()  # it is no part of the run that came first
        self.task = asyncio.create_task(self._poll(), context=apart)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(StoreError):
                for session in await self._may_have_mail():
                    await self._look(session)

    async def _may_have_mail(self) -> set[str]:
        limit = _IDS_A_RUN * len(self.runs)
        due = await off_loop(self.store.due, self.agent, 0, limit)
        return self.runs.keys() & due if len(due) < limit else set(self.runs)

    async def _look(self, session: str) -> None:
        with contextlib.suppress(StoreError):  # one damaged inbox must not hide the others
            entries = await off_loop(self.store.inbox, session)
            if session in self.runs and inbox.is_cancelled(self.runs[session][0], entries):
                _, interrupt = self.runs.pop(session)
                interrupt()


_watches: dict[tuple[Store, str, asyncio.AbstractEventLoop], _Watch] = {}


@contextlib.contextmanager
def watching(journal: Journal, interrupt: Callable[[], object]) -> Iterator[None]:
    """During this block, call `interrupt` once if a cancel for the run comes into the inbox."""
    store, agent = journal.store, journal.state.run.started.agent
    key = store, agent, asyncio.get_running_loop()
    watch = _watches.get(key) or _watches.setdefault(key, _Watch(store, agent))
    watch.runs[journal.session] = journal.state, interrupt
    try:
        yield
    finally:
        watch.runs.pop(journal.session, None)
        if not watch.runs and _watches.get(key) is watch:
            del _watches[key]
            watch.task.cancel()
