"""What a tool returns."""

from ..contracts.observation import ToolResponse, ToolStatus

__all__ = ["ToolResponse", "ToolStatus"]
