"""Retries the release of leases that could not be given back, until the store is available."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from ..contracts.errors import StoreError

RELEASE_SECONDS = 2  # how long one attempt waits
_PAUSE_SECONDS = 0.1


class ReleaseQueue:
    """Calls a store's method on a background thread until it succeeds, or the store is gone."""

    def __init__(self, release: Callable[..., None]) -> None:
        self._release = weakref.WeakMethod(release)
        self.reset()

    def reset(self) -> None:
        """Start empty, as a new queue and a forked child do."""
        self._lock = threading.Lock()
        self.pending: deque[tuple[str, ...]] = deque()

    def add(self, *arguments: str) -> None:
        with self._lock:
            self.pending.append(arguments)
            if len(self.pending) == 1:
                threading.Thread(target=self._retry, daemon=True).start()

    def _retry(self) -> None:
        while release := self._release():
            try:
                release(*self.pending[0])
            except StoreError:
                with self._lock:
                    self.pending.rotate(-1)  # one locked row must not hold up the others
                del release  # so that the store can be collected meanwhile
                time.sleep(_PAUSE_SECONDS)
                continue
            with self._lock:
                self.pending.popleft()
                if not self.pending:
                    return
