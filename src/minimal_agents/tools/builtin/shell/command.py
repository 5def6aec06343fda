"""The `run_command` tool.

For a program that builds an agent around it: `command_tools` makes the tools, `describe_sandbox`
gives the sentences for the system prompt, and `watch_output` shows a running command's output.
`explanations.remedy` says how to get a sandbox, and `jobs.stop_jobs` ends a session's jobs.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from ....permission.access import LEVELS, Access
from ....threads import in_thread
from ...base import Tool
from ...results import cut_off
from ...schema import Schema
from ..files.snapshots import Snapshots, name_of
from ..files.workspace import Paths, Workspace
from . import environment, explanations, jobs, local_mirrors, pipelines, repository
from .process import Capture, Launch, as_text, running, shell_program, wait
from .sandbox import Localhost, Sandbox

_DEFAULT_SECONDS = 120
_MAX_SECONDS = 1_800
_MAX_COMMAND_BYTES = 100_000
# Ended by SIGHUP, SIGINT, SIGKILL or SIGTERM. A shell and the sandbox report 128 plus the signal.
_KILLED = {code for number in (1, 2, 9, 15) for code in (-number, 128 + number)}
_ACCESS = (
    "Use the least that works. read: changes only /tmp, and never asks the user. write: changes "
    "the workspace too. network: adds the network, as for installing packages. full: no sandbox, "
    "as for git add and git commit. The last two ask the user, so join such steps with &&."
)
_BACKGROUND = (
    "Start it as a job that keeps running, such as a server, and return at once. The user can open "
    'a server only if it has access="network".'
)

Watcher = Callable[[str, str], None]
_watchers: list[tuple[str, Watcher]] = []


def command_tool(
    workspace: str | Path,
    *,
    hidden: Sequence[str | Path] = (),
    read_only: Sequence[str | Path] = (),
    visible: Paths = (),
    network: bool = False,
    sandbox: bool = True,
    access: bool = False,
) -> Tool:
    """Make `run_command`, which runs shell commands in a sandbox around `workspace`.

    `hidden` and `read_only` are as for `file_tools`. `visible` adds outside paths that commands may
    read. With `access`, the model chooses a level for each command: read, write, network or full.
    If no sandbox is available, each call needs an approval, unless `sandbox` is false.
    """
    folder = Workspace(workspace, hidden, read_only)
    if access:
        return _LevelledTool(folder, visible, network, sandbox, background=False)
    return _CommandTool(folder, Sandbox(folder, network, visible) if sandbox else None, network)


def command_tools(
    workspace: str | Path,
    *,
    hidden: Paths = (),
    read_only: Paths = (),
    extra: Paths = (),
    visible: Paths = (),
    network: bool = False,
    sandbox: bool = True,
) -> list[Tool]:
    """Make `run_command`, with `access` and `background`, and `job`. `extra` is `--add-dir`."""
    folder = Workspace(workspace, hidden, read_only, extra)
    return [_LevelledTool(folder, visible, network, sandbox, background=True), jobs.JobTool()]


def describe_sandbox(tool: Tool) -> str:
    """Say what the commands of a `run_command` tool can reach. It is the same for every turn."""
    assert isinstance(tool, _CommandTool)
    return tool.describe_sandbox()


@contextlib.contextmanager
def watch_output(session: str, watcher: Watcher) -> Iterator[None]:
    """Call `watcher(key, text)` with whole lines, as the commands of a session print them.

    `key` is the `idempotency_key` of the call's `ToolStarted` event. The watcher runs on the event
    loop, so it must be quick. The text is not yet cleaned of keys or control characters.
    """
    _watchers.append((session, watcher))
    try:
        yield
    finally:
        _watchers.remove((session, watcher))


class _CommandTool(Tool):
    """Runs every command with the same access."""

    risk = "execute"
    zone = "commands"
    incidental_arguments = ("timeout", "access", "background")  # it is still the same command
    timeout = _MAX_SECONDS + 120  # the command's own limit comes first, and keeps its output
    examples: Sequence[ToolExample] = (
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

    def describe_sandbox(self) -> str:
        if not self._confined:
            asks = " The user is asked before each one." * self.confirm
            return f"Commands run in {shell_program()} with no sandbox, as the user.{asks}"
        return (
            f"Commands run in {shell_program()}, in a sandbox with "
            f"{'the' if self._network else 'no'} network. They can write the workspace, but not "
            ".git. Installed programs are read-only. Secrets and the user's other files are hidden."
        )

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        # Escaped, or a control character could make a terminal show another command.
        command = _command(values := self._prepare(arguments))
        shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in command)
        context.note(_sandbox_note_key(command), self._confined)
        lines = [f"$ {shown}", *self._consequences(values)]
        if self._sandbox and (obstacle := self._sandbox.obstacle):
            lines.append(f"No sandbox: {obstacle}. Your files and network are open to it.")
            lines.append(explanations.remedy(obstacle))
        return "\n".join(lines)

    def _consequences(self, values: dict[str, Any]) -> list[str]:
        return []

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        command = _command(values)
        promised = context.noted(_sandbox_note_key(command))
        if promised is None:  # an unasked read may be resumed by a process that has no sandbox
            promised = bool(context.session) and values.get("access") == "read"
        if self._sandbox and not self._confined and promised:
            message = "It was approved to run in the sandbox, and now there is none. Nothing ran."
            advice = "Call it again, and the user will be asked."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        return await self._run(values, context)

    async def _run(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        async with self._snapshots.around(context.idempotency_key):
            with contextlib.ExitStack() as cleanup:
                launch = await in_thread(self._launch, values["command"], cleanup)
                return _response(values, *await _run_to_end(launch, values, context))

    def _launch(self, command: str, cleanup: contextlib.ExitStack) -> Launch:
        variables = environment.basic([self._root])
        variables |= environment.proxies(self._confined) if self.outbound else {}
        if not (self._sandbox and self._confined):
            return Launch(command, self._root, variables, [])
        prefix = self._sandbox.prepare(cleanup)
        return Launch(command, self._root, variables | {"TMPDIR": "/tmp"}, prefix)


class _LevelledTool(_CommandTool):
    """Runs each command with the access that it asks for, in a sandbox that lasts the session."""

    examples = ()

    def __init__(
        self,
        workspace: Workspace,
        visible: Paths,
        network: bool,
        sandbox: bool,
        background: bool,
    ) -> None:
        around = repository.surrounding(workspace)
        self._top = around.root if around else workspace.root
        git = repository.git_folders(self._top)
        box = Sandbox(workspace, network, visible, around, git) if sandbox else None
        super().__init__(workspace, box, network)
        self.description += " Each call starts there afresh: cd and variables do not last."
        self._extra, self._background = [folder.root for folder in workspace.extra], background
        self._projects = [
            p for p in (self._root, *self._root.parents) if p.is_relative_to(self._top)
        ]

    def get_schema(self) -> Schema:
        schema = super().get_schema()
        access = {"type": "string", "enum": list(LEVELS), "default": "write"}
        schema["properties"]["access"] = access | {"description": _ACCESS}
        if self._background:
            schema["properties"]["background"] = {"type": "boolean", "description": _BACKGROUND}
        return schema

    def _with_defaults(self, values: dict[str, Any]) -> dict[str, Any]:
        defaults = {"access": "write"} | ({"background": False} if self._background else {})
        return {"command": values["command"]} | defaults | values  # a pattern is for the first

    def access_level(self, arguments: Mapping[str, Any]) -> Access:
        """Return the level at which the policy judges a call. Only a sandbox has levels."""
        access: Access = arguments.get("access") or "write"
        adds_nothing = access == "network" and self._network and self._top == self._root
        return "write" if adds_nothing or not self._confined else access

    def only_reads(self, arguments: dict[str, Any]) -> bool:
        """Whether a call has no effect, and so is run again after a crash without a question."""
        reads = arguments.get("access") == "read" and not arguments.get("background")
        return reads and self._confined

    def describe_sandbox(self) -> str:
        lines = [super().describe_sandbox()]
        if not self._confined:
            return f"{lines[0]} access has no effect."
        if self._extra:
            lines.append(
                f"These folders count as the workspace: {', '.join(map(str, self._extra))}."
            )
        if self._top != self._root:
            lines.append(
                f"File tools do not reach the rest of the repository {self._top}, unless the user "
                'adds it with --add-dir. Read it with an access="read" command, such as cat. It is '
                'writable with access="network", so that packages can be installed.'
            )
        lines.append(
            'The sandbox has its own home and /tmp, which last for the session. Use access="read" '
            'for whatever changes no file: it never asks the user. access="network" (to install '
            'packages) and access="full" (no sandbox, to commit) ask the user first.'
        )
        return " ".join(lines)

    def _consequences(self, values: dict[str, Any]) -> list[str]:
        access, lines = self.access_level(values), []
        if access == "full":
            lines.append("No sandbox: your files, credentials and network are open to it.")
        elif access == "network":
            place = "the workspace" if self._top == self._root else f"the repository {self._top}"
            lines.append(f"It can use the network, the local one included, and write {place}.")
        if values.get("background"):
            lines.append("It keeps running in the background until it is stopped.")
        return lines

    async def _run(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        command, access = values["command"], self.access_level(values)
        board = await in_thread(jobs.Board, context)
        boxed = self._sandbox if self._confined and access != "full" else None
        online = not boxed or boxed.is_online(access)
        seen = [self._root, self._top, *self._extra]

        def explain(code: int | None, output: str, hidden: bool) -> str:
            hint = boxed and explanations.sandbox_hint(command, code, output, access, online, seen)
            hints = [
                hint or (boxed and hidden and explanations.pipeline_hint(access, online)),
                online and board.has_localhost() and explanations.private_port_hint(output),
                self._background and explanations.background_hint(command),
            ]
            return "".join(f"\n[{hint}]" for hint in hints if hint)

        def launch(cleanup: contextlib.ExitStack) -> Launch:
            localhost = None
            if boxed and not online:
                localhost = board.join_localhost(boxed, cleanup, bool(values.get("background")))
            plain = self._launch_at(access, command, boxed, board.folder, localhost, cleanup)
            return pipelines.recorded(plain, cleanup)

        if values.get("background"):
            text = await board.start(launch, online and self._confined, explain)
            return ToolResponse.success(text + board.news())
        key = "" if access == "read" else context.idempotency_key
        async with self._snapshots.around(key, reaches_outside=online):
            with contextlib.ExitStack() as cleanup:
                prepared = await in_thread(launch, cleanup)
                code, output = await _run_to_end(prepared, values, context)
                hidden = pipelines.hidden_failure(prepared, code, output)
        output = output.removesuffix("\n") + explain(code, output, bool(hidden))
        advice = " Start a server with background=true." * self._background
        return _response(values, code, output + board.news(), advice, hidden)

    def _launch_at(
        self,
        access: Access,
        command: str,
        sandbox: Sandbox | None,
        lasting: Path,
        localhost: Localhost | None,
        cleanup: contextlib.ExitStack,
    ) -> Launch:
        variables, files = environment.basic(self._projects), dict[Path, Path]()
        if not sandbox:
            variables |= environment.mirror_variables() | environment.proxies(confined=False)
            return Launch(command, self._root, variables | environment.identity(), [])
        if sandbox.is_online(access):
            settings, files = environment.network_settings(self._projects)
            variables |= environment.proxies(confined=True) | settings
        else:  # or they try again for a minute or so before they fail
            variables |= {"PIP_RETRIES": "0", "npm_config_fetch_retries": "0"}
        if access == "read":
            variables |= environment.CACHES_IN_TMP
        mirrors = local_mirrors.paths_to_show(variables, [f.root for f in sandbox.folders])
        prefix = sandbox.prepare(cleanup, access, lasting, localhost, files, mirrors)
        return Launch(command, self._root, variables | {"TMPDIR": "/tmp"}, prefix)


async def _run_to_end(
    launch: Launch, values: dict[str, Any], context: ToolContext
) -> tuple[int | None, str]:
    """Return the exit code, or None if time ran out, and both output streams as one text."""

    def show(lines: bytes) -> None:
        for watcher in [watcher for session, watcher in _watchers if session == context.session]:
            try:
                watcher(context.idempotency_key, as_text(lines))
            except Exception:  # the command and its result matter more than the screen
                logging.getLogger(__name__).info("A command's output was not shown", exc_info=True)

    capture = Capture(show)
    async with running(launch, capture) as process:
        await wait(capture.exited, values.get("timeout") or _DEFAULT_SECONDS)
        code = process.get_returncode()
    return code, capture.text()


def _response(
    values: dict[str, Any], code: int | None, output: str, more: str = "", hidden: str = ""
) -> ToolResponse:
    if code is None:
        seconds = values.get("timeout") or _DEFAULT_SECONDS
        message = f"Stopped after {seconds:g} seconds. Output so far:\n{output}"
        advice = f"Run less at once, or give a larger timeout.{more}"
        return cut_off(ToolResponse.error(ToolErrorCode.TIMEOUT, message, suggestion=advice))
    if code in _KILLED:
        message = f"Killed by signal {abs(code) % 128}. Output so far:\n{output}"
        return cut_off(ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message))
    return ToolResponse.success(f"Exit code {code}{hidden}\n{output}".removesuffix("\n"))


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
