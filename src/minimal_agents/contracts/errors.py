"""The errors that this package raises. Each message says what happened and what to do next."""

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
    """A setting or argument is wrong, so nothing was started. The message says how to fix it."""


class StoreError(AgentError):
    """The session store cannot be read or written. The events already stored are unchanged."""


class SessionBusy(StoreError):
    """Another task or process is running this session. Try again when it has finished."""


class LogMismatch(AgentError):
    """On resume or replay, the agent's code differed from its log. `step` says where."""

    def __init__(self, message: str, step: str = "") -> None:
        super().__init__(message)
        self.step = step


class Retry(Exception):
    """Raise this in `check_output` to have the model answer again. The model gets the message."""


class Refuse(Exception):
    """Raise this in a check to end the run as "refused". The user gets the message."""


class ModelError(AgentError):
    """A model call failed, after any retries. `fault` names the cause, such as "auth"."""

    def __init__(
        self, message: str, fault: ModelFault = "server", window: int | None = None
    ) -> None:
        super().__init__(message)
        self.window = window  # the context window in tokens, where an overflow names it
        self.fault: ModelFault = fault
