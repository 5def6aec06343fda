"""A tool as the model, the policy and the tool's own code see it."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, Self, runtime_checkable

from msgspec import Struct

Risk = Literal["read", "write", "execute", "network"]


class ToolExample(Struct, frozen=True, omit_defaults=True):
    """Sample arguments. With a task, a result and an answer it is a worked example too."""

    arguments: dict[str, Any]
    task: str = ""
    result: str = ""
    answer: str = ""
    after: tuple[str, dict[str, Any], str] | None = None  # an earlier tool, arguments and result


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    """A tool's entry in the model's menu."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON Schema
    examples: tuple[ToolExample, ...] = ()
    reads_only: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The Chat Completions form."""
        entry = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": entry}

    @classmethod
    def from_dict(cls, tool: Mapping[str, Any]) -> Self:
        entry = tool.get("function", tool)
        parameters = entry.get("parameters") or {"type": "object", "properties": {}}
        return cls(entry["name"], entry.get("description") or "", parameters)


class Gated(Protocol):
    """What a policy may know about a tool."""

    name: str
    risk: Risk | None
    confirm: bool
    also_called: tuple[str, ...]
    zone: str
    outbound: bool


@runtime_checkable
class ToolContext(Protocol):
    """A tool's view of the run. A function gets it by annotating a parameter with this type."""

    @property
    def session(self) -> str:
        """The session's id."""

    @property
    def idempotency_key(self) -> str:
        """Unique to this call, and the same each time that it is tried again."""

    def note(self, key: str, value: Any) -> None:
        """Log a JSON value that later calls in this session can read, even after a restart."""

    def noted(self, key: str) -> Any:
        """The latest value noted under a key, or None."""

    def artifact(self, name: str) -> str | None:
        """The whole text of a result that was cut, or None if there is no such artifact."""

    async def ask(self, prompt: str) -> str:
        """Ask the agent's model, in a transcript of its own. The call is logged and budgeted."""
