"""Models that take over from one another."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from ..contracts.errors import ModelError
from ..contracts.messages import LLMResponse
from ..contracts.model import Emit, Model, Request, Retrying

_OUTAGES = ("unreachable", "server", "cut", "rate_limit", "quota")
_REST_SECONDS = 300  # so that every step does not wait through the same retries


class FallbackModel:
    """A wrong key or a refused request is the user's to mend, and is never passed on."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.name = models[0].name
        self._models = models
        self._resting: dict[int, float] = {}

    def _in_order(self) -> list[Model]:
        now = time.monotonic()
        return sorted(self._models, key=lambda model: self._resting.get(id(model), 0) > now)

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
                if error.fault == "overflow":  # compacted for this model, and asked again
                    raise
                problems.append(f"{model.name}: {error}")
                if outage := error.fault in _OUTAGES:
                    self._resting[id(model)] = time.monotonic() + _REST_SECONDS
                else:  # a stand-in that cannot work must not keep the first choice waiting
                    self._resting.clear()
                if not (outage and models):
                    raise ModelError(" ".join(problems), error.fault) from error
                emit(Retrying(f"{problems[-1]} Switching to {models[0].name}."))
