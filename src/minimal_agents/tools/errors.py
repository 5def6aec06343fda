"""How a tool reports a failure."""

from ..contracts.tools import ToolError, ToolErrorCode

__all__ = ["ToolError", "ToolErrorCode"]
