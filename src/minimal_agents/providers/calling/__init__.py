"""Ways to offer tools to a model. Each wraps any `Model` and is one itself."""

from ...contracts.errors import ConfigError
from ...contracts.model import Model, Request
from . import constrained

CALLINGS = ("native", "constrained")

__all__ = ["CALLINGS", "as_sent", "check_calling", "with_calling"]


def check_calling(calling: str, *also: str) -> None:
    if calling not in (known := (*also, *CALLINGS)):
        raise ConfigError(
            f"{calling!r} is no way of calling tools. Choose from {', '.join(known)}."
        )


def with_calling(model: Model, calling: str) -> Model:
    check_calling(calling)
    return model if calling == "native" else constrained.Constrained(model)


def as_sent(request: Request, calling: str) -> Request:
    """What the model under `with_calling` receives for this request."""
    check_calling(calling)
    return request if calling == "native" else constrained.rewrite(request)
