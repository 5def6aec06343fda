"""The tools that come with the package."""

from .calculator import CalculatorTool
from .database import database_tool
from .files import file_tools

__all__ = ["CalculatorTool", "database_tool", "file_tools"]
