"""File locks that belong to one open file, and not to the whole process.

A process loses its ordinary POSIX locks on a file when it closes any descriptor of that file,
for example after a tool has read it. The locks here are not lost in that way. They conflict with
POSIX locks, so SQLite and older releases respect them.
"""

import contextlib
import functools
import os
import sqlite3
import struct
import sys
from collections.abc import Callable
from pathlib import Path

if sys.platform != "win32":
    import fcntl

if sys.platform == "linux":
    SHARED, EXCLUSIVE, UNLOCKED = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK

    @functools.cache
    def _struct_flock(kind: int, start: int, length: int) -> bytes:
        return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)

    def lock_range(descriptor: int, kind: int, start: int, length: int = 1) -> None:
        """Set an open file description lock, or raise `BlockingIOError`."""
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _struct_flock(kind, start, length))


def lock_file(path: Path, *, exclusive: bool) -> Callable[[], None]:
    """Lock a whole file or raise `BlockingIOError`. Return the function that closes the file."""
    with contextlib.ExitStack() as opened:
        if sys.platform == "win32":  # where SQLite's own locks belong to the open file
            db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            opened.callback(db.close)
            try:
                db.execute("PRAGMA journal_mode = OFF")
                db.execute("BEGIN EXCLUSIVE" if exclusive else "PRAGMA schema_version")
            except sqlite3.OperationalError as error:
                raise BlockingIOError from error
        else:
            descriptor = os.open(path, os.O_RDWR if exclusive else os.O_RDONLY | os.O_NONBLOCK)
            opened.callback(os.close, descriptor)
            if sys.platform == "linux":
                lock_range(descriptor, EXCLUSIVE if exclusive else SHARED, 0, 0)
            else:
                kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return opened.pop_all().close
