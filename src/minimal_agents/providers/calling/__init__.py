"""Calling modes: native, text and constrained ways to offer tools to any `Model`."""

from ...contracts.errors import ConfigError, ModelError
from ...contracts.messages import LLMResponse
from ...contracts.model import Emit, Model, Request, Retrying
from . import constrained, text

CALLINGS = ("native", "text", "constrained")


def check_calling(calling: str, *also: str) -> None:
    """Raise `ConfigError` unless `calling` is a calling mode or one of `also`."""
    if calling not in (known := (*also, *CALLINGS)):
        raise ConfigError(
            f"{calling!r} is no way of calling tools. Choose from {', '.join(known)}."
        )


def with_calling(model: Model, calling: str) -> Model:
    """Wrap a model in a calling mode. "auto" is native unless `shows_tools()` returns False."""
    check_calling(calling, "auto")
    if calling == "native" or (calling == "auto" and not hasattr(model, "shows_tools")):
        return model
    return _CallingModel(model, calling)


def as_sent(request: Request, calling: str) -> Request:
    """Return the request as the model receives it in a calling mode, such as `reply.calling`."""
    check_calling(calling)
    if calling == "native" or not _involves_tools(request):
        return request
    return text.rewrite(request) if calling == "text" else constrained.rewrite(request)


def _involves_tools(request: Request) -> bool:
    return bool(request.tools) or any(message.tool_calls for message in request.messages)


class _CallingModel:
    def __init__(self, model: Model, calling: str) -> None:
        self.name, self.self_hosted = model.name, getattr(model, "self_hosted", False)
        self._model, self._calling = model, calling

    async def window(self) -> int | None:
        return await self._model.window()

    async def _hides_tools(self) -> bool:
        return await self._model.shows_tools() is False  # type: ignore[attr-defined]

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        calling = self._calling
        if calling == "native" or not _involves_tools(request):
            return await self._model.respond(request, emit)
        if calling == "auto":
            calling = "constrained" if await self._hides_tools() else "native"
        if calling == "native":
            try:
                reply = await self._model.respond(request, emit)
            except ModelError as error:
                if error.fault != "bad_request" or not await self._hides_tools():
                    raise
                emit(Retrying(f"The server takes no tools for {self.name}; using the prompt."))
                calling = "constrained"
        if calling != "native":
            respond = text.respond if calling == "text" else constrained.respond
            reply = await respond(self._model, request, emit)
        self._calling = calling  # only after a success, as a server that is down reports nothing
        return reply
