"""Markers of unfinished work, so that another process can clean up after one that was killed.

A marker is a small file under MINIMAL_AGENTS_HOME that its process keeps locked. The system drops
the lock however the process ends, so a marker that can be locked has been abandoned.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ....paths import home


@contextlib.contextmanager
def marked(kind: str, subject: str | Path, *, keep: bool = False) -> Iterator[None]:
    """Hold a marker while the block runs. With `keep`, it is then abandoned and not removed."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # a call outside a session works without a home
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            marker = _folder() / f"{os.urandom(8).hex()}.{kind}"
            if not keep:
                cleanup.callback(_remove, marker)
            file = cleanup.enter_context(open(marker, "xb", buffering=0))
            _lock(file)
            file.write(os.fsencode(subject))
        yield


def abandoned(kind: str) -> Iterator[str]:
    """Yield the subject of each abandoned marker, and remove the marker once it is dealt with."""
    for marker in _folder().glob(f"*.{kind}"):
        with contextlib.ExitStack() as cleanup:
            try:
                if not marker.stat().st_size:  # its process may be about to lock it
                    continue
                file = cleanup.enter_context(open(marker, "r+b", buffering=0))
                _lock(file)
                subject = os.fsdecode(file.read())
            except OSError:
                continue
            yield subject
        _remove(marker)


def remove_leftovers() -> None:
    """Remove the drafts of killed writes, and the sandbox's placeholders that are out of use."""
    for draft in abandoned("draft"):
        _remove(Path(draft))
    in_use: list[Path] = []
    for folder in sorted(map(Path, set(abandoned("placeholder"))), reverse=True):  # children first
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            try:
                lock_folder(folder, held, exclusive=True)
            except BlockingIOError:  # a running command has it mounted
                in_use.append(folder)
            if any(used.is_relative_to(folder) for used in in_use):
                held.enter_context(marked("placeholder", folder, keep=True))  # for next time
            else:
                folder.rmdir()


def lock_folder(folder: Path, held: contextlib.ExitStack, *, exclusive: bool) -> None:
    """Lock a folder until `held` closes. Only the sandbox needs this, so only Linux does."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _folder() -> Path:
    return home() / "unfinished"
