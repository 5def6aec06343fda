"""The result of a run, and the errors that carry it when the run has no answer."""

from typing import Any, Generic

import msgspec
from typing_extensions import TypeVar

from .errors import AgentError
from .events import HumanAsked, Status, WaitStarted
from .messages import Usage

Output_co = TypeVar("Output_co", covariant=True, default=Any)


class Result(msgspec.Struct, Generic[Output_co], frozen=True):
    """The outcome of a run: its `status`, its `text`, and the id of its `session`.

    `status` is "done", "limit" (a partial answer), "waiting", "failed", "cancelled" or "refused"
    (by a check). A waiting run lists its questions in `pending`.
    Answer them with `Session.approve` or `Session.deny`.
    """

    status: Status
    text: str  # the answer; for any other outcome, what happened
    session: str
    usage: Usage = Usage()
    pending: list[HumanAsked] = []
    output: Output_co | None = None  # the validated answer, if there is an output type
    thinking: str = ""
    skill: str | None = None
    waits: list[WaitStarted] = []  # the signals and times that a waiting run waits for

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON data, without `output`, which may be any Python object."""
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(self, output=None))
        fields["usage"] = msgspec.structs.asdict(self.usage)
        fields["usage"]["total_tokens"] = self.usage.total_tokens
        del fields["output"]
        if not self.waits:
            del fields["waits"]
        return fields


class RunError(AgentError):
    """`agent.run()` ended without an answer. `result` holds the status and the session id."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.text)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


class RunFailed(RunError):
    """An error or a check ended the run. After an error, fix it and `resume()` the session."""


class RunWaiting(RunError):
    """The run waits for an approval. Answer it on `agent.session(error.result.session)`."""


class RunCancelled(RunError):
    """The run was cancelled before it had an answer. Its session can `resume()` it."""
