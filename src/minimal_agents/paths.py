"""Paths as users type them, and where our own state lives."""

import os
from pathlib import Path

from .contracts.errors import ConfigError


def resolved(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with `~` and links followed. It need not exist."""
    try:
        found = Path(path).expanduser().resolve()
        found.exists()  # raises if a folder on the way cannot be entered
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot use the path {os.fspath(path)!r}: {cause}.") from error
    return found


def home() -> Path:
    import platformdirs

    chosen = os.environ.get("MINIMAL_AGENTS_HOME")
    return resolved(chosen or platformdirs.user_data_path("minimal-agents"))
