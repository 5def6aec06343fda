"""From a `store=` argument to a store."""

import os
import threading
import weakref
from pathlib import Path

from ..contracts.store import Store
from .sqlite import SQLiteStore

StoreSpec = str | os.PathLike[str] | Store | None

_open: weakref.WeakValueDictionary[Path, SQLiteStore] = weakref.WeakValueDictionary()
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)  # a connection must not cross a fork


def open_store(spec: StoreSpec) -> Store:
    """Nothing means memory. Agents that name the same file share one connection to it."""
    if spec is None or spec == ":memory:":
        return SQLiteStore()
    if not isinstance(spec, str | os.PathLike):
        return spec
    path = Path(spec).expanduser().resolve()
    with _lock:
        store = _open.get(path)
        if store is None or not path.exists():
            store = _open[path] = SQLiteStore(path)
        return store
