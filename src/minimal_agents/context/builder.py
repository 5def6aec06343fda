"""Builds requests from the state, and owns the caches that keep the cost of each one flat.

A request is logged as its difference from the transcript, and is then built from the log alone.
The caches only save work: a new process with empty ones builds the same request.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..contracts import events as ev
from ..contracts.messages import Message
from ..contracts.model import Model, Request
from ..contracts.tools import ToolSpec
from ..log.journal import Journal
from ..log.state import State
from ..log.transcript import SentRequest, Transcript
from ..stores.codec import as_stored
from .compaction import compacted
from .tokens import TokenCounter


@dataclass(slots=True)
class Prompt:
    """What an agent wants to send to a model, before it is joined to the transcript."""

    model: Model
    messages: Sequence[Message]  # to append to the transcript
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    schema: dict[str, Any] | None = None
    replaces: bool = False  # `messages` are the whole transcript, and are not appended
    task: str = ""  # the request that the agent is working on, which is never compacted away
    may_add_tools: bool = False  # whether compaction may offer `read_artifact`


@dataclass(slots=True)
class Cache:
    """What was computed for the earlier requests of one transcript."""

    provider: dict[Any, Any] = field(default_factory=dict)  # messages in a vendor's encoding
    counter: TokenCounter | None = None
    estimates: list[tuple[SentRequest, int]] = field(default_factory=list)  # the last few used
    compaction: ev.Compacted | None = None
    head: list[Message] = field(default_factory=list)  # the messages that `compaction` gives


class RequestBuilder:
    """Makes the requests of one session."""

    def __init__(self) -> None:
        self._caches: weakref.WeakKeyDictionary[Transcript, Cache] = weakref.WeakKeyDictionary()

    def cache(self, transcript: Transcript) -> Cache:
        return self._caches.get(transcript) or self._caches.setdefault(transcript, Cache())

    def log(self, journal: Journal, key: str, prompt: Prompt) -> ev.ModelAsked:
        """Log only what the prompt adds, so that the log grows with the run and not its square."""
        scope = ev.parent_of(key)
        transcript = journal.state.transcript(scope, prompt.replaces)
        keep, added = difference(journal.state, transcript, key, prompt)
        system = None if prompt.system == transcript.system else prompt.system
        menu, options = _menu_number(journal, scope, prompt.tools), dict(prompt.options)
        asked = ev.ModelAsked(
            prompt.model.name, added, system, keep, menu, options, prompt.schema, step=key
        )
        return journal.add(asked)

    def build(self, state: State, asked: ev.ModelAsked) -> Request:
        """Return the whole request, given the state just after it was logged."""
        transcript = state.transcript_of(asked)
        cache = self.cache(transcript)
        messages = project(transcript.system, transcript.messages, transcript.compaction, cache)
        tools = state.menus[asked.menu]
        return Request(messages, tools, asked.options, asked.schema, cache.provider)


def project(
    system: str,
    messages: Sequence[Message],
    compaction: ev.Compacted | None,
    cache: Cache | None = None,
) -> list[Message]:
    """Return the messages that the model sees. Between compactions they grow only at the tail."""
    opening = [_system_message(system)] if system else []
    if compaction is None:
        return [*opening, *messages]
    cache = cache or Cache()
    if cache.compaction is not compaction:
        cache.compaction, cache.head = compaction, compacted(messages, compaction)
    return [*opening, *cache.head, *messages[compaction.shortened :]]


def difference(
    state: State, transcript: Transcript, key: str, prompt: Prompt
) -> tuple[int | None, list[Message]]:
    """Return how many of the transcript's messages stay (None for all), and which are added."""
    if not prompt.replaces:  # on a retry, the first attempt has already added them
        return None, [] if key in state.run.steps else list(prompt.messages)
    keep = shared_prefix(transcript.messages, prompt.messages)
    return keep, list(prompt.messages[keep:])


def shared_prefix(old: Sequence[Message], new: Sequence[Message]) -> int:
    """Count the leading messages that say the same.

    An agent that keeps its own messages drops reasoning and vendor data from them. Matching on the
    rest lets the request use the logged copies, which some vendors require.
    """
    for count, (logged, given) in enumerate(zip(old, new, strict=False)):
        if _visible(logged) != _visible(given) or given.images not in ((), logged.images):
            return count
    return min(len(old), len(new))


def _visible(message: Message) -> tuple[object, ...]:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.content, message.name, message.tool_call_id, calls


@functools.lru_cache(maxsize=256)
def _system_message(system: str) -> Message:
    """The same object each time, because providers cache an encoded message by its identity."""
    return Message("system", system)


def _menu_number(journal: Journal, scope: str, tools: tuple[ToolSpec, ...]) -> int:
    menus = journal.state.menus
    try:
        return menus.index(tools)
    except ValueError:
        defined = ev.MenuDefined(tools, step=scope)
    # Storing may change a definition, for example by removing an API key from it.
    if len(menus) > 1 and (stored := as_stored(defined).tools) in menus:
        return menus.index(stored)
    journal.add(defined)
    return len(menus) - 1
