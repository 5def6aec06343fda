"""Runs on many machines. Temporal says when a session is advanced; the log stays the only truth."""

from importlib.util import find_spec

from ..contracts.errors import ConfigError

if not find_spec("temporalio"):
    raise ConfigError('Workers need: pip install "minimal-agents[temporal]"')

from .workers import Workers

__all__ = ["Workers"]
