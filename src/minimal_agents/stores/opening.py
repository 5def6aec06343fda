"""Opens the store that a `store=` argument names, and recognises the files of open stores."""

import contextlib
import os
import weakref
from importlib.util import find_spec
from pathlib import Path

from ..contracts.errors import ConfigError
from ..contracts.store import Store
from ..paths import resolved
from .sqlite.database import open_files
from .sqlite.store import SQLiteStore

StoreSpec = str | os.PathLike[str] | Store | None

_open: weakref.WeakValueDictionary[Path | str, Store] = weakref.WeakValueDictionary()


def open_store(spec: StoreSpec) -> Store:
    """Open a store; `None` means memory. Agents that name the same store share it."""
    if spec is None or spec == ":memory:":
        return SQLiteStore()
    if not isinstance(spec, str | os.PathLike):
        if not hasattr(spec, "acquire"):
            raise ConfigError(f"store= takes a file's path or a PostgreSQL URL, not {spec!r:.80}.")
        return spec
    if isinstance(spec, str) and "://" in spec:
        return _open_url(spec)
    path = resolved(spec)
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

    return _open.get(url) or _open.setdefault(url, PostgresStore(url))


def is_store_file(path: str | os.PathLike[str]) -> bool:
    """Whether a path belongs to a SQLite store that is open in this process. No file is opened."""
    real = Path(os.path.realpath(path))
    try:
        hard_linked = real.is_file() and real.stat().st_nlink > 1
    except OSError:
        hard_linked = False
    names = {real.name.casefold(): real, real.parent.name.casefold(): real.parent}
    for file in open_files():
        if file in (real, real.parent):
            return True
        # The same file can have another name: by a hard link, or where case is ignored.
        if other := names.get(file.name.casefold(), real if hard_linked else None):
            with contextlib.suppress(OSError):
                if other.samefile(file):
                    return True
    return False
