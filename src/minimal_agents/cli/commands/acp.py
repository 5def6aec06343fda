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

from ...contracts.errors import ConfigError
from ...contracts.store import Store
from ...core.session import runner_of
from ...folder.settings import Server
from ...paths import resolved
from ...permission.policy import Mode
from ...runtime.runner import Runner
from ..loading import load
from ..output import answers, stdout_reserved
from ..settings import last_settings, settings_for, settled, store_for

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
    from ...acp.agent import MODE_ARTIFACT
    from ...acp.conversation import Opened

    arguments = Namespace(**vars(given) | {"workspace": given.workspace or str(cwd)})
    run = Runner(store, id).state().run if id else None
    events = store.read(id) if id else []
    before = last_settings(events)
    if events and before.get("workspace") != str(resolved(arguments.workspace)):
        where = f"in {before['workspace']}" if "workspace" in before else "by a program"
        raise ConfigError(f"Session {id!r} was started {where}. Continue it there.")
    settings, flags = settings_for(arguments, events)
    warnings: list[str] = []
    resumes = bool(run and not run.finished)
    settings, flags = settled(settings, flags, events, warnings.append, resumes)
    own = {server.name for server in settings.mcp_servers}
    added = (replace(server, cwd=str(cwd)) for server in servers if server.name not in own)
    settings = replace(settings, mcp_servers=(*settings.mcp_servers, *added))
    # Of the session's mode and the one that is configured today, the stricter holds.
    today = settings_for(Namespace(**vars(arguments) | {"folder": flags.get("folder")}))[0]
    modes = [today.mode, id and store.get_artifact(id, MODE_ARTIFACT)]
    modes += [] if before.get("editor") else [before.get("mode")]  # it went on elsewhere since

    # Sub-agents get no mode of their own, so that the agent's binds them whenever it changes.
    with load(replace(settings, mode=None), store) as parts:
        for tool in parts.own:  # a background call would ask in a session that no editor shows
            tool.background = False
        agent = parts.start()
        session = agent.session(id)

        def set_mode(mode: Mode) -> None:
            store.put_artifact(session.id, MODE_ARTIFACT, mode)
            agent.config.mode = mode
            runner_of(session).settings = flags | {"mode": mode, "editor": True}

        mode: Mode = next((mode for mode in get_args(Mode) if mode in modes), "ask")
        set_mode(mode)
        warnings += [fault.error for fault in parts.tools.errors]
        yield Opened(session, settings.workspace, mode, set_mode, warnings)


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
