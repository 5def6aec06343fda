"""Tools: what an agent can do, made from plain functions or by subclassing `Tool`."""

from ..contracts.messages import Image
from ..contracts.tools import Deferred, ToolContext, ToolError, ToolExample
from .base import Tool, ToolParameter
from .function import FunctionTool, tool
from .registry import ToolRegistry

__all__ = [
    "Deferred",
    "FunctionTool",
    "Image",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolExample",
    "ToolParameter",
    "ToolRegistry",
    "tool",
]
