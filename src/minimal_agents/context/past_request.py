"""Rebuilds a past request from the log."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..contracts import events as ev
from ..contracts.errors import ConfigError
from ..contracts.messages import Message, request_tokens
from ..log.state import State
from ..providers.calling import as_sent
from .builder import RequestBuilder
from .compaction import SUMMARY_CALL
from .tokens import estimate_messages, estimate_tools

_SOURCES = {"system": "system prompt", "user": "user messages", "assistant": "model's replies"}


class PastRequest:
    """Model call `number` of a session, counted from 1."""

    def __init__(self, events: Sequence[ev.Event], number: int, session: str) -> None:
        asked = [event for event in events if isinstance(event, ev.ModelAsked)]
        if not 1 <= number <= len(asked):
            raise ConfigError(
                f"This session made {len(asked)} model calls, so there is no {number}."
            )
        self.asked = event = asked[number - 1]
        self._request = RequestBuilder().build(State().fold(events[: event.seq], session), event)
        replies = (
            e for e in events[event.seq :] if isinstance(e, ev.ModelAnswered | ev.ModelFailed)
        )
        outcome = next((e for e in replies if e.step == event.step), None)
        self._reply = outcome.response if isinstance(outcome, ev.ModelAnswered) else None
        self._sent = as_sent(self._request, self._reply.calling if self._reply else "native")

    def to_dict(self) -> dict[str, Any]:
        """The messages, tools and options of the call, in Chat Completions form.

        This is not the body that was sent. A provider converts it to its vendor's format, adds the
        options of its profile and the model's earlier reasoning, and repairs names and ids.
        """
        return {
            "model": self.asked.model,
            "messages": [message.to_dict() for message in self._sent.messages],
            "tools": [tool.to_dict() for tool in self._sent.tools],
            **({"schema": self._sent.schema} if self._sent.schema else {}),
            **self._sent.options,
        }

    def tokens(self) -> dict[str, Any]:
        """Our estimate for each source, beside the total that the server reported."""
        sources: Counter[str] = Counter()
        for message in self._request.messages:
            sources[_source(message)] += estimate_messages([message])
        whole = estimate_messages(self._sent.messages) + estimate_tools(self._sent.tools)
        sources["tool definitions"] = whole - sources.total()  # however they were offered
        reported = request_tokens(self._reply) if self._reply else 0
        return {"sources": dict((+sources).most_common()), "estimated": whole, "reported": reported}


def _source(message: Message) -> str:
    if message.tool_call_id == SUMMARY_CALL.id or SUMMARY_CALL in message.tool_calls:
        return "summary"
    return _SOURCES.get(message.role) or f"results of {message.name or 'tools'}"
