"""The messages of one scope. Every tool call has exactly one result, wherever the run stops."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ..contracts.events import Compacted, ModelAsked, RunStarted
from ..contracts.messages import LLMResponse, Message
from ..contracts.tools import ToolErrorCode, ToolResponse

NOT_RUN = ToolResponse.error(
    ToolErrorCode.EXECUTION_ERROR,
    "This call was not run.",
    suggestion="Call it again if it is still needed.",
    retryable=True,
)
_NOT_RUN = NOT_RUN.to_message()
INTERRUPTED = ToolResponse.error(
    ToolErrorCode.EXECUTION_ERROR,
    "This call was interrupted, so its outcome is unknown.",
    suggestion="Check whether it took effect before you go on.",
)


class SentRequest(NamedTuple):
    """Enough to rebuild an earlier request from its transcript, and the size that it had."""

    system: str
    menu: int
    length: int  # how many of the transcript's messages it held
    compaction: Compacted | None
    tokens: int  # as the server reported them


@dataclass(eq=False)
class Transcript:
    """Every message in full. `compaction` says how much of them the model still sees."""

    messages: list[Message] = field(default_factory=list)
    system: str = ""
    first_result: int = 0  # where the results of the latest reply begin
    compaction: Compacted | None = None
    measured: SentRequest | None = None  # the latest request whose size the server reported
    overflowed: SentRequest | None = None  # a later one that the server found too long
    # The values of those two at the latest compaction.
    compacted_by: tuple[SentRequest | None, SentRequest | None] = None, None

    def add_request(self, event: ModelAsked, run: RunStarted) -> None:
        if event.keep is not None:
            self._keep_first(event.keep, event.step)
        if event.system is not None:
            self.system = event.system
        self.messages += event.added
        # A run's images are logged once, and go with each request that states its task.
        if run.images and event.added and all(m.images is not run.images for m in self.messages):
            last = self.messages[-1]
            if last.role == "user" and run.input in last.content:
                self.messages[-1] = replace(last, images=run.images)

    def add_reply(self, response: LLMResponse, menu: int) -> None:
        """Append the reply, and for each of its calls a result that reads "not run"."""
        if tokens := response.usage.input_tokens:
            self.measured, self.overflowed = self.as_sent(menu, tokens), None
        if response.content or response.tool_calls:  # servers refuse an empty message
            self.messages.append(response.to_message())
        self.first_result = len(self.messages)
        self.messages += [Message("tool", _NOT_RUN, c.name, c.id) for c in response.tool_calls]

    def set_result(self, slot: int, result: ToolResponse) -> None:
        """Put in the result of the latest reply's call number `slot`."""
        position = self.first_result + slot
        self.messages[position] = replace(
            self.messages[position], content=result.to_message(), images=result.images
        )

    def compact(self, event: Compacted) -> None:
        self.compaction, self.compacted_by = event, (self.measured, self.overflowed)

    def as_sent(self, menu: int, tokens: int = 0) -> SentRequest:
        return SentRequest(self.system, menu, len(self.messages), self.compaction, tokens)

    def _keep_first(self, count: int, step: str) -> None:
        """Drop the other messages, and whatever was known about them."""
        del self.messages[count:]
        if (old := self.compaction) and old.step != step and count < old.shortened:
            self.compaction = None
        if self.measured and count < self.measured.length:
            self.measured = None
        if self.overflowed and count < self.overflowed.length:
            self.overflowed = None
