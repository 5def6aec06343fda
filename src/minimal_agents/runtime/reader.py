"""Reading a session's state from the store. Any process may do so, with no lease."""

import asyncio
import os
import threading
import weakref

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.store import Store
from ..log import checkpoint
from ..log.journal import Journal
from ..log.state import State
from ..stores.nonblocking import off_loop


class Reader:
    """Keeps a session's state, and folds into it only the events that are new."""

    def __init__(self, store: Store, session: str) -> None:
        self.store, self.session = store, session
        self._reset()
        _readers.add(self)

    def _reset(self) -> None:
        self._state = State()
        self._lock = threading.RLock()  # never held while the store is used
        self._journal: Journal | None = None  # a `Writer` has one while it holds the lease

    def state(self) -> State:
        """Return the state, with whatever other processes have written since the last call."""
        while not (self._journal or self._fold(*self._read())):
            pass
        return self._state

    async def refresh(self) -> State:
        """Like `state`, without blocking the event loop. It waits for a commit in progress.

        Parallel steps may commit without a pause, so in mid-run it does not wait for later ones.
        """
        seen = self._state.seq
        while True:
            if journal := self._journal:
                state = journal.state
                is_stored = journal.committed >= max(seen, state.run.started.seq)
                if not journal.is_committing or (is_stored and state.is_open):
                    return state
                await asyncio.sleep(0.002)
            elif self._fold(*await off_loop(self._read)):
                return self._state

    def _read(self) -> tuple[State, int, State, list[ev.Event]]:
        """Read what the state lacks. Return it with its seq, and the state to fold that into."""
        with self._lock:
            known, seq, at = self._state, self._state.seq, self._state.time
        if seq:
            events = self.store.read(self.session, seq - 1)
            same_log = events and events.pop(0).time == at  # else the session was deleted
            if same_log and not any(isinstance(event, ev.Rewound) for event in events):
                return known, seq, known, events
        saved = self.store.get_checkpoint(self.session)
        loaded = checkpoint.load(saved, self.store, self.session) if saved else None
        return known, seq, *(loaded or (State(), self.store.read(self.session)))

    def _fold(self, known: State, seq: int, into: State, events: list[ev.Event]) -> bool:
        """Fold what was read. Return False if another reader or a writer came first."""
        with self._lock:
            if self._journal or self._state is not known or known.seq != seq:
                return False
            self._state = State()  # if the fold fails, none of it is kept
            self._state = into.fold(events, self.session)
            return True

    def require(self, state: State | None = None) -> State:
        """Return the state, or raise if there is no such session."""
        if not (state := state or self.state()).seq:
            raise ConfigError(f"There is no session {self.session!r} in this store.")
        return state


_readers: weakref.WeakSet[Reader] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked child holds none of its parent's leases, and advances none of its runs."""
    for reader in _readers:
        reader._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
