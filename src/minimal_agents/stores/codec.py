"""Events and memory records to JSON text and back."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import msgspec

from ..contracts.errors import StoreError
from ..contracts.events import AnyEvent, Event, Rewound, RunEnded, RunResumed, RunStarted
from ..contracts.memory import Record
from ..contracts.store import Entry
from ..contracts.text import clean, redact

FORMAT_VERSION = 2

E = TypeVar("E", bound=Event)

_OF_A_RUN = (RunStarted, RunResumed, RunEnded)
_encoder = msgspec.json.Encoder(enc_hook=repr)
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)


def _cleaned(value: Any) -> Any:
    match value:
        case str():
            return clean(value)
        case dict():
            return {_cleaned(key): _cleaned(item) for key, item in value.items()}
        case list() | tuple():
            return [_cleaned(item) for item in value]
    return value


def encode(value: Event | Record | Entry) -> str:
    return _encoder.encode(value).decode()


def decode_records(rows: Iterable[str]) -> list[Record]:
    try:
        return [msgspec.json.decode(row, type=Record) for row in rows]
    except (msgspec.DecodeError, TypeError) as error:
        raise StoreError(f"A memory is damaged ({error}); restore the store.") from error


def as_stored(event: E) -> E:
    """The event as a later reader will get it, so that live and replayed values are equal."""
    try:
        text = encode(event)
        spotless = redact(text) == text
    except UnicodeEncodeError:
        spotless = False
    if not spotless:
        text = _encoder.encode(_cleaned(msgspec.to_builtins(event, enc_hook=repr))).decode()
    return cast(E, _decoder.decode(text))


def decode_inbox(rows: Iterable[tuple[str, float | None]]) -> list[Entry]:
    try:
        entries = [(msgspec.json.decode(text, type=Entry), due) for text, due in rows]
    except (msgspec.DecodeError, TypeError) as error:
        raise StoreError(
            f"An entry of an inbox is damaged ({error}); restore the store."
        ) from error
    return [msgspec.structs.replace(entry, due=due) for entry, due in entries]


def tags_of(metadata: Mapping[str, Any]) -> list[str]:
    """Return a word for each key and value, by which a store finds the sessions that have it."""
    pairs = (msgspec.json.encode(pair, order="sorted") for pair in metadata.items())
    return [hashlib.sha256(pair).hexdigest()[:32] for pair in pairs]


def metadata_of(events: Sequence[Event]) -> dict[str, Any]:
    """Return a session's metadata if these are its first events."""
    return events[0].metadata if isinstance(events[0], RunStarted) else {}


def summary_of(events: Iterable[Event]) -> tuple[str | None, str | None]:
    """The status and title that these events give a session's entry in a list, if any."""
    status: str | None = None
    title = None
    for event in events:
        if isinstance(event, _OF_A_RUN):
            status = event.status if isinstance(event, RunEnded) else "running"
        elif isinstance(event, Rewound):
            status = "rewound"
        if isinstance(event, RunStarted) and title is None:
            title = event.input[:200]
    return status, title


def decode_log(session: str, rows: list[str], after: int, last: int) -> list[Event]:
    """Read a stretch of a log whole, or say exactly where it is damaged."""
    events = []
    for seq, row in enumerate(rows, after + 1):
        try:
            event = _decoder.decode(row)
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            raise _damaged(session, f"event {seq} cannot be read ({error})") from error
        if event.seq != seq:
            raise _damaged(session, f"event {seq} is missing")
        events.append(event)
    if after + len(rows) < last:
        raise _damaged(session, f"event {after + len(rows) + 1} is missing")
    return events


def _damaged(session: str, detail: str) -> StoreError:
    return StoreError(
        f"The log of session {session!r} is damaged: {detail}. Nothing was changed; "
        "restore the store from a backup, or start a new session."
    )
