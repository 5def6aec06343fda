"""Test your own agent: replay a recorded run, or crash it at every step."""

from .crashes import CrashReport, crash_everywhere
from .recordings import assert_replays, save_recording

__all__ = ["CrashReport", "assert_replays", "crash_everywhere", "save_recording"]
