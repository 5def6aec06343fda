"""What later sessions may reuse: the user's rules, checked facts and the model's own hints."""

from ..contracts.memory import Record
from .memory import Memory

__all__ = ["Memory", "Record"]
