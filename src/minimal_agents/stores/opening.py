"""From a `store=` argument to a store."""

import os
import threading
import weakref
from importlib.util import find_spec
from pathlib import Path

from ..contracts.errors import ConfigError
from ..contracts.store import Store
from ..paths import resolved
from .sqlite.store import SQLiteStore

StoreSpec = str | os.PathLike[str] | Store | None

_open: weakref.WeakValueDictionary[Path | str, Store] = weakref.WeakValueDictionary()
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)  # a connection must not cross a fork


def open_store(spec: StoreSpec) -> Store:
    """Nothing means memory. Agents that name the same file share one connection to it."""
    if spec is None or spec == ":memory:":
        return SQLiteStore()
    if not isinstance(spec, str | os.PathLike):
        if not hasattr(spec, "acquire"):
            raise ConfigError(f"store= takes a file's path or a PostgreSQL URL, not {spec!r:.80}.")
        return spec
    if isinstance(spec, str) and "://" in spec:
        return _open_url(spec)
    path = resolved(spec)
    with _lock:
        store = _open.get(path)
        if store is None or not path.exists():
            store = _open[path] = SQLiteStore(path)
        return store


def _open_url(url: str) -> Store:
    if (scheme := url.partition(":")[0]) not in ("postgresql", "postgres"):
        raise ConfigError(f"A store cannot be a {scheme} URL; give a path or a postgresql:// URL.")
    if not find_spec("psycopg"):
        raise ConfigError('A PostgreSQL store needs: pip install "minimal-agents[postgres]"')
    from .postgres.store import PostgresStore

    with _lock:
        return _open.get(url) or _open.setdefault(url, PostgresStore(url))
