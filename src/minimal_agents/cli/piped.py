"""Input that is piped to `run`."""

import os
import select
import sys

from ..contracts.errors import ConfigError
from ..tools.builtin.encoding import decode
from .output import say

MAX_MEGABYTES = 4
_WAIT_SECONDS = 3  # a parent process often leaves its own stdin open, and never writes to it


def with_piped(task: str) -> str:
    """A `-` that is the whole task, or ends it, waits for the input however long that takes."""
    waits = task == "-" or task.endswith(" -")
    task = task[:-1].rstrip() if waits else task
    if sys.stdin is None or not (waits or _has_input()):
        return task
    raw = sys.stdin.buffer.read((MAX_MEGABYTES << 20) + 1)
    if len(raw) > MAX_MEGABYTES << 20:
        raise ConfigError(f"The piped input is over {MAX_MEGABYTES} MB; save it in the workspace.")
    if (decoded := decode(raw)) is None:
        raise ConfigError("The piped input is not text. For a picture, use --image.")
    return "\n\n".join(filter(str.strip, (task, decoded[0].replace("\r\n", "\n").rstrip())))


def _has_input() -> bool:
    try:
        if sys.stdin.isatty():
            return False
        if os.name == "nt" or select.select([sys.stdin], [], [], _WAIT_SECONDS)[0]:
            return True
    except (OSError, ValueError):  # it is no real file
        return False
    say(f'No piped input came in {_WAIT_SECONDS} s. To wait for it, end the task with " -".')
    return False
