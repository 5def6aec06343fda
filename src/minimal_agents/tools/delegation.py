"""The kinds of tool whose work is to take further steps of the run."""

from .base import Tool


class Delegation(Tool):
    """A tool that only takes steps, such as a sub-agent. Running it again resumes those steps."""

    timeout = None
    in_order = False  # whether it waits for the calls before it in a reply, and holds up the rest
