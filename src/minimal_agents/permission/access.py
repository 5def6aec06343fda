"""The levels of access that a command can ask for."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from ..contracts.tools import Gated

Access = Literal["read", "write", "network", "full"]
LEVELS: tuple[Access, ...] = get_args(Access)  # each one includes those before it
# The levels that ask in every mode, with the reason that the question gives.
ELEVATED = {"network": "it asks for the network", "full": "it asks to run outside the sandbox"}


def access_of(tool: Gated, arguments: Mapping[str, Any]) -> Access | None:
    """Return the level at which a call is judged, or None if its tool offers no levels."""
    level_of = getattr(tool, "access_level", None)
    level: Access | None = level_of(arguments) if level_of else None
    return level


def includes(wider: str, narrower: str) -> bool:
    """Whether one level allows all that another does."""
    return wider in LEVELS and narrower in LEVELS[: LEVELS.index(wider) + 1]
