"""Pictures, in a user's input or a tool's result."""

import base64
from typing import Self

from msgspec import Struct

from .errors import ConfigError

MAX_IMAGE_BYTES = 10 * 2**20
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}


class Image(Struct, frozen=True):
    url: str  # a data: URL, or an http(s) one for the vendor to fetch

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
        kind = "webp" if data[:4] + data[8:12] == b"RIFFWEBP" else kind
        if not kind:
            raise ConfigError("An image must be a PNG, JPEG, GIF or WebP file.")
        if len(data) > MAX_IMAGE_BYTES:
            raise ConfigError(f"An image may have {MAX_IMAGE_BYTES >> 20} MiB at most; shrink it.")
        return cls(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")

    @property
    def inline(self) -> tuple[str, str] | None:
        """The media type and the base64 data, if the URL holds them."""
        head, mark, data = self.url.partition(";base64,")
        return (head.removeprefix("data:"), data) if mark and head.startswith("data:") else None

    @property
    def marker(self) -> str:
        """What stands for it in text."""
        if inline := self.inline:
            return f"[image: {inline[0]}, {len(inline[1]) * 3 // 4 // 1024 + 1} KiB]"
        return f"[image: {self.url[:200]}]"
