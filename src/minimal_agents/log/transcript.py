"""One scope's messages. Every call has exactly one result beside it, whenever the run is cut."""

from dataclasses import dataclass, field
from typing import Any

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


@dataclass(slots=True)
class Transcript:
    messages: list[Message] = field(default_factory=list)
    system: str = ""
    first_result: int = 0  # where the results of the latest reply begin
    fold: Compacted | None = None
    memo: dict[Any, Any] = field(default_factory=dict)

    def ask(self, event: ModelAsked, run: RunStarted) -> None:
        if event.keep is not None:
            del self.messages[event.keep :]
            if self.fold and self.fold.step != event.step and event.keep < self.fold.shortened:
                self.fold = None  # the agent has rewritten what was folded
        if event.system is not None:
            self.system = event.system
        self.messages += event.added
        # A run's images are logged once, and go with each request that states its task.
        if run.images and event.added and all(m.images is not run.images for m in self.messages):
            last = self.messages[-1]
            if last.role == "user" and run.input in last.content:
                self.messages[-1] = replace(last, images=run.images)

    def answer(self, response: LLMResponse) -> None:
        if response.content or response.tool_calls:  # servers refuse an empty message
            self.messages.append(response.to_message())
        self.first_result = len(self.messages)
        self.messages += [Message("tool", _NOT_RUN, c.name, c.id) for c in response.tool_calls]

    def fill(self, slot: int, result: ToolResponse) -> None:
        position = self.first_result + slot
        self.messages[position] = replace(
            self.messages[position], content=result.to_message(), images=result.images
        )
