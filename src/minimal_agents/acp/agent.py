"""The protocol's requests: each finds or opens a conversation, and hands the work to it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import acp
from acp import schema

from ..contracts.errors import AgentError, ConfigError
from ..contracts.store import Store
from ..contracts.text import clean
from ..folder.settings import Server
from ..paths import resolved
from ..permission.policy import Mode
from ..runtime.runner import Runner, check_session_id
from ..stores.nonblocking import off_loop
from ..threads import in_thread
from .conversation import Conversation, Opened
from .prompts import read_prompt

# Takes the editor's folder, a stored session's id or None, and the editor's MCP servers.
Opener = Callable[[Path, str | None, Sequence[Server]], contextlib.AbstractContextManager[Opened]]

# A client may set the mode, or open a session, and end the process before anything is logged.
MODE_ARTIFACT = "editor mode"

_MODES = {
    "read-only": "Only tools that read may run.",
    "ask": "Ask before writing, running a command or using the network.",
    "auto": "Ask only where a rule or a tool says so.",
}
_PAGE = 100  # sessions of the store that one listing looks at
_INVALID_PARAMS, _INTERNAL_ERROR, _NOT_FOUND = -32602, -32603, -32002


async def serve(
    opener: Opener, store: Store, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Serve one editor until it hangs up."""
    agent = _Agent(opener, store, reader)
    try:
        await acp.run_agent(cast(acp.Agent, agent), writer, reader)
    finally:
        await asyncio.gather(*map(agent.leave, list(agent.conversations)))


class _Agent:
    """The SDK finds these methods by their names. It refuses a request that has none here."""

    def __init__(self, opener: Opener, store: Store, reader: asyncio.StreamReader) -> None:
        self._opener, self._store, self._reader = opener, store, reader
        self.conversations: dict[str, Conversation] = {}
        self._loaded: dict[str, contextlib.ExitStack] = {}
        self._opening = asyncio.Lock()  # loading an agent folder changes `sys.modules`

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        capabilities = schema.AgentCapabilities(
            load_session=True,
            prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
            mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
            session_capabilities=schema.SessionCapabilities(
                list=schema.SessionListCapabilities(), close=schema.SessionCloseCapabilities()
            ),
        )
        info = schema.Implementation(name="minimal-agents", version=version("minimal-agents"))
        return schema.InitializeResponse(
            protocol_version=1, agent_capabilities=capabilities, agent_info=info
        )

    async def new_session(self, cwd: str, mcp_servers: Any, **_: Any) -> schema.NewSessionResponse:
        with _as_protocol_errors():
            conversation = await self._open(cwd, None, mcp_servers)
        return schema.NewSessionResponse(session_id=conversation.id, modes=_modes(conversation))

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Any, **_: Any
    ) -> schema.LoadSessionResponse:
        with _as_protocol_errors():
            check_session_id(session_id)
            opened = await off_loop(self._store.get_artifact, session_id, MODE_ARTIFACT)
            if not opened and not (await Runner(self._store, session_id).refresh()).seq:
                raise acp.RequestError(_NOT_FOUND, f"There is no session {session_id!r}.")
            conversation = await self._open(cwd, session_id, mcp_servers)
            await conversation.load()
        return schema.LoadSessionResponse(modes=_modes(conversation))

    async def list_sessions(
        self, cwd: str | None, cursor: str | None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _as_protocol_errors():
            return await off_loop(self._listing, cwd and str(resolved(cwd)), cursor)

    async def prompt(self, session_id: str, prompt: Any, **_: Any) -> schema.PromptResponse:
        conversation = self._conversation(session_id)
        try:
            with _as_protocol_errors():
                return await conversation.prompt(*read_prompt(prompt, conversation.workspace))
        except asyncio.CancelledError:
            if not self._reader.at_eof():  # the editor is still there, and withdrew its request
                await conversation.cancel()
            raise

    async def cancel(self, session_id: str, **_: Any) -> None:
        if conversation := self.conversations.get(session_id):
            await conversation.cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        if mode_id not in _MODES:
            message = f"There is no mode {mode_id!r:.80}; use one of {', '.join(_MODES)}."
            raise acp.RequestError(_INVALID_PARAMS, message)
        with _as_protocol_errors():
            await self._conversation(session_id).set_mode(cast(Mode, mode_id))

    async def close_session(self, session_id: str, **_: Any) -> None:
        await self.leave(self._conversation(session_id).id)

    async def leave(self, id: str) -> None:
        """Close a conversation, and stop its MCP servers."""
        conversation, loaded = self.conversations.pop(id), self._loaded.pop(id)
        await conversation.close()
        await in_thread(loaded.close)

    def _conversation(self, id: str) -> Conversation:
        if id not in self.conversations:
            raise acp.RequestError(_NOT_FOUND, f"The session {id!r:.80} is not open; load it.")
        return self.conversations[id]

    async def _open(self, cwd: str, id: str | None, servers: Any) -> Conversation:
        if not (Path(cwd).is_absolute() and Path(cwd).is_dir()):
            raise ConfigError(f"The working folder {cwd!r} is not the absolute path of a folder.")

        def load() -> tuple[Conversation, contextlib.ExitStack]:
            opening = self._opener(resolved(cwd), id, [_server(s) for s in servers or ()])
            with contextlib.ExitStack() as stack:
                return Conversation(self._client, stack.enter_context(opening)), stack.pop_all()

        async with self._opening:
            if id and id in self.conversations:
                await self.leave(id)
            conversation, loaded = await in_thread(load)
            self.conversations[conversation.id] = conversation
            self._loaded[conversation.id] = loaded
        return conversation

    def _listing(self, cwd: str | None, cursor: str | None) -> schema.ListSessionsResponse:
        """List the command's sessions in a folder. A cursor is the last id that was looked at."""
        before = (Runner(self._store, cursor).require().time, cursor) if cursor else None
        found: list[schema.SessionInfo] = []
        while not found and (page := self._store.sessions(_PAGE, before=before)):
            before = page[-1].updated, page[-1].id
            for info in page:
                folder = Runner(self._store, info.id).state().run.started.settings.get("workspace")
                if folder and cwd in (None, folder):
                    updated = datetime.fromtimestamp(info.updated, UTC).isoformat()
                    found.append(
                        schema.SessionInfo(
                            session_id=info.id, cwd=folder, title=info.title, updated_at=updated
                        )
                    )
        more = page[-1].id if len(page) == _PAGE else None
        return schema.ListSessionsResponse(sessions=found, next_cursor=more)


@contextlib.contextmanager
def _as_protocol_errors() -> Iterator[None]:
    try:
        yield
    except AgentError as error:
        code = _INVALID_PARAMS if isinstance(error, ConfigError) else _INTERNAL_ERROR
        raise acp.RequestError(code, clean(str(error))) from None


def _modes(conversation: Conversation) -> schema.SessionModeState:
    modes = [schema.SessionMode(id=id, name=id, description=text) for id, text in _MODES.items()]
    return schema.SessionModeState(current_mode_id=conversation.mode, available_modes=modes)


def _server(given: Any) -> Server:
    """The user did not set these servers up for this agent, so a tool without hints asks."""
    if isinstance(given, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in given.env}
        how = {"command": given.command, "args": tuple(given.args), "env": env}
    elif isinstance(given, schema.HttpMcpServer | schema.SseMcpServer):
        headers = {header.name: header.value for header in given.headers}
        how = {"url": given.url, "headers": headers, "transport": given.type}
    else:
        raise ConfigError(f"The MCP server {given.name!r} must use stdio, http or sse.")
    return Server(name=given.name, unmarked_tools="ask", **cast(dict[str, Any], how))
