"""How a run came out."""

from typing import Any

import msgspec

from .errors import AgentError
from .events import HumanAsked, Status
from .messages import Usage


class Result(msgspec.Struct, frozen=True):
    status: Status
    text: str  # the answer; for any other outcome, what happened
    session: str
    usage: Usage = Usage()
    pending: list[HumanAsked] = []
    output: Any = None  # the validated value, when an output type was given
    thinking: str = ""
    skill: str | None = None

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(self, output=None))
        fields["usage"] = msgspec.structs.asdict(self.usage)
        fields["usage"]["total_tokens"] = self.usage.total_tokens
        del fields["output"]
        return fields


class RunError(AgentError):
    """A blocking run ended without an answer. `result.status` says how."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.text)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


class RunFailed(RunError):
    pass


class RunWaiting(RunError):
    """The run needs a person. Answer through `agent.session(error.result.session)`."""


class RunCancelled(RunError):
    pass
