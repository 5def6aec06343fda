"""A tool's definition, context and result. A failure is a result like any other."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, Literal, Protocol, Self, runtime_checkable

from msgspec import Struct, field

from .errors import ConfigError
from .messages import Image
from .text import as_text

Risk = Literal["read", "write", "execute", "network"]


class ToolExample(Struct, frozen=True, omit_defaults=True):
    """Sample arguments. With a task, a result and an answer it is a worked example too."""

    arguments: dict[str, Any]  # the arguments of the call
    task: str = ""  # what a user might ask, which leads to this call
    result: str = ""  # what the tool would return
    answer: str = ""  # what the model should then answer
    # The tool, arguments and result of a call that comes before this one.
    after: tuple[str, dict[str, Any], str] | None = None
    # What the model should think before each call and before the answer, one sentence or two each.
    thoughts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.thoughts, str):
            raise ConfigError(f"thoughts is a tuple of texts, such as ({self.thoughts!r},).")


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    """A tool's name, description and parameters, as the model is told them."""

    name: str  # the name by which the model calls it
    description: str  # what the tool does
    parameters: dict[str, Any]  # the JSON Schema of its arguments
    examples: tuple[ToolExample, ...] = ()  # sample calls
    reads_only: bool = False  # whether its risk is "read"

    def to_dict(self) -> dict[str, Any]:
        """Return the definition in the Chat Completions form."""
        entry = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": entry}

    @classmethod
    def from_dict(cls, tool: Mapping[str, Any]) -> Self:
        """Read a definition in the Chat Completions form."""
        entry = tool.get("function", tool)
        parameters = entry.get("parameters") or {"type": "object", "properties": {}}
        return cls(entry["name"], entry.get("description") or "", parameters)


class Gated(Protocol):
    """The attributes of a tool that the permission policy reads."""

    name: str
    risk: Risk | None
    confirm: bool | Callable[..., bool]
    also_called: tuple[str, ...]
    zone: str
    outbound: bool


@runtime_checkable
class ToolContext(Protocol):
    """A tool's view of the run. A function gets it by annotating a parameter with this type."""

    @property
    def session(self) -> str:
        """The id of the session in which the call is made."""

    @property
    def idempotency_key(self) -> str:
        """A key that is unique to this call, and is the same each time that the call is tried."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The session's metadata, which the model never sees."""

    @property
    def deps(self) -> Any:
        """What the agent's `deps=` function built for this session, in this process."""

    def note(self, key: str, value: Any) -> None:
        """Log a JSON value that later calls in this session can read, even after a restart."""

    def noted(self, key: str) -> Any:
        """Return the latest value that was noted under a key, or None."""

    def artifact(self, name: str) -> str | None:
        """Return the whole text of a result that was cut, or None if there is no such artifact."""

    async def ask(self, prompt: str) -> str:
        """Ask the agent's model, in a transcript of its own. The call is logged and budgeted."""


@runtime_checkable
class Notifying(Protocol):
    """What the context of a call inside a run offers to built-in tools, beyond `ToolContext`."""

    def notify(self, text: str, *, key: str) -> None:
        """Tell the model something before its next call, in this run or a later one.

        It may be called from any thread, also after the call has ended. A key counts only once.
        """


class ToolStatus(StrEnum):
    """Whether a tool call succeeded or failed."""

    SUCCESS = "success"  # the call did its work
    ERROR = "error"  # the call failed, or was not allowed to run


class ToolErrorCode(StrEnum):
    """The kind of a tool's failure. Each kind has default advice for the model."""

    NOT_FOUND = "not_found"  # the tool, or something that the call names, does not exist
    PERMISSION_DENIED = "permission_denied"  # a policy, a person or the tool did not allow it
    TIMEOUT = "timeout"  # the call took too long
    INVALID_PARAM = "invalid_input"  # the arguments are wrong
    EXECUTION_ERROR = "execution_failed"  # any other failure


_SUGGESTIONS: dict[str, str] = {
    ToolErrorCode.NOT_FOUND: "Check the name, or look for what does exist.",
    ToolErrorCode.PERMISSION_DENIED: "Do not try this again. Find another way, or tell the user.",
    ToolErrorCode.TIMEOUT: "Try a smaller request.",
    ToolErrorCode.INVALID_PARAM: "Correct the arguments and call again.",
    ToolErrorCode.EXECUTION_ERROR: "Try another way, or tell the user what failed.",
}
_LONG_TEXT = 2000  # characters
_WITHHELD = "The tool failed. The details are in the log and are not shown here."


class Deferred(Struct, frozen=True):
    """Return this from a tool whose result comes later, as the value of a signal.

    The run waits for `session.signal(signal, value)`. The tool is not run again.
    """

    signal: str  # the signal's name
    timeout: float | None = None  # the most seconds to wait

    def __post_init__(self) -> None:
        if not (isinstance(self.signal, str) and self.signal):
            raise ValueError(f"Deferred takes the name of a signal, not {self.signal!r:.80}.")
        if not (self.timeout is None or isinstance(self.timeout, int | float)):
            raise ValueError(f"timeout is a number of seconds, not {self.timeout!r:.80}.")


class ToolResponse(Struct, frozen=True, omit_defaults=True):
    """The result of a tool call, as text and optional data. Make one with `success` or `error`."""

    status: ToolStatus  # whether the call succeeded
    text: str  # the result or the error, as text
    data: dict[str, Any] = {}  # the result as JSON data
    # For an error, its "code", "message", "suggestion", "retryable" and "safe".
    error_info: dict[str, Any] | None = None
    warning: str = ""  # a remark for the model, for example that it is repeating itself
    images: tuple[Image, ...] = ()  # the pictures in the result. `text` has a marker for each
    _deferred: Deferred | None = field(default=None, name="deferred")  # if the tool returned one
    # Whether the model gets only `text`, because `data` adds nothing.
    _text_only: bool = field(default=False, name="text_only")

    @classmethod
    def success(cls, text: str, data: dict[str, Any] | None = None) -> Self:
        """Make a successful result. The model reads both `text` and `data`."""
        return cls(ToolStatus.SUCCESS, text, data or {})

    @classmethod
    def error(
        cls,
        code: str,
        message: str,
        *,
        suggestion: str = "",
        retryable: bool = False,
        safe: bool = True,
        data: dict[str, Any] | None = None,
    ) -> Self:
        """Make an error result. With `safe=False`, the model gets neither `message` nor `data`."""
        info = {
            "code": code,
            "message": message,
            "suggestion": suggestion or _SUGGESTIONS.get(code, ""),
            "retryable": retryable,
            "safe": safe,
        }
        return cls(ToolStatus.ERROR, message, data or {}, info)

    @property
    def ok(self) -> bool:
        """Whether the call succeeded."""
        return self.status == ToolStatus.SUCCESS

    def to_message(self) -> str:
        """Return the JSON text for the model. If `text` and `data` agree, only one is sent."""
        message: dict[str, Any] = {"status": self.status, "text": self.text}
        if self._text_only or (
            self.data.keys() == {"output"} and as_text(self.data["output"]) == self.text
        ):
            pass
        elif self.data:
            message["data"] = self.data
            if self._data_holds_text():
                del message["text"]
        if info := self.error_info:
            if not info.get("safe", True):
                message = {"status": self.status, "text": _WITHHELD}
            message["error"] = {key: info.get(key) for key in ("code", "suggestion", "retryable")}
        if self.warning:
            message["warning"] = self.warning
        return as_text(message)

    def _data_holds_text(self) -> bool:
        """MCP servers send a value twice, spaced differently. That matters once it is long."""
        if len(self.text) < _LONG_TEXT:
            return self.text.startswith("{") and self.text == as_text(self.data)
        value = self.data["result"] if self.data.keys() == {"result"} else self.data
        forms = as_text(self.data), "".join(map(as_text, value if type(value) is list else [value]))
        return "".join(self.text.split()) in ("".join(form.split()) for form in forms)


def deferred_by(response: ToolResponse) -> Deferred | None:
    """Return what the call still waits for, if its tool returned a `Deferred`."""
    return response._deferred


def is_text_only(response: ToolResponse) -> bool:
    return response._text_only


class ToolError(Exception):
    """Raise this in a tool to choose the code and the advice that the model gets."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        suggestion: str = "",
        retryable: bool = False,
        safe: bool = True,
    ) -> None:
        super().__init__(message)
        self.response = ToolResponse.error(
            code, message, suggestion=suggestion, retryable=retryable, safe=safe
        )
