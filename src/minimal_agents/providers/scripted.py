"""A backend that plays prepared replies, for lessons and tests."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ..contracts.errors import ConfigError, ModelError
from ..contracts.messages import LLMResponse
from .backend import read_reply


class ScriptedLLMBackend:
    """Plays its replies in order, and keeps each request in `calls`.

    A reply is a dict with "content", "tool_calls", "reasoning" or "usage", a string, an
    `LLMResponse`, or a function of `(messages, tools)` that returns one of those.
    """

    def __init__(self, responses: Iterable[Any]) -> None:
        if isinstance(responses, str | Mapping) or not isinstance(responses, Iterable):
            raise ConfigError("ScriptedLLMBackend takes a list of replies; put yours in [ ].")
        self.calls: list[dict[str, Any]] = []
        self._replies = list(responses)
        self._played = 0
        self._lock = threading.Lock()

    def complete(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        tool_choice: Any = "auto",
        **options: Any,
    ) -> LLMResponse:
        with self._lock:
            request = {"messages": list(messages), "tools": tools, "tool_choice": tool_choice}
            self.calls.append({**options, **request})
            turn, self._played = self._played, self._played + 1
        if turn >= len(self._replies):
            raise ModelError(
                f"The script ran out at call {turn + 1}; add a reply to ScriptedLLMBackend.",
                "unusable",
            )
        reply = self._replies[turn]
        return read_reply(reply(messages, tools) if callable(reply) else reply)
