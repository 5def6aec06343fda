"""Errors that we expect. Each message says what happened and what to do next."""

from typing import Literal

ModelFault = Literal[
    "auth",
    "unreachable",
    "unknown_model",
    "overflow",
    "quota",
    "rate_limit",
    "moderation",
    "bad_request",
    "server",
    "cut",
    "unusable",
]


class AgentError(RuntimeError):
    """The base of every error that this package raises on purpose."""


class ConfigError(AgentError, ValueError):
    """A setting or argument is wrong, and nothing was started."""


class StoreError(AgentError):
    """The log cannot be read or written. What it already holds is untouched."""


class SessionBusy(StoreError):
    """Another writer is advancing this session."""


class LogMismatch(AgentError):
    """The agent asked for a step other than the one its log holds."""

    def __init__(self, message: str, step: str = "") -> None:
        super().__init__(message)
        self.step = step


class ModelError(AgentError):
    """A model call failed, after any retries."""

    def __init__(
        self, message: str, fault: ModelFault = "server", window: int | None = None
    ) -> None:
        super().__init__(message)
        self.window = window  # the context window in tokens, where an overflow names it
        self.fault: ModelFault = fault
