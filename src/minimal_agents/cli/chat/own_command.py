"""`!command`: the person's own command. No model chose it, so no gate or sandbox applies."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from rich.text import Text

from ..output import print_text

_SHOWN_BYTES = 100_000
_KEPT_BYTES = 8_000  # at each end of the output, for the model
_MOST_MB = 100
_POLL_SECONDS = 0.05


def run_own_command(command: str, folder: Path, stop: threading.Event) -> tuple[str, str]:
    """Run the command and print its output as it comes. Return that output, and how it ended."""
    # A pipe would never end if the command left a program in the background.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "output")
        with path.open("ab") as written, path.open("rb") as output:
            process = subprocess.Popen(
                command,
                shell=True,
                executable=None if sys.platform == "win32" else os.environ.get("SHELL"),
                cwd=folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=written,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # the keyboard stays with the chat
            )
            ending, unfinished = "", b""
            while not ending:
                ending = _ending(process, path, stop)
                unfinished += output.read(_SHOWN_BYTES - output.tell())
                lines, newline, unfinished = unfinished.rpartition(b"\n")
                if newline:
                    print_text(_as_text(lines))
            _kill(process)
            size = path.stat().st_size
            output.seek(0)
            head = output.read(_KEPT_BYTES)
            left_out = output.seek(max(size - _KEPT_BYTES, len(head))) - len(head)
            gap = f"\n[{left_out:,} bytes left out]\n".encode() if left_out else b""
            kept = _as_text(head + gap + output.read(_KEPT_BYTES)).rstrip()
    if size > _SHOWN_BYTES:
        print_text("\n".join(["[The output is too long. It ends:]", *kept.split("\n")[-10:]]))
    elif unfinished:
        print_text(_as_text(unfinished))
    return kept, ending


def _ending(process: subprocess.Popen[bytes], output: Path, stop: threading.Event) -> str:
    """Wait a moment. Say how the command has ended, or nothing if it goes on."""
    try:
        return f"Exit code {process.wait(_POLL_SECONDS)}."
    except KeyboardInterrupt:
        return "Stopped."
    except subprocess.TimeoutExpired:
        if output.stat().st_size > _MOST_MB << 20:
            return f"Stopped after {_MOST_MB} MB of output."
        return "Stopped." if stop.is_set() else ""


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Interrupt a command that still runs, as Ctrl-C would, and then end it."""
    if sys.platform != "win32" and process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGINT)  # so that git, say, removes its lock
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _as_text(raw: bytes) -> str:
    return Text.from_ansi(raw.decode(errors="replace").replace("\r\n", "\n").rstrip("\r")).plain
