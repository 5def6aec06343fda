"""Runs one shell command to its end, and leaves nothing running."""

import asyncio
import contextlib
import locale
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

KEPT_BYTES = 100_000  # at each end of the output
_DRAIN_SECONDS = 0.5


class _Capture(asyncio.SubprocessProtocol):
    """Tells the shell's exit from the pipe's end, which a background child can put off."""

    def __init__(self) -> None:
        self.head, self.tail, self.size = bytearray(), bytearray(), 0
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        room = KEPT_BYTES - len(self.head)
        self.size += len(data)
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[:-KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def text(self) -> str:
        dropped = self.size - len(self.head) - len(self.tail)
        gap = f"\n[{dropped} bytes left out]\n" if dropped else ""
        code_page = "oem" if sys.platform == "win32" else locale.getencoding()
        return decode_output(bytes(self.head + gap.encode() + self.tail), code_page)


def decode_output(raw: bytes, code_page: str) -> str:
    """Line by line, because in one command git writes UTF-8 and its neighbour the code page."""

    def decode(line: bytes) -> str:
        for encoding in ("utf-8", code_page):
            with contextlib.suppress(UnicodeError):
                return line.decode(encoding)
        return line.decode(errors="replace")

    return "".join(map(decode, raw.splitlines(keepends=True))).replace("\r\n", "\n")


async def run_shell(
    prefix: list[str], command: str, folder: Path, environment: dict[str, str], seconds: float
) -> tuple[int | None, str]:
    """The exit code, or None if time ran out, and both output streams as one text."""
    loop = asyncio.get_running_loop()
    options: dict[str, Any] = {"cwd": folder, "env": environment, "start_new_session": True}
    options |= {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    # Started on the loop's own thread: a sandbox dies with the thread that started it.
    if sys.platform == "win32":
        process, capture = await loop.subprocess_shell(_Capture, command, **options)
    else:
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        line = [*prefix, shell, "-c", "--", command]
        process, capture = await loop.subprocess_exec(_Capture, *line, **options)
    with contextlib.closing(process):
        try:
            await _wait(capture.exited, seconds)
            code = process.get_returncode()
        finally:
            _kill_group(process)
            await _wait(capture.drained, _DRAIN_SECONDS)
    return code, capture.text()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _kill_group(process: asyncio.SubprocessTransport) -> None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform != "win32":
            os.killpg(process.get_pid(), signal.SIGKILL)
        elif process.get_returncode() is None:
            taskkill = Path(os.environ["SYSTEMROOT"], "System32", "taskkill.exe")
            line = [str(taskkill), "/F", "/T", "/PID", str(process.get_pid())]
            subprocess.run(line, capture_output=True, timeout=1)
