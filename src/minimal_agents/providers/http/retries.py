"""How long to wait for a model, and how often to try again."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from msgspec import Struct

from ...contracts.messages import LLMResponse
from ...contracts.model import Emit, Retrying
from .endpoint import Endpoint
from .failures import Failure, explain, summarise


class Patience(Struct, frozen=True, kw_only=True):
    """Limits on waiting, in seconds. A laptop can take minutes to read a long prompt."""

    connect: float = 10
    first_token: float = 900
    silence: float = 300  # without a byte, once the reply has begun
    stall: float = 600  # with keep-alives but no content, once the reply has begun
    retries: int = 4
    backoff: float = 0.5  # the first pause, which doubles
    total_pause: float = 120


async def with_retries(
    attempt: Callable[[], Awaitable[LLMResponse]],
    emit: Emit,
    patience: Patience,
    endpoint: Endpoint,
    model: str,
) -> LLMResponse:
    tried, paused = 0, 0.0
    while True:
        try:
            return await attempt()
        except Failure as failure:
            pause = failure.wait
            if pause is None:
                pause = patience.backoff * 2**tried * random.uniform(0.75, 1)
                if failure.fault == "rate_limit":  # four pauses outlast a limit by the minute
                    pause *= 4 * 1.5**tried
            allowed = patience.retries if failure.retries is None else failure.retries
            if tried >= min(allowed, patience.retries) or paused + pause > patience.total_pause:
                # The failure is not chained: it may quote the key.
                raise explain(failure, endpoint, model) from None
            emit(Retrying(summarise(failure, endpoint), pause))
        await asyncio.sleep(pause)
        tried, paused = tried + 1, paused + pause
