"""The `Skill` value, which is made in Python or read from a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..contracts.errors import ConfigError
from ..tools.base import Tool
from ..tools.function import as_tool

LISTS = ("tools", "requires", "aliases", "keywords", "examples", "counter_examples", "limits")


@dataclass(frozen=True)
class Skill:
    """Instructions (`body`) and tools for one kind of task, which an agent loads when needed."""

    name: str  # the name by which it is loaded
    description: str = ""  # what it is for, as the model reads it in the list of skills
    body: str = ""  # the instructions
    # Names of the agent's tools, or new tools, that it needs.
    tools: Sequence[str | Tool | Callable[..., Any]] = ()
    requires: Sequence[str] = ()  # the skills whose instructions and tools come first
    when_to_use: str = ""  # when the model should load it
    aliases: Sequence[str] = ()  # other names that load it
    keywords: Sequence[str] = ()  # words in a message that activate it
    examples: Sequence[str] = ()  # requests that it is for
    counter_examples: Sequence[str] = ()  # requests that it is not for
    limits: Sequence[str] = ()  # what it cannot do
    source: Path | None = None  # the file that it was read from
    manual: bool = False  # whether it is hidden from the model, so that only a person can load it

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or "\n" in self.name:
            raise ConfigError(f"A skill's name is one line of text, not {self.name!r:.80}.")
        for field in LISTS:
            given = getattr(self, field)
            items = ([given] if given else []) if isinstance(given, str) else list(given)
            if field == "tools":
                items = [item if isinstance(item, str) else as_tool(item) for item in items]
            elif not all(isinstance(item, str) for item in items):
                raise ConfigError(f"The {field} of the skill {self.name} must be a list of texts.")
            object.__setattr__(self, field, tuple(items))
        object.__setattr__(self, "source", self.source and Path(self.source).absolute())

    @property
    def tool_names(self) -> list[str]:
        """The names of the skill's tools, whether it gives them by name or brings its own."""
        return [tool if isinstance(tool, str) else as_tool(tool).name for tool in self.tools]

    @property
    def folder(self) -> Path | None:
        """The folder of the skill's bundled files, or None unless it came from a SKILL.md."""
        bundled = self.source and self.source.name.lower() == "skill.md"
        return self.source.parent if self.source and bundled else None
