"""Fallback from one model to the next when a server is unavailable."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse
from ..contracts.model import Emit, Model, Request, Retrying

_OUTAGES = ("unreachable", "server", "cut", "rate_limit", "quota")
_COOLDOWN_SECONDS = 300  # so that later steps do not repeat the same failing retries


class FallbackModel:
    """Tries models in order. Only an outage causes a fallback; a wrong key or request does not."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.name = models[0].name
        self._models = models
        self._cooldown_ends: dict[int, float] = {}

    def _in_order(self) -> list[Model]:
        now = time.monotonic()
        return sorted(self._models, key=lambda model: self._cooldown_ends.get(id(model), 0) > now)

    async def window(self) -> int | None:
        return await self._in_order()[0].window()

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        models, problems = self._in_order(), []
        while True:
            model = models.pop(0)
            try:
                reply = await model.respond(request, emit)
                return reply if reply.model else replace(reply, model=model.name)
            except ModelError as error:
                if error.fault == "overflow":  # the caller compacts the transcript and retries
                    raise
                problems.append(f"{model.name}: {error}")
                if outage := error.fault in _OUTAGES:
                    self._cooldown_ends[id(model)] = time.monotonic() + _COOLDOWN_SECONDS
                else:  # this fallback is misconfigured, so try the first model next time
                    self._cooldown_ends.clear()
                if not (outage and models):
                    raise ModelError(" ".join(problems), error.fault) from error
                emit(Retrying(f"{problems[-1]} Switching to {models[0].name}."))
