"""Takes a file that a person attaches to a message, and words it for the model."""

import re
from itertools import count
from pathlib import Path

from ..contracts.errors import ConfigError
from ..decoding import decode

FOLDER = "attachments"
MAX_QUOTED = 100_000  # characters
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*]')  # on any of the three systems
_MAX_NAME_BYTES = 200


def attach(name: str, data: bytes, workspace: str | None, read_only: bool) -> str:
    """Return the text that joins the message: the file's path in the workspace, or its content."""
    name = _UNSAFE.sub("_", name).strip(". ") or "file"
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ConfigError(f"A file's name may have {_MAX_NAME_BYTES} bytes at most. Rename it.")
    if workspace is None:
        return _quoted(name, data, "has no workspace to save a file in")
    if read_only:
        return _quoted(name, data, "is in read-only mode and saves no file")
    try:
        return f"[Attached file: {FOLDER}/{_save(Path(workspace, FOLDER), Path(name), data)}]"
    except OSError as error:
        raise ConfigError(f"Cannot save {name} in {FOLDER}/: {error.strerror}.") from error


def _quoted(name: str, data: bytes, why: str) -> str:
    decoded = decode(data)
    if decoded is None or len(decoded.text) > MAX_QUOTED:
        raise ConfigError(
            f"Cannot attach {name}. This agent {why}, so it takes "
            f"only pictures, and text of up to {MAX_QUOTED:,} characters."
        )
    return f"[Attached file: {name}]\n{decoded.text}\n[End of {name}]"


def _save(folder: Path, name: Path, data: bytes) -> str:
    """Replace nothing and follow no link. The same file, sent again, keeps its first name."""
    if folder.is_symlink():
        raise ConfigError(f"Cannot save {name}, because {FOLDER} in the workspace is a link.")
    folder.mkdir(exist_ok=True)
    path, numbers = folder / name, count(2)
    while True:
        try:
            with path.open("xb") as file:
                file.write(data)
            return path.name
        except FileExistsError:
            alike = not path.is_symlink() and path.is_file() and path.stat().st_size == len(data)
            if alike and path.read_bytes() == data:
                return path.name
        path = folder / f"{name.stem}-{next(numbers)}{name.suffix}"
