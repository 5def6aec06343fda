"""The interface of a model, which takes a request, streams deltas and returns a whole reply."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct

from .messages import LLMResponse, Message
from .tools import ToolSpec

# How tools are offered to a model. "auto" chooses one of the other modes for each request.
Calling = Literal["auto", "native", "text", "constrained", "reasoned"]


class Request(Struct, frozen=True):
    """What the model sees in one call. A system prompt is the first message."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    options: dict[str, Any] = {}  # temperature and the like: only what the user set
    schema: dict[str, Any] | None = None  # the answer's JSON Schema; the prompt also states it
    # Shared by the requests of one transcript, whose messages are the same objects each time,
    # so that a provider can keep what it has encoded and encode only the new tail.
    cache: dict[Any, Any] = {}


class _Delta(Struct, frozen=True):
    """A streaming update. Watchers get it at once, and the log does not store it."""

    @property
    def type(self) -> str:
        """The delta's name, such as "text_delta"."""
        return str(self.__struct_config__.tag)


class TextDelta(_Delta, frozen=True, tag="text_delta"):
    """The next piece of a reply's text."""

    type: ClassVar[Literal["text_delta"]]
    text: str  # the new text
    step: str = ""  # the key of the model call
    # Whether it is said to the user. A plan's, a check's or a sub-agent's is not.
    is_answer: bool = False


class ReasoningDelta(_Delta, frozen=True, tag="reasoning_delta"):
    """The next piece of the model's reasoning."""

    type: ClassVar[Literal["reasoning_delta"]]
    text: str  # the new text
    step: str = ""  # the key of the model call


class Retrying(_Delta, frozen=True, tag="retrying"):
    """An attempt has failed, and the model is asked again. Discard this step's deltas so far."""

    type: ClassVar[Literal["retrying"]]
    reason: str  # why the attempt failed
    delay: float = 0.0  # the seconds until the next attempt
    step: str = ""  # the key of the model call


Delta = TextDelta | ReasoningDelta | Retrying
Emit = Callable[[Delta], None]


class Model(Protocol):
    @property
    def name(self) -> str: ...

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        """Emit deltas as they arrive and return the whole reply, or raise `ModelError`."""

    async def window(self) -> int | None:
        """Return the context window in tokens, or None if it is not known."""
