"""A copy of the state at the start of a run, so that opening a long session folds few events.

A checkpoint is only a cache. One that is damaged, was written by other code, or does not match the
log is ignored, and the whole log is folded.
"""

import zlib
from typing import Any

import msgspec

from ..contracts import events as ev
from ..contracts.messages import Message, Usage
from ..contracts.store import Store
from ..contracts.tools import ToolSpec
from .state import RunState, State
from .transcript import SentRequest, Transcript, Turns
from .variables import Variables

INTERVAL = 100  # events
_VERSION = b"5"  # change it with any change to what the fold makes of an event


class _Transcript(msgspec.Struct):
    """A transcript without the messages that a summary has replaced."""

    omitted: int
    omitted_results: int
    kept: dict[int, Message]
    rest: list[Message]
    system: str
    first_result: int
    compaction: ev.Compacted | None
    measured: SentRequest | None
    overflowed: SentRequest | None


class _Checkpoint(msgspec.Struct):
    seq: int  # of a `run_started` event
    time: float
    conversation: _Transcript
    replaced_conversation: _Transcript
    menus: list[tuple[ToolSpec, ...]]
    variables: Variables
    notes: dict[str, Any]
    unknown_effects: dict[str, str]
    keys: dict[str, tuple[int, str]]
    metadata: dict[str, Any]
    spent: Usage


def dump(state: State) -> bytes:
    """Encode a state whose latest event is `run_started`."""
    saved = _Checkpoint(
        state.seq,
        state.time,
        _pack(state.conversation, omit=True),
        _pack(state.replaced_conversation, omit=False),  # each request is compared with all of it
        state.menus,
        state.variables,
        state.notes,
        state.unknown_effects,
        state.keys,
        state.metadata,
        state.spent,
    )
    body = msgspec.json.encode(saved) + b"\n" + state.turns.encode()
    return _header(body) + body


def load(data: bytes, store: Store, session: str) -> tuple[State, list[ev.Event]] | None:
    """Return the saved state and the events that follow it, or None if it cannot be used."""
    size = len(_header(b""))
    if data[:size] != _header(body := data[size:]):
        return None
    head, _, turns = body.partition(b"\n")
    saved = msgspec.json.decode(head, type=_Checkpoint)
    match store.read(session, saved.seq - 1):
        case [ev.RunStarted(time=saved.time) as started, *later]:
            if not any(isinstance(event, ev.Rewound) for event in later):
                return _state(saved, started, Turns(encoded=turns)), later
    return None


def _header(body: bytes) -> bytes:
    return b"%s %08x\n" % (_VERSION, zlib.crc32(body))


def _state(saved: _Checkpoint, started: ev.RunStarted, turns: Turns) -> State:
    state = State()
    state.seq = state.checkpointed = saved.seq
    state.time, state.run = saved.time, RunState(started)
    state.turns = state.run.histories[started.step] = turns
    state.conversation = _unpack(saved.conversation)
    state.replaced_conversation = _unpack(saved.replaced_conversation)
    state.menus, state.variables, state.notes = saved.menus, saved.variables, saved.notes
    state.unknown_effects, state.keys = saved.unknown_effects, saved.keys
    state.metadata, state.spent = saved.metadata, saved.spent
    return state


def _pack(transcript: Transcript, omit: bool) -> _Transcript:
    messages, sent = transcript.messages, filter(None, (transcript.measured, transcript.overflowed))
    in_use = [
        c or ev.Compacted(0, 0) for c in (transcript.compaction, *(s.compaction for s in sent))
    ]
    omitted = min(compaction.summarised for compaction in in_use) if omit else 0
    kept = {i: messages[i] for compaction in in_use for i in compaction.kept if i < omitted}
    results = sum(m.role == "tool" for i, m in enumerate(messages[:omitted]) if i not in kept)
    return _Transcript(
        omitted,
        results,
        kept,
        messages[omitted:],
        transcript.system,
        transcript.first_result,
        transcript.compaction,
        transcript.measured,
        transcript.overflowed,
    )


def _unpack(saved: _Transcript) -> Transcript:
    """Placeholders keep each message's position, and the count of results that summaries give."""
    others = saved.omitted - saved.omitted_results - len(saved.kept)
    messages = [Message("tool", "")] * saved.omitted_results + [Message("assistant", "")] * others
    for position in sorted(saved.kept):
        messages.insert(position, saved.kept[position])
    return Transcript(
        messages + saved.rest,
        saved.system,
        saved.first_result,
        saved.compaction,
        saved.omitted,
        saved.measured,
        saved.overflowed,
    )
