"""Runs one shell process, collects its output, and leaves nothing of it running."""

import asyncio
import contextlib
import locale
import os
import re
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ....decoding import Decoded

KEPT_BYTES = 100_000  # at each end of the output
_DRAIN_SECONDS = 0.5
_TERMINATE_SECONDS = 3
# Colours, cursor movements, window titles and links.
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B|[78])")


class Launch(NamedTuple):
    """All that is needed to start a command."""

    command: str
    folder: Path
    environment: dict[str, str]
    prefix: list[str]  # the sandbox's arguments, or none
    record: int | None = None  # the descriptor to which bash writes its pipelines' exit codes


class Capture(asyncio.SubprocessProtocol):
    """Collects output. A background child can hold the pipe open after the shell has exited."""

    def __init__(self, listener: Callable[[bytes], None] | None = None) -> None:
        self._listener = listener  # gets whole lines as they come, and the last one at the end
        self.head, self.tail, self.size = bytearray(), bytearray(), 0
        self.unfinished, self.overwritten = b"", 0
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        lines, newline, rest = (self.unfinished + data).rpartition(b"\n")
        self._keep(self._as_shown(lines + newline))
        if len(rest) > KEPT_BYTES:
            frames, carriage_return, last = rest.rpartition(b"\r")
            rest = self._as_shown(frames) + carriage_return + last
        if len(rest) > KEPT_BYTES:
            self._keep(self._as_shown(rest))
            rest = b""
        self.unfinished = rest

    def _as_shown(self, raw: bytes) -> bytes:
        """What a terminal would leave on its screen: of a progress bar, only the last frame."""
        raw = _ESCAPES.sub(b"", raw).replace(b"\r\n", b"\n")
        if b"\r" not in raw and b"\b" not in raw:
            return raw
        lines = []
        for line in raw.split(b"\n"):
            frames = [frame for frame in line.split(b"\r") if frame.strip(b" \0")] or [b""]
            self.overwritten += len(frames) - 1
            first, *others = frames[-1].split(b"\b")
            shown = bytearray(first)
            for after_backspace in others:
                while shown and 0x80 <= shown.pop() < 0xC0:  # all bytes of a UTF-8 character
                    pass
                shown += after_backspace
            lines.append(shown)
        return b"\n".join(lines)

    def _keep(self, data: bytes) -> None:
        if data and self._listener:
            self._listener(data)
        free = KEPT_BYTES - len(self.head)
        self.size += len(data)
        self.head += data[:free]
        self.tail += data[free:]
        del self.tail[:-KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def partial_line(self) -> bytes:
        """Return the line that is still being written, such as a prompt or a progress bar."""
        return _ESCAPES.sub(b"", self.unfinished).rstrip(b"\r").rpartition(b"\r")[2]

    def text(self) -> str:
        self._keep(self._as_shown(self.unfinished))
        self.unfinished = b""
        dropped = self.size - len(self.head) - len(self.tail)
        gap = f"\n[{dropped} bytes left out]\n" if dropped else ""
        text = as_text(bytes(self.head + gap.encode() + self.tail))
        if self.overwritten:  # they may be data, such as the lines of an old Mac file
            text = text.removesuffix("\n")
            text += f"\n[{self.overwritten} lines overwritten after a carriage return are left out]"
        return text


def decode_output(raw: bytes, code_page: str) -> str:
    """Decode each line as UTF-8 or in the system's code page, since one command can write both."""
    lines, notice = [], ""
    for line in raw.splitlines(keepends=True):
        try:
            lines.append(line.decode())
        except UnicodeError:
            lines.append(line.decode(code_page, "replace"))
            notice = Decoded("", code_page.lower()).notice
    return "".join(lines).replace("\r\n", "\n") + notice


def as_text(raw: bytes) -> str:
    return decode_output(raw, "oem" if sys.platform == "win32" else locale.getencoding())


def shell_program() -> str:
    if sys.platform == "win32":
        return "cmd.exe"
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


@contextlib.asynccontextmanager
async def running(launch: Launch, capture: Capture) -> AsyncIterator[asyncio.SubprocessTransport]:
    """Start a command. When the block ends, its whole process group is killed."""
    loop = asyncio.get_running_loop()
    options: dict[str, Any] = {"cwd": launch.folder, "env": launch.environment}
    options |= {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, "start_new_session": True}
    # Started on the loop's own thread: a sandbox dies with the thread that started it.
    if sys.platform == "win32":
        process, _ = await loop.subprocess_shell(lambda: capture, launch.command, **options)
    else:
        options["pass_fds"] = [] if launch.record is None else [launch.record]
        line = [*launch.prefix, shell_program(), "-c", "--", launch.command]
        process, _ = await loop.subprocess_exec(lambda: capture, *line, **options)
    with contextlib.closing(process):
        try:
            yield process
        finally:
            _kill_group(process)
            await wait(capture.drained, _DRAIN_SECONDS)


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def terminate(process: asyncio.SubprocessTransport, capture: Capture) -> None:
    """Ask a process group to end, and give it a moment to clean up."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.get_pid(), signal.SIGTERM)
        await wait(capture.drained, _TERMINATE_SECONDS)


@contextlib.contextmanager
def ending_with_us(process: asyncio.SubprocessTransport) -> Iterator[None]:
    """Kill a process group if our process dies during the block, as a sandbox does by itself."""
    if sys.platform == "win32":
        yield
        return
    line = ["/bin/sh", "-c", f"read _ || kill -s KILL -- -{process.get_pid()}"]
    guard = subprocess.Popen(line, stdin=subprocess.PIPE, env={}, start_new_session=True)
    try:
        yield
    finally:
        guard.communicate(b"\n")


def _kill_group(process: asyncio.SubprocessTransport) -> None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform != "win32":
            os.killpg(process.get_pid(), signal.SIGKILL)
        elif process.get_returncode() is None:
            taskkill = Path(os.environ["SYSTEMROOT"], "System32", "taskkill.exe")
            line = [str(taskkill), "/F", "/T", "/PID", str(process.get_pid())]
            subprocess.run(line, capture_output=True, timeout=1)
