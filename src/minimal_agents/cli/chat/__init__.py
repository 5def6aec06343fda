"""The `chat` command."""

from .conversation import run

__all__ = ["run"]
