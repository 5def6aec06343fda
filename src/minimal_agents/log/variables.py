"""The runtime's own session variables, which no tool can write.

They are logged as `noted` events, like the notes of tools. So a tool's note whose key could be
taken for a variable's is logged under another key.
"""

import re
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from ..contracts.events import Noted

UNTRUSTED = "untrusted"
HAS_ARTIFACTS = "artifacts"
COMPACT = "compact"
FOUND_TOOLS = "found tools"
SKILL = "skill"
THINKING = "thinking"
BACKGROUND = "background call "  # with its effect, the note that names the call's session
SOURCES_NAMED = 5  # in `untrusted`

_RESERVED = re.compile(
    r"untrusted|artifacts|compact|found tools|thinking|(model|skill|window|background call)\b.*"
)


def key_of_note(key: str) -> str:
    """Return the key under which a tool's note is logged."""
    return f"tool:{key}" if isinstance(key, str) and _RESERVED.fullmatch(key) else key


def skill_key(agent: str, skill: str) -> str:
    """Name the variable that says a skill is active. Each agent activates its own skills."""
    return f"skill {skill} of {agent}"


def window_key(model: str, configured: int | None) -> str:
    """Name the variable for a window learned from an overflow, under one `context_window`."""
    return f"window {model}" + (f" within {configured}" if configured else "")


class Variables(Struct, frozen=True):
    """The values at one point of the log. It is frozen, so each step can keep the ones it saw."""

    untrusted: tuple[str, ...] = ()  # the latest calls that brought in outside content
    has_artifacts: bool = False
    compact: bool = False  # the user has asked for a summary
    found_tools: tuple[str, ...] = ()
    skills: frozenset[str] = frozenset()  # each is a `skill_key`
    versions: dict[str, str] = {}  # the model version that last answered
    windows: dict[str, int | None] = {}  # by `window_key`

    def has_skill(self, name: str) -> bool:
        """Whether any agent has activated this skill."""
        return any(key.startswith(skill_key("", name)) for key in self.skills)

    def with_outside(self, untrusted: tuple[str, ...], has_artifact: bool = False) -> "Variables":
        """Return the values after content has come from another session."""
        sources = tuple(dict.fromkeys((*self.untrusted, *untrusted)))[-SOURCES_NAMED:]
        return replace(self, untrusted=sources, has_artifacts=self.has_artifacts or has_artifact)

    def after(self, event: Noted, at_model_call: bool, after_overflow: bool) -> "Variables | None":
        """Return the values after this event, or None if the event is a tool's note.

        The first release logged a tool's note under any key. So the value's type, and the event's
        place in the log, must also be those that the runtime writes.
        """
        key, value = event.key, event.value
        match key.partition(" ")[0], value:
            case "untrusted", [str(), *_] if key == UNTRUSTED:
                return replace(self, untrusted=tuple(map(str, value)))
            case "artifacts", True if key == HAS_ARTIFACTS:
                return replace(self, has_artifacts=True)
            case "compact", bool() if key == COMPACT and (self.compact or not event.step):
                return replace(self, compact=value)
            case "found", list() if key == FOUND_TOOLS:
                return replace(self, found_tools=tuple(value))
            case "skill", True if " of " in key:
                return replace(self, skills=self.skills | {key})
            case "model", str() if at_model_call:
                return replace(self, versions={**self.versions, key: value})
            case "window", int() | None if after_overflow or key in self.windows:
                return replace(self, windows={**self.windows, key: value})
        return None


class VariableContext(Protocol):
    """What the runtime's own tools, such as `find_tools`, get beyond a `ToolContext`."""

    @property
    def variables(self) -> Variables: ...

    def set_variable(self, key: str, value: Any) -> None: ...
