"""Ways of working, one to a file."""

from .minimal import MinimalAgent

__all__ = ["MinimalAgent"]
