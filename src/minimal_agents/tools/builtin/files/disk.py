"""Reading and replacing one file."""

import contextlib
import os
import re
import stat
from pathlib import Path

from ....contracts.tools import ToolError, ToolErrorCode
from ..encoding import decode

MAX_FILE_BYTES = 32 * 2**20
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/]{40}|[\w-]+: )")
_OPEN_FLAGS = sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))


def read_bytes(real: str | Path, label: str) -> bytes:
    status = os.stat(real)
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder: use list_files" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise _unreadable(f"{label} is {kind}.")
    if status.st_size > MAX_FILE_BYTES:
        limit = MAX_FILE_BYTES // 2**20
        raise _unreadable(f"{label} has {status.st_size} bytes, over the limit of {limit} MiB.")
    return contents(real)


def contents(real: str | Path) -> bytes:
    with open(os.open(real, os.O_RDONLY | _OPEN_FLAGS), "rb", buffering=0) as file:
        return file.readall()


def as_text(raw: bytes, label: str) -> tuple[str, str]:
    if (decoded := decode(raw)) is None:
        raise _unreadable(f"{label} is a binary file of {len(raw)} bytes, not text.")
    text, encoding = decoded
    if _PRIVATE_KEY.search(text):
        raise hidden_error(label)
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def holds_key(raw: bytes) -> bool:
    raw = raw.replace(b"\0", b"")  # UTF-16
    return b"PRIVATE KEY" in raw and bool(_PRIVATE_KEY.search(raw.decode("latin-1")))


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def replace_file(real: Path, raw: bytes, mode: int | None = None) -> None:
    """Write all of it or none. An existing file keeps its owner, and its mode if none is given."""
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError, AttributeError):  # a new file, or not ours to give
                status = real.stat()
                mode = stat.S_IMODE(status.st_mode) if mode is None else mode
                os.chown(draft, status.st_uid, status.st_gid)
            if mode is not None:
                draft.chmod(mode)
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def hidden_error(path: str) -> ToolError:
    return ToolError(ToolErrorCode.PERMISSION_DENIED, f"{path} is hidden, as it may hold secrets.")


def _unreadable(message: str) -> ToolError:
    return ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion="Choose a text file.")
