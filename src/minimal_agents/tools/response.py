"""What a tool returns."""

from ..contracts.tools import ToolResponse, ToolStatus

__all__ = ["ToolResponse", "ToolStatus"]
