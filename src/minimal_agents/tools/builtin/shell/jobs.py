"""Commands that run in the background, and the `job` tool that reads, waits for and stops them.

A job belongs to the process that started it, and ends with it. Its record and its unread output
are files in the session's folder, so that any later process can say what became of it.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ....contracts.tools import Notifying, ToolContext, ToolError, ToolErrorCode
from ....threads import background_loop, close_at_exit, in_thread
from ...base import Tool
from ...schema import Schema
from ..files.disk import replace_file
from ..files.markers import abandoned, marked
from . import pipelines, session_folder
from .process import KEPT_BYTES, Capture, Launch, as_text, ending_with_us, running, terminate
from .sandbox import Localhost, Sandbox

_MAX_JOBS = 8  # running at once in one session
_START_SECONDS = 1.0  # a job that fails at once says so in the result of its start
_STOP_SECONDS = 10
_POLL_SECONDS = 0.05
_DEFAULT_WAIT, _MAX_WAIT = 60, 1_800
_STOPPED = "was stopped"
_AT_EXIT = "was stopped when the agent's program exited"
_CRASHED = "was stopped when the agent's program crashed or was killed"
_ON_THE_MACHINE = (
    "Its ports are on the machine's localhost, where the user's browser and commands with "
    'access="network" reach them.'
)
_PRIVATE = (
    "They are on the sandbox's own localhost, which the user's browser and network or full "
    "commands cannot reach. To give the user a URL, start the server on 127.0.0.1 with "
    'access="network".'
)

# Gives a hint from an exit code, the output, and whether a pipeline hid a failure.
Explain = Callable[[int | None, str, bool], str]

_lock = threading.Lock()  # for the tables below, and for each job's files
_running: dict[Path, "_Job"] = {}  # by the path of its record
_localhosts: dict[Path, tuple[Localhost, int]] = {}  # by session folder, with its number of users


class _Record(msgspec.Struct):
    command: str
    ending: str = ""  # how it ended, as in "Job 1 was stopped"
    told: bool = False  # the model has been told of its end


def _load(file: Path) -> _Record:
    return msgspec.json.decode(file.read_bytes(), type=_Record)


def _update(file: Path, **changes: Any) -> None:
    with _lock, contextlib.suppress(OSError):  # the session may have been deleted
        replace_file(file, msgspec.json.encode(msgspec.structs.replace(_load(file), **changes)))


def _status(file: Path) -> str:
    record = _load(file)
    state = record.ending or ("is running" if file in _running else "is running in another process")
    command = " ".join(record.command.split())
    return f"Job {file.stem} ({command[:100]}{'…' * (len(command) > 100)}) {state}."


def _unread(file: Path, take: bool = False) -> str:
    """Return the output that the model has not read. A line that is not yet whole stays unread."""
    log, raw = file.with_suffix(".log"), b""
    with _lock, contextlib.suppress(OSError):
        raw = log.read_bytes()
        if take:
            log.unlink()
    job = _running.get(file)
    return as_text(raw + (job.capture.partial_line() if job else b"")).removesuffix("\n")


class _Job:
    """Runs on the background loop, which outlives the call, the turn and the caller's own loop."""

    def __init__(self, file: Path, context: ToolContext, explain: Explain) -> None:
        self.file, self.session, self._context, self._explain = (
            file,
            context.session,
            context,
            explain,
        )
        self.capture, self.watchers = Capture(self._append), 0
        self.first_output = ""  # what the result of its start showed, until the next read
        self._stop_as, self._stopping = "", asyncio.Event()
        self.done: concurrent.futures.Future[None] = concurrent.futures.Future()

    def start(self, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        _running[self.file] = self
        work = self._run(launch, cleanup)
        # In an empty context, or the job would count as a part of the call that started it.
        self._task = contextvars.Context().run(
            asyncio.run_coroutine_threadsafe, work, background_loop()
        )

    def stop(self, ending: str) -> None:
        self._stop_as = self._stop_as or ending
        background_loop().call_soon_threadsafe(self._stopping.set)

    async def _run(self, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        try:
            with cleanup:
                try:
                    ending = await self._supervise(launch)
                except OSError as error:
                    ending = f"could not start: {error}"
                _update(self.file, ending=ending)
            if not (self.watchers or self._stop_as):
                await in_thread(self.notify)
        finally:
            del _running[self.file]
            self.done.set_result(None)

    async def _supervise(self, launch: Launch) -> str:
        async with running(launch, self.capture) as process:
            with contextlib.nullcontext() if launch.prefix else ending_with_us(process):
                ends = [
                    asyncio.create_task(e.wait()) for e in (self.capture.exited, self._stopping)
                ]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                for end in ends:
                    end.cancel()
                if (code := process.get_returncode()) is None:
                    await terminate(process, self.capture)
        output = self.capture.text()
        if code is None:
            return self._stop_as
        hidden = pipelines.hidden_failure(launch, code, output)
        self._append(self._explain(code, output, bool(hidden)).encode())
        return f"ended with exit code {code}{hidden}"

    def _append(self, lines: bytes) -> None:
        log = self.file.with_suffix(".log")
        with _lock, contextlib.suppress(OSError):
            with log.open("ab") as file:
                file.write(lines)
                size = file.tell()
            if size > 4 * KEPT_BYTES:
                log.write_bytes(b"[Earlier output is left out]\n" + log.read_bytes()[-KEPT_BYTES:])

    def notify(self) -> None:
        """Put the job's end in the session's inbox. Failing that, the next command reports it."""
        if isinstance(self._context, Notifying):
            # Without its output, which must reach the model as a tool's result.
            text = _status(self.file) + " The job tool gives its output." * bool(_unread(self.file))
            try:
                self._context.notify(text, key=f"job {self._context.idempotency_key}")
                _update(self.file, told=True)
            except Exception:
                logging.getLogger(__name__).info("A job's end was not stored", exc_info=True)


class Board:
    """One call's view of its session's folder and jobs."""

    def __init__(self, context: ToolContext) -> None:
        # A rewind or a cancel can lose the session's note of its folder while a job still runs.
        own = [file for file, job in _running.copy().items() if job.session == context.session]
        self.folder = session_folder.session_folder(context, own[0].parent if own else None)
        self._context = context
        for file in map(Path, abandoned("job")):
            if file.exists() and not _load(file).ending:
                _update(file, ending=_CRASHED)

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.json"), key=lambda file: int(file.stem))

    def news(self) -> str:
        """Return a line for each job whose end the model has not been told."""
        ended = [file for file in self.files() if (job := _load(file)).ending and not job.told]
        for file in ended:
            _update(file, told=True)
        return "".join(f"\n[{_status(file)}]" for file in ended)

    def has_localhost(self) -> bool:
        """Whether jobs without the network are running, on a localhost of their own."""
        return self.folder in _localhosts

    def join_localhost(
        self, sandbox: Sandbox, cleanup: contextlib.ExitStack, create: bool
    ) -> Localhost | None:
        """Return the network that the session's jobs share, and keep it until `cleanup` closes."""
        with _lock:
            localhost, users = _localhosts.get(self.folder, (None, 0))
            if not (localhost := localhost or (sandbox.open_localhost() if create else None)):
                return None
            _localhosts[self.folder] = localhost, users + 1
        cleanup.callback(self._leave_localhost)
        return localhost

    def _leave_localhost(self) -> None:
        with _lock:
            localhost, users = _localhosts.pop(self.folder)
            if users > 1:
                _localhosts[self.folder] = localhost, users - 1
            else:
                localhost.close()

    async def start(
        self, prepare: Callable[[contextlib.ExitStack], Launch], online: bool, explain: Explain
    ) -> str:
        """Start a job, and say how it is doing a moment later."""
        files = self.files()
        if sum(file in _running for file in files) >= _MAX_JOBS:
            message = f"{_MAX_JOBS} jobs are running, which is the limit. Nothing was started."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion="Stop one first.")
        job = _Job(self.folder / f"{len(files) + 1}.json", self._context, explain)
        with contextlib.ExitStack() as cleanup:
            launch = await in_thread(prepare, cleanup)
            cleanup.enter_context(marked("job", job.file))
            replace_file(job.file, msgspec.json.encode(_Record(launch.command)))
            job.watchers += 1
            job.start(launch, cleanup.pop_all())
        try:
            await _until(lambda: job.done.done() or bool(_unread(job.file)), _START_SECONDS)
            await _until(job.done.done, 4 * _POLL_SECONDS)
        finally:
            job.watchers -= 1
        if job.done.done():
            return self.report(job.file)
        if online:
            reach = _ON_THE_MACHINE
        elif not launch.prefix:
            reach = "Later commands and the user's browser reach its ports on localhost."
        elif self.has_localhost():
            reach = f"Only later commands without the network reach its ports. {_PRIVATE}"
        else:
            reach = f"No later command reaches its ports, as nsenter does not work here. {_PRIVATE}"
        report = self.report(job.file, f" {reach} You will be told when it ends.")
        job.first_output = report.partition("\n")[2]
        return report

    def report(self, file: Path, more: str = "") -> str:
        if _load(file).ending:
            _update(file, told=True)
        if job := _running.get(file):
            job.first_output = ""
        status, output = _status(file), _unread(file, take=True)
        return f"{status}{more}\n{output or '[No new output]'}"


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    """Poll, because the job runs on another thread's loop, or in another process."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _watching(file: Path) -> Iterator[None]:
    """While a call waits for a job, that call reports its end, and the inbox does not."""
    if job := _running.get(file):
        job.watchers += 1
    try:
        yield
    finally:
        if job:
            job.watchers -= 1


class JobTool(Tool):
    risk = "read"  # it can stop only what this session has started
    zone = "commands"
    polling = True
    timeout = _MAX_WAIT + 60

    def __init__(self) -> None:
        super().__init__(
            "job",
            "Read the new output of a job that run_command started in the background, wait for it, "
            "or stop it. Without an id, list the jobs.",
        )

    def get_schema(self) -> Schema:
        seconds = {"type": "number", "description": "Seconds to wait", "default": _DEFAULT_WAIT}
        fields = {
            "id": {"type": "integer"},
            "action": {"type": "string", "enum": ["read", "wait", "stop"], "default": "read"},
            "until": {"type": "string", "description": "Wait only until it prints this text"},
            "timeout": seconds | {"exclusiveMinimum": 0, "maximum": _MAX_WAIT},
        }
        return {"type": "object", "properties": fields, "required": []}

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> str:
        board, action = await in_thread(Board, context), values.get("action") or "read"
        file, text = board.folder / f"{values.get('id')}.json", values.get("until")
        if not file.exists():
            listing = "\n".join(map(_status, board.files())) or "There are no jobs."
            if values.get("id") is None and action == "read":
                board.news()  # the listing tells it
                return listing
            message = f"Give the id of a job of this session. {listing}"
            raise ToolError(ToolErrorCode.NOT_FOUND, message)

        def ended() -> bool:
            return file not in _running and bool(_load(file).ending)

        with _watching(file):
            if action == "stop" and (job := _running.get(file)):
                job.stop(_STOPPED)
                await _until(ended, _STOP_SECONDS)
            elif action == "stop" and not ended():
                message = f"{_status(file)} Only that process can stop it."
                raise ToolError(ToolErrorCode.EXECUTION_ERROR, message)
            elif action == "wait" or text:
                seconds = values.get("timeout") or _DEFAULT_WAIT
                job = _running.get(file)
                await _until(lambda: ended() or bool(text and _printed(file, job, text)), seconds)
        return board.report(file) + board.news()


def _printed(file: Path, job: _Job | None, text: str) -> bool:
    """A server may say that it is ready so early that the result of its start has shown that."""
    return text in _unread(file) or bool(job and text in job.first_output)


def running_jobs(session: str) -> list[str]:
    """Return a sentence for each job of a session that is running in this process."""
    return [_status(file) for file, job in _running.copy().items() if job.session == session]


def stop_jobs(session: str | None = None) -> list[str]:
    """Stop the jobs of a session, or of all, and return a sentence about each to show the user.

    Call it before the store closes, so that the model is told through the inbox. It blocks.
    """
    jobs = [job for job in _running.copy().values() if session in (None, job.session)]
    _stop(jobs, _AT_EXIT)
    for job in jobs:
        job.notify()
    return [_status(job.file) for job in jobs if job.file.exists()]


def forget(keys: Iterable[str]) -> None:
    """Stop the jobs of a deleted session, and remove its folder. `keys` are those of its calls."""
    for folder in session_folder.made_by(keys):
        _stop([job for file, job in _running.copy().items() if file.parent == folder], _STOPPED)
        session_folder.remove(folder)


def _stop(jobs: list[_Job], ending: str) -> None:
    for job in jobs:
        job.stop(ending)
    concurrent.futures.wait([job.done for job in jobs], _STOP_SECONDS)


@close_at_exit
def _stop_the_rest() -> None:
    for sentence in stop_jobs():
        logging.getLogger(__name__).warning("%s", sentence)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
    os.register_at_fork(after_in_child=_localhosts.clear)
