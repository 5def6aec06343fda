"""How a tool reports a failure."""

from ..contracts.observation import ToolError, ToolErrorCode

__all__ = ["ToolError", "ToolErrorCode"]
