"""Ways to offer tools to a model. Each wraps any `Model` and is one itself."""

from ...contracts.errors import ConfigError
from ...contracts.messages import LLMResponse
from ...contracts.model import Emit, Model, Request
from . import constrained, text

CALLINGS = ("native", "text", "constrained")
_WAYS = {"text": text, "constrained": constrained}

__all__ = ["CALLINGS", "as_sent", "check_calling", "with_calling"]


def check_calling(calling: str, *also: str) -> None:
    if calling not in (known := (*also, *CALLINGS)):
        raise ConfigError(
            f"{calling!r} is no way of calling tools. Choose from {', '.join(known)}."
        )


def with_calling(model: Model, calling: str) -> Model:
    """`auto` is native, unless the model's async `shows_tools()` says that it would not work."""
    check_calling(calling, "auto")
    if calling == "native" or (calling == "auto" and not hasattr(model, "shows_tools")):
        return model
    return _Calling(model, calling)


def as_sent(request: Request, calling: str) -> Request:
    """What the model under `with_calling` receives. A reply's `calling` names the way."""
    check_calling(calling)
    if calling == "native" or not _involves_tools(request):
        return request
    sent: Request = _WAYS[calling].rewrite(request)
    return sent


def _involves_tools(request: Request) -> bool:
    return bool(request.tools) or any(message.tool_calls for message in request.messages)


class _Calling:
    def __init__(self, model: Model, calling: str) -> None:
        self._model, self._calling = model, calling

    @property
    def name(self) -> str:
        return self._model.name

    async def window(self) -> int | None:
        return await self._model.window()

    async def shows_tools(self) -> bool | None:
        ask = getattr(self._model, "shows_tools", None)
        shows: bool | None = await ask() if ask else None
        return shows

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        calling = self._calling
        if calling == "native" or not _involves_tools(request):
            return await self._model.respond(request, emit)
        if calling == "auto":
            calling = "constrained" if await self.shows_tools() is False else "native"
        if calling == "native":
            reply = await self._model.respond(request, emit)
        else:
            reply = await _WAYS[calling].respond(self._model, request, emit)
        self._calling = calling  # only now: a server that was down has told us nothing
        return reply
