"""The tools that come with the package."""

from .code.tool import code_tool
from .data.calculator import CalculatorTool
from .data.database import database_tool
from .data.summary import summary_tool
from .files.tools import file_tools
from .shell.command import command_tool
from .web.fetch import fetch_tool

__all__ = [
    "CalculatorTool",
    "code_tool",
    "command_tool",
    "database_tool",
    "fetch_tool",
    "file_tools",
    "summary_tool",
]
