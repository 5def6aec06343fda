"""Runs on many machines. Temporal schedules the sessions, and all their state is in the log."""

from importlib.util import find_spec

from ..contracts.errors import ConfigError

if not find_spec("temporalio"):
    raise ConfigError('Workers need: pip install "minimal-agents[temporal]"')

from .workers import Workers

__all__ = ["Workers"]
