"""A model that runs on this machine, through llama.cpp. It needs the `local` extra."""

from .model import EmbeddedModel

__all__ = ["EmbeddedModel"]
