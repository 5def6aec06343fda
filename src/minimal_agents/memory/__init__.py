"""Long-term memory: the user's rules, verified facts and the model's own hints."""

from ..contracts.memory import Record
from .memory import Memory

__all__ = ["Memory", "Record"]
