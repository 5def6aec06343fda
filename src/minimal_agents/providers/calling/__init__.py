"""Calling modes: native, text, constrained and reasoned ways to offer tools to any `Model`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import get_args

from ...contracts.errors import ConfigError, ModelError
from ...contracts.messages import LLMResponse
from ...contracts.model import Calling, Emit, Model, Request, Retrying
from . import constrained, native, text

_RESPOND: dict[str, Callable[[Model, Request, Emit], Awaitable[LLMResponse]]] = {
    "native": native.respond,
    "text": text.respond,
    "constrained": partial(constrained.respond, thinks=False),
    "reasoned": partial(constrained.respond, thinks=True),
}
CALLINGS: tuple[str, ...] = tuple(mode for mode in get_args(Calling) if mode != "auto")
# In parameters. A thought helps SmolLM3 3B, but makes SmolLM2 1.7B repeat its last call.
_ENOUGH_TO_THINK = 2_000_000_000


def check_calling(calling: str, *also: str) -> None:
    """Raise `ConfigError` unless `calling` is a calling mode or one of `also`."""
    if calling not in (known := (*also, *CALLINGS)):
        raise ConfigError(
            f"{calling!r} is no way of calling tools. Choose from {', '.join(known)}."
        )


def with_calling(model: Model, calling: str) -> Model:
    """Wrap a model in a calling mode. "auto" needs a model that has `shows_tools()`."""
    check_calling(calling, "auto")
    if calling == "native" or (calling == "auto" and not hasattr(model, "shows_tools")):
        return model
    return _CallingModel(model, calling)


async def choose(calling: str, model: Model, request: Request) -> str:
    """Return the calling mode for a request, which is `calling` unless that is "auto"."""
    if calling != "auto":
        return calling
    shows = await model.shows_tools()  # type: ignore[attr-defined]
    if shows is False:
        size = await model.size() if hasattr(model, "size") else 0
        return "reasoned" if size >= _ENOUGH_TO_THINK else "constrained"
    # A server that did not read the model's call may not show it to the model either.
    return "text" if shows is None and native.has_recovered_calls(request) else "native"


def as_sent(request: Request, calling: str) -> Request:
    """Return the request as the model receives it in a calling mode, such as `reply.calling`."""
    check_calling(calling)
    if calling == "native" or not _involves_tools(request):
        return request
    if calling == "text":
        return text.rewrite(request)
    return constrained.rewrite(request, thinks=calling == "reasoned")


def _involves_tools(request: Request) -> bool:
    return bool(request.tools) or any(message.tool_calls for message in request.messages)


class _CallingModel:
    def __init__(self, model: Model, calling: str) -> None:
        self.name, self.self_hosted = model.name, getattr(model, "self_hosted", False)
        self._model, self._calling = model, calling

    async def window(self) -> int | None:
        return await self._model.window()

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        if not _involves_tools(request):
            return await self._model.respond(request, emit)
        calling = await choose(self._calling, self._model, request)
        try:
            return await _RESPOND[calling](self._model, request, emit)
        except ModelError as error:
            refused = calling == "native" and error.fault == "bad_request"
            calling = await choose(self._calling, self._model, request)
            if not refused or calling == "native":
                raise
        emit(Retrying(f"The server takes no tools for {self.name}; using the prompt."))
        return await _RESPOND[calling](self._model, request, emit)
