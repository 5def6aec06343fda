"""Holding a session's lease, which is the right to write to its log."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import Literal

from ..contracts.errors import SessionBusy
from ..contracts.store import Store
from ..log.journal import Journal, Watcher
from ..log.state import State
from ..stores.errors import held_elsewhere
from ..stores.nonblocking import off_loop
from .reader import Reader
from .run import Outcome
from .scope import Execution

_RELEASE_SECONDS = 0.5  # a writer logs the end of a run a moment before it releases the lease


class Writer(Reader):
    """Takes the lease and opens the journal. Meanwhile its state is the journal's."""

    def __init__(self, store: Store, session: str) -> None:
        super().__init__(store, session)
        self.watchers: list[Watcher] = []

    def _reset(self) -> None:
        super()._reset()
        # What this writer is taking, or has taken, the lease for.
        self._claim: Literal["", "write", "advance"] = ""
        self.cancel_wanted = False  # the run was cancelled, and the log does not say so yet
        self._journal: Journal | None = None  # while it holds the lease
        self._execution: Execution | None = None  # while it advances the run
        self._task: asyncio.Task[Outcome] | None = None

    @property
    def is_writing(self) -> bool:
        """Whether this writer holds the session's lease."""
        return self._journal is not None

    @contextlib.asynccontextmanager
    async def _lease(self, purpose: Literal["write", "advance"]) -> AsyncIterator[Journal]:
        """Hold the lease, after waiting for a writer that is about to release it."""
        held: list[bool] = []  # set on the thread that acquires, since a cancel may come meanwhile

        def acquire() -> None:
            self.store.acquire(self.session)
            held.append(True)

        if self._claim:
            await asyncio.sleep(0.01)  # a stream that was dropped is closed by a task of its own
        while self._claim and (self._claim != "advance" or self.cancel_wanted or self._is_ending):
            await asyncio.sleep(0.005)
        with self._claimed(purpose):
            deadline = time.monotonic() + _RELEASE_SECONDS
            try:
                while not held:
                    try:
                        await off_loop(acquire)
                    except SessionBusy:
                        if (await self.refresh()).is_open or time.monotonic() > deadline:
                            raise
                        await asyncio.sleep(0.01)
                await self.refresh()
                with self._open_journal() as journal:
                    yield journal
                    await journal.commit()
            finally:
                if held:
                    await off_loop(self.store.release, self.session)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Journal]:
        """Hold the lease, in code that may block."""
        with self._claimed("write"):
            self.store.acquire(self.session)
            try:
                self.state()
                with self._open_journal() as journal:
                    yield journal
                    journal.flush()
            finally:
                self.store.release(self.session)

    @property
    def _is_ending(self) -> bool:
        return self._task is None and not self._state.is_open

    @contextlib.contextmanager
    def _claimed(self, purpose: Literal["write", "advance"]) -> Iterator[None]:
        with self._lock:
            if self._claim:
                raise held_elsewhere(self.session)
            self._claim = purpose
        try:
            yield
        finally:
            with self._lock:
                self._claim, self._execution = "", None

    @contextlib.contextmanager
    def _open_journal(self) -> Iterator[Journal]:
        """If the block ends with events that are not committed, the state is read again."""
        with self._lock:
            self._journal = journal = Journal(self.store, self.session, self._state, self.watchers)
        try:
            with journal.closing():
                yield journal
        finally:
            with self._lock:
                stored = journal.committed == journal.state.seq
                self._state, self._journal = journal.state if stored else State(), None
