"""Server-sent events: bytes in any pieces go in, each event's data comes out."""

from .wire_json import encode


class EventStream:
    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = self._is_error = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # Splitting bytes, not text, keeps U+2028 and its kin inside their JSON strings.
        *lines, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0] = b"".join((*self._partial, lines[0]))
            self._partial.clear()
        self._partial.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"error:"):  # older llama.cpp
                events.append(_as_error(line[6:]))
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif not line:
                if data := b"\n".join(self._data).strip():
                    events.append(_as_error(data) if self._is_error else data)
                self._data, self._is_error = [], False
        return events

    def end(self) -> list[bytes]:
        """A last event that lacks its blank line. It may be only the start of one."""
        return self.feed(b"\n\n\n")


def _as_error(data: bytes) -> bytes:
    """So that a reader knows it for one, whatever it holds."""
    return encode({"error": data.decode(errors="replace").strip()})
