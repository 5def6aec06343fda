"""The tools that come with the package."""

from .calculator import CalculatorTool
from .command import command_tool
from .database import database_tool
from .fetch import fetch_tool
from .files import file_tools
from .summary import summary_tool

__all__ = [
    "CalculatorTool",
    "command_tool",
    "database_tool",
    "fetch_tool",
    "file_tools",
    "summary_tool",
]
