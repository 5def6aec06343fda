"""What comes back from a tool. A failure is a value like any other result."""

import json
from enum import StrEnum
from typing import Any, Self

from msgspec import Struct

from .images import Image


class ToolStatus(StrEnum):
    SUCCESS = "success"
    ERROR = "error"


class ToolErrorCode(StrEnum):
    NOT_FOUND = "not_found"
    PERMISSION_DENIED = "permission_denied"
    TIMEOUT = "timeout"
    INVALID_PARAM = "invalid_input"
    EXECUTION_ERROR = "execution_failed"


_SUGGESTIONS: dict[str, str] = {
    ToolErrorCode.NOT_FOUND: "Check the name, or look for what does exist.",
    ToolErrorCode.PERMISSION_DENIED: "Do not try this again. Find another way, or tell the user.",
    ToolErrorCode.TIMEOUT: "Try a smaller request.",
    ToolErrorCode.INVALID_PARAM: "Correct the arguments and call again.",
    ToolErrorCode.EXECUTION_ERROR: "Try another way, or tell the user what failed.",
}
_WITHHELD = "The tool failed. The details are in the log and are not shown here."
_encoder = json.JSONEncoder(ensure_ascii=False, default=str)  # `dumps` would make one each time


def as_text(value: Any) -> str:
    """A string as it is, and any other JSON value as JSON."""
    return value if isinstance(value, str) else _encoder.encode(value)


class ToolResponse(Struct, frozen=True, omit_defaults=True):
    status: ToolStatus
    text: str
    data: dict[str, Any] = {}
    error_info: dict[str, Any] | None = None  # code, message, suggestion, retryable, safe
    warning: str = ""
    images: tuple[Image, ...] = ()  # `text` has a marker for each

    @classmethod
    def success(cls, text: str, data: dict[str, Any] | None = None) -> Self:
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
        """A failure. With `safe=False` only the log, not the model, gets message and data."""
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
        return self.status == ToolStatus.SUCCESS

    def to_message(self) -> str:
        """The JSON text that the model reads. What only restates the other field is left out."""
        message: dict[str, Any] = {"status": self.status, "text": self.text}
        if self.data.keys() == {"output"} and as_text(self.data["output"]) == self.text:
            pass
        elif self.data:
            message["data"] = self.data
            if self.text.startswith("{") and self.text == as_text(self.data):
                del message["text"]
        if info := self.error_info:
            if not info.get("safe", True):
                message = {"status": self.status, "text": _WITHHELD}
            message["error"] = {key: info.get(key) for key in ("code", "suggestion", "retryable")}
        if self.warning:
            message["warning"] = self.warning
        return as_text(message)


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
