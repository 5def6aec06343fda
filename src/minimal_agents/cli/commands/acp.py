"""The `acp` command, which an editor starts and talks to on stdin and stdout."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import socket
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ...contracts import events as ev
from ...contracts.errors import ConfigError
from ...contracts.store import Store
from ...core import Session
from ...core.session import runner_of
from ...folder.assembly import with_model
from ...folder.settings import Server
from ...paths import resolved
from ...permission.policy import Mode
from ...runtime.runner import Runner
from ..loading import load
from ..output import answers, stdout_reserved
from ..settings import settings_for, store_for, with_menu

if TYPE_CHECKING:
    from ...acp.conversation import Opened

_CHUNK = 1 << 16


def serve(arguments: Namespace) -> None:
    if not importlib.util.find_spec("acp"):
        raise ConfigError('This command needs: pip install "minimal-agents[acp]"')
    from ...acp import agent

    store = store_for(arguments, create=True)

    async def speak(connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer):
            await agent.serve(partial(open_for_editor, arguments, store), store, reader, writer)

    with stdout_reserved(), _stdio_as_socket() as connection:
        asyncio.run(speak(connection))


@contextlib.contextmanager
def open_for_editor(
    given: Namespace, store: Store, cwd: Path, id: str | None, servers: Sequence[Server]
) -> Iterator["Opened"]:
    """Load the agent for one session, in the editor's folder and with its MCP servers."""
    from ...acp.conversation import Opened

    arguments = Namespace(**vars(given) | {"workspace": given.workspace or str(cwd)})
    run = Runner(store, id).state().run if id else None
    events = store.read(id) if id else []
    past = (e.settings for e in reversed(events) if isinstance(e, ev.RunStarted | ev.RunResumed))
    before = next(filter(None, past), {})
    if events and before.get("workspace") != str(resolved(arguments.workspace)):
        where = f"in {before['workspace']}" if "workspace" in before else "by a program"
        raise ConfigError(f"Session {id!r} was started {where}. Continue it there.")
    settings, flags = settings_for(arguments, events)
    warnings: list[str] = []
    if not settings.model:
        settings = with_model(settings, warnings.append)
        flags["model"] = settings.model
    settings, chosen = with_menu(settings, before)
    flags |= chosen
    if run and not run.finished:  # it must go on with its own strategy
        settings = replace(settings, strategy=before.get("began_as", settings.strategy))
    flags["began_as"] = settings.way_of_working
    own = {server.name for server in settings.mcp_servers}
    added = (replace(server, cwd=str(cwd)) for server in servers if server.name not in own)
    settings = replace(settings, mcp_servers=(*settings.mcp_servers, *added))
    # A flag never loosens the mode that a session had.
    modes = settings.mode or "ask", before.get("mode") or settings.mode or "ask"

    with load(settings, store) as parts:
        parts.print_warnings()

        def session_in(mode: Mode) -> Session:
            nonlocal id
            session = replace(parts, settings=replace(settings, mode=mode)).agent().session(id)
            runner_of(session).settings, id = flags | {"mode": mode}, session.id
            return session

        warnings += [fault.error for fault in parts.tools.errors]
        mode = min(modes, key=get_args(Mode).index)
        yield Opened(settings.workspace, mode, session_in, warnings)


@contextlib.contextmanager
def _stdio_as_socket() -> Iterator[socket.socket]:
    """Give a socket that stands for stdin and stdout, which tools then cannot read or write.

    asyncio can use a socket on every system. SIGTERM counts as the end of the input.
    """
    ours, theirs = socket.socketpair()
    source, sink = os.dup(0), answers().buffer
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def end_input(*_: object) -> None:
        with contextlib.suppress(OSError):
            theirs.shutdown(socket.SHUT_WR)

    def copy_input() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(source, _CHUNK):
                theirs.sendall(data)
        end_input()

    def copy_output() -> None:
        with theirs, contextlib.suppress(OSError):
            while data := theirs.recv(_CHUNK):
                sink.write(data)
                sink.flush()

    signal.signal(signal.SIGTERM, end_input)
    threading.Thread(target=copy_input, daemon=True).start()
    (output := threading.Thread(target=copy_output, daemon=True)).start()
    with ours:
        yield ours
    output.join(1)
