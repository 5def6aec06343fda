"""Signed thinking is valid only after the very conversation in which it was written."""

from collections.abc import Sequence
from zlib import crc32

from msgspec.structs import replace

from ..contracts.messages import Message
from .wire_json import encode


class Bindings:
    """A running checksum of one transcript. Each reply stores the one that it followed."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._refused: set[int] = set()
        self._setting: tuple[bytes, bool] | None = None
        self._seen: list[Message] = []
        self._sent: list[Message] = []
        self._prefix = 0

    def checked(
        self, setting: tuple[bytes, bool], messages: Sequence[Message]
    ) -> tuple[list[Message], int]:
        """The messages without stale thinking, and their checksum.

        `setting` is what else the model sees: the tools, and whether images are sent.
        """
        if setting != self._setting or self._seen != list(messages[: len(self._seen)]):
            self._setting, self._seen, self._sent, self._prefix = setting, [], [], crc32(*setting)
        for message in messages[len(self._seen) :]:
            self._seen.append(message)
            if self._is_signed(message) and not self._is_valid(message):
                message = replace(message, opaque=None)
            self._sent.append(message)
            self._prefix = crc32(encode(message), self._prefix)
        return list(self._sent), self._prefix

    def refuse_all(self) -> bool:
        """Send none of the signed thinking so far, and say whether there was any."""
        signed = {_mark(message) for message in self._sent if self._is_signed(message)}
        self._refused |= signed
        self._setting = None
        return bool(signed)

    def _is_valid(self, message: Message) -> bool:
        refused = self._refused and _mark(message) in self._refused
        return not refused and message.opaque.get("prefix") == self._prefix

    def _is_signed(self, message: Message) -> bool:
        ours = message.origin == self._origin and isinstance(message.opaque, dict)
        blocks = message.opaque.get("blocks", ()) if ours else ()
        return any(b.get("signature") or b["type"] == "redacted_thinking" for b in blocks)


def _mark(message: Message) -> int:
    return hash(encode(message.opaque))
