"""Runs a shell command in the workspace, and leaves no process running afterwards."""

import asyncio
import contextlib
import locale
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from ....decoding import Decoded
from ....network import certificate_variables, proxy_variables
from ....threads import in_thread
from ...base import Tool
from ...results import cut_off
from ...schema import Schema
from ..files.snapshots import Snapshots, name_of
from ..files.workspace import Workspace
from .sandbox import Sandbox, project_programs

_DEFAULT_SECONDS = 120
_MAX_SECONDS = 1_800
_MAX_COMMAND_BYTES = 100_000
_INHERITED = (
    "HOME USER LOGNAME LANG LANGUAGE LC_ALL LC_CTYPE TZ TMPDIR VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT "
    "PYENV_VERSION JAVA_HOME GOROOT RUSTUP_HOME SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC PATHEXT "
    "TEMP TMP USERPROFILE APPDATA LOCALAPPDATA PROGRAMFILES"
)
_SEEN_IN_SANDBOX = ("/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs", "/usr/")
_UNATTENDED = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",  # or a timeout loses what was printed
    "PYTHONDONTWRITEBYTECODE": "1",  # cached code outlives a same-sized edit in the same second
}

KEPT_BYTES = 100_000  # at each end of the output
_DRAIN_SECONDS = 0.5
# Colours, cursor movements, window titles and links.
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B|[78])")
# Ended by SIGHUP, SIGINT, SIGKILL or SIGTERM. A shell and the sandbox report 128 plus the signal.
_KILLED = {code for number in (1, 2, 9, 15) for code in (-number, 128 + number)}


def command_tool(
    workspace: str | Path,
    *,
    hidden: Sequence[str | Path] = (),
    read_only: Sequence[str | Path] = (),
    visible: Sequence[Path] = (),
    network: bool = False,
    sandbox: bool = True,
) -> Tool:
    """Make `run_command`. If no sandbox is available, each call asks, unless `sandbox` is false."""
    folder = Workspace(workspace, hidden, read_only)
    return _CommandTool(folder, Sandbox(folder, network, visible) if sandbox else None, network)


class _CommandTool(Tool):
    risk = "execute"
    zone = "commands"
    incidental_arguments = ("timeout",)  # with another one, it is still the same command
    timeout = _MAX_SECONDS + 120  # the command's own limit comes first, and keeps its output
    examples = (
        ToolExample(
            {"command": "python hello.py"},
            task="Run hello.py.",
            result="Exit code 0\nHello",
            answer="It printed Hello.",
        ),
    )

    def __init__(self, workspace: Workspace, sandbox: Sandbox | None, network: bool) -> None:
        shell = "cmd.exe" if sys.platform == "win32" else "shell"
        super().__init__("run_command", f"Run a {shell} command in the workspace.")
        self._root, self._sandbox, self._network = workspace.root, sandbox, network
        self._snapshots = Snapshots(workspace)
        self._always_ask = False

    @property
    def confirm(self) -> bool:
        return self._always_ask or bool(self._sandbox and self._sandbox.obstacle)

    @confirm.setter
    def confirm(self, value: bool) -> None:
        self._always_ask = value

    @property
    def outbound(self) -> bool:  # type: ignore[override]
        return self._network or not self._confined

    @property
    def _confined(self) -> bool:
        return bool(self._sandbox and not self._sandbox.obstacle)

    def get_schema(self) -> Schema:
        seconds = {"type": "number", "description": "Seconds", "default": _DEFAULT_SECONDS}
        seconds |= {"exclusiveMinimum": 0, "maximum": _MAX_SECONDS}
        fields = {"command": {"type": "string"}, "timeout": seconds}
        return {"type": "object", "properties": fields, "required": ["command"]}

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        # Escaped, or a control character could make a terminal show another command.
        command = _command(self._prepare(arguments))
        shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in command)
        context.note(_sandbox_note_key(command), self._confined)
        if self._sandbox and (obstacle := self._sandbox.obstacle):
            return f"$ {shown}\nNo sandbox: {obstacle}. Your files and network are open to it."
        return f"$ {shown}"

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        command, seconds = _command(values), values.get("timeout") or _DEFAULT_SECONDS
        if self._sandbox and not self._confined and context.noted(_sandbox_note_key(command)):
            message = "It was approved to run in the sandbox, and now there is none. Nothing ran."
            advice = "Call it again, and the user will be asked."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        async with self._snapshots.around(context.idempotency_key):
            with contextlib.ExitStack() as cleanup:
                prefix = await in_thread(self._confinement, cleanup)
                environment = self._environment() | ({"TMPDIR": "/tmp"} if prefix else {})
                code, output = await _run_shell(prefix, command, self._root, environment, seconds)
        if code is None:
            message = f"Stopped after {seconds:g} seconds. Output so far:\n{output}"
            advice = "Run less at once, or give a larger timeout."
            return cut_off(ToolResponse.error(ToolErrorCode.TIMEOUT, message, suggestion=advice))
        if code in _KILLED:
            message = f"Killed by signal {abs(code) % 128}. Output so far:\n{output}"
            return cut_off(ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message))
        return ToolResponse.success(f"Exit code {code}\n{output}".removesuffix("\n"))

    def _confinement(self, cleanup: contextlib.ExitStack) -> list[str]:
        return self._sandbox.prepare(cleanup) if self._sandbox and self._confined else []

    def _environment(self) -> dict[str, str]:
        kept = {name: os.environ[name] for name in _INHERITED.split() if name in os.environ}
        if self.outbound:
            kept |= proxy_variables()
            for name, path in certificate_variables().items():
                # A path that the sandbox lacks would break TLS.
                if not self._confined or path.startswith(_SEEN_IN_SANDBOX):
                    kept[name] = path
        folders = [*project_programs(self._root), *os.get_exec_path(), Path(sys.executable).parent]
        return kept | _UNATTENDED | {"PATH": os.pathsep.join(map(str, folders))}


def _sandbox_note_key(command: str) -> str:
    """Name the note that records whether the approval of this command promised a sandbox."""
    return f"sandboxed:{name_of(command.encode(errors='replace'))[:16]}"


def _command(values: dict[str, Any]) -> str:
    command: str = values["command"]
    size = len(command.encode(errors="replace"))
    if not command.strip() or "\0" in command or size > _MAX_COMMAND_BYTES:
        message = f"A command has 1 to {_MAX_COMMAND_BYTES} bytes, and no NUL character."
        advice = "Give a shell command. Put a long script in a file and run that."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion=advice)
    return command


class _Capture(asyncio.SubprocessProtocol):
    """Collects output. A background child can hold the pipe open after the shell has exited."""

    def __init__(self) -> None:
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
        free = KEPT_BYTES - len(self.head)
        self.size += len(data)
        self.head += data[:free]
        self.tail += data[free:]
        del self.tail[:-KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def text(self) -> str:
        self._keep(self._as_shown(self.unfinished))
        self.unfinished = b""
        dropped = self.size - len(self.head) - len(self.tail)
        gap = f"\n[{dropped} bytes left out]\n" if dropped else ""
        code_page = "oem" if sys.platform == "win32" else locale.getencoding()
        text = decode_output(bytes(self.head + gap.encode() + self.tail), code_page)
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


async def _run_shell(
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
