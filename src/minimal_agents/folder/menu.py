"""Chooses between the short and the full menu: the system prompt and tools that suit a model."""

import contextlib
from typing import Any

from ..contracts.errors import AgentError
from ..providers.connect import connect
from ..threads import block_on
from .settings import Menu, Settings

SMALLEST_FULL_WINDOW = 32_000  # tokens


def menu_for(settings: Settings) -> Menu:
    """Return "short" or "full". It may ask a server for its window, but loads no model."""
    if (menu := settings.menu or ("short" if settings.folder else "auto")) != "auto":
        return menu
    spec = settings.model or "local:"
    if spec.partition(":")[0] == "local" or settings.calling not in (None, "auto", "native"):
        return "short"
    with contextlib.suppress(AgentError):  # the first model call reports it
        model = connect(
            spec,
            base_url=settings.base_url,
            api_key=settings.api_key,
            calling="native",
            profile=settings.profile,
        )
        return "short" if block_on(_is_small(model, settings)) else "full"
    return "full"


async def _is_small(model: Any, settings: Settings) -> bool:
    if settings.calling != "native" and await model.shows_tools() is False:
        return True
    if window := settings.context_window or await model.window():
        return window < SMALLEST_FULL_WINDOW
    # Ollama and its like start with a small window, and may drop what does not fit in silence.
    # Other servers report an overflow, and the tools are then cut down to fit.
    return bool(model.profile.server)
