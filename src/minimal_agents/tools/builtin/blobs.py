"""File contents in a git object store of our own. No user's repository or settings are read."""

import contextlib
import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path


def name_of(raw: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(raw), raw), usedforsecurity=False).hexdigest()


class Blobs:
    """Where git is missing or fails, nothing is stored, and `get` finds nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, contents: list[bytes]) -> bool:
        if contents and not (self._folder / "objects").exists():
            self._git("init", "--bare", "--template=")
        stream = b"".join(b"blob\ndata %d\n%b\n" % (len(raw), raw) for raw in contents)
        return not contents or self._git("fast-import", "--quiet", feed=stream) is not None

    def get(self, names: Iterable[str]) -> dict[str, bytes]:
        reply = self._git("cat-file", "--batch", feed=_lines(names)) or b""
        found, position = {}, 0
        while (end := reply.find(b"\n", position)) > 0:
            name, *_, size = reply[position:end].decode().split()
            position = end + 1
            if size.isdecimal():
                found[name] = reply[position : position + int(size)]
                position += int(size) + 1
        return found

    def keep_only(self, names: Iterable[str]) -> None:
        known = self._git("cat-file", "--batch-check=%(objectname)", feed=_lines(names))
        if known is None:
            return
        present = _lines(line for line in known.decode().splitlines() if " " not in line)
        if pack := self._git("pack-objects", "-q", "objects/pack/pack", feed=present):
            for path in self._folder.glob("objects/*/*"):
                if pack.decode().strip() not in path.name:
                    path.chmod(0o600)  # Windows deletes no read-only file
                    path.unlink()

    def _git(self, *arguments: str, feed: bytes = b"") -> bytes | None:
        env = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
        env |= {"GIT_DIR": ".", "GIT_CONFIG_NOSYSTEM": "1", "GIT_DEFAULT_HASH": "sha1"}
        # A relative answer would be a program in the current folder, which the model can write.
        if os.path.isabs(git := shutil.which("git") or ""):
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                self._folder.mkdir(exist_ok=True)
                command = [git, "-c", "core.compression=1", *arguments]
                return subprocess.run(
                    command, input=feed, cwd=self._folder, env=env, capture_output=True, check=True
                ).stdout
        return None


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()
