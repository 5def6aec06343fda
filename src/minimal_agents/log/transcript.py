"""The messages of one scope. Every tool call has exactly one result, wherever the run stops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ..contracts.events import Compacted, ModelAsked, RunStarted
from ..contracts.messages import Image, LLMResponse, Message, request_tokens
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
).to_message()
DEFERRED = ToolResponse.success(
    "This call has done its part. Its result has not come."
).to_message()


class Turns:
    """Each run's input and answer, which is `agent.history`. A value never changes.

    Most runs do not read their history. So turns from a checkpoint are decoded only on first use.
    """

    def __init__(self, messages: Sequence[Message] = (), encoded: bytes = b"") -> None:
        self._parts = encoded, list(messages)  # earlier turns as JSON Lines, and later ones

    @property
    def messages(self) -> list[Message]:
        encoded, later = self._parts
        if encoded:
            self._parts = b"", msgspec.json.Decoder(Message).decode_lines(encoded) + later
        return self._parts[1]

    def plus(self, turn: list[Message], keep: int | None = None) -> "Turns":
        """Return these turns, or the first `keep` messages of them, with one more."""
        encoded, later = self._parts if keep is None else (b"", self.messages[:keep])
        return Turns(later + turn, encoded)

    def encode(self) -> bytes:
        encoded, later = self._parts
        return encoded + msgspec.json.Encoder().encode_lines(later)


class SentRequest(NamedTuple):
    """Enough to rebuild an earlier request from its transcript, and the size that it had."""

    system: str
    menu: int
    length: int  # how many of the transcript's messages it held
    compaction: Compacted | None
    tokens: int  # as the server reported them
    calling: str = "native"  # how the tools were offered


@dataclass(eq=False)
class Transcript:
    """Every message in full. `compaction` says how much of them the model still sees."""

    messages: list[Message] = field(default_factory=list)
    system: str = ""
    first_result: int = 0  # where the results of the latest reply begin
    compaction: Compacted | None = None
    omitted: int = 0  # summarised messages before this one may be placeholders, from a checkpoint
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
            for back, message in enumerate(reversed(event.added), 1):  # steering may follow it
                if message.role == "user" and run.input in message.content:
                    self.messages[-back] = replace(message, images=run.images)
                    break

    def add_reply(self, response: LLMResponse, menu: int) -> None:
        """Append the reply, and for each of its calls a result that reads "not run"."""
        if tokens := request_tokens(response):
            self.measured, self.overflowed = self.as_sent(menu, tokens, response.calling), None
        if response.content or response.tool_calls:  # servers refuse an empty message
            self.messages.append(response.to_message())
        self.first_result = len(self.messages)
        self.messages += [Message("tool", _NOT_RUN, c.name, c.id) for c in response.tool_calls]

    def set_result(self, slot: int, text: str, images: tuple[Image, ...] = ()) -> None:
        """Put in the result of the latest reply's call number `slot`."""
        position = self.first_result + slot
        self.messages[position] = replace(self.messages[position], content=text, images=images)

    def compact(self, event: Compacted) -> None:
        self.compaction, self.compacted_by = event, (self.measured, self.overflowed)

    def as_sent(self, menu: int, tokens: int = 0, calling: str = "native") -> SentRequest:
        return SentRequest(self.system, menu, len(self.messages), self.compaction, tokens, calling)

    def _keep_first(self, count: int, step: str) -> None:
        """Drop the other messages, and whatever was known about them."""
        del self.messages[count:]
        if (old := self.compaction) and old.step != step and count < old.shortened:
            self.compaction = None
        if self.measured and count < self.measured.length:
            self.measured = None
        if self.overflowed and count < self.overflowed.length:
            self.overflowed = None
