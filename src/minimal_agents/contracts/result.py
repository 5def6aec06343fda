"""The result of a run, and the errors that carry it when the run has no answer."""

from typing import Any, Generic

import msgspec
from typing_extensions import TypeVar

from .errors import AgentError
from .events import HumanAsked, Status, WaitStarted
from .messages import Usage

Output_co = TypeVar("Output_co", covariant=True, default=Any)


class Result(msgspec.Struct, Generic[Output_co], frozen=True):
    """How a run ended. `session.send` and the methods that answer a question return one.

    `status` is "done", "limit" (a partial answer), "waiting", "failed", "cancelled" or "refused"
    (by a check). Answer a waiting run's questions with `Session.approve` or `Session.deny`.
    """

    status: Status  # how the run ended
    text: str  # the answer, or else what happened
    session: str  # the session's id
    usage: Usage = Usage()  # the tokens and the cost of the run, with its sub-agents
    pending: list[HumanAsked] = []  # the questions that wait for a person
    output: Output_co | None = None  # the validated answer, if there is an output type
    thinking: str = ""  # the text of the run's latest `run.think`
    skill: str | None = None  # the name of the skill that the run last activated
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
    """The run waits for a person, a signal or a time. Go on with the session `result.session`."""


class RunCancelled(RunError):
    """The run was cancelled before it had an answer. Its session can `resume()` it."""
