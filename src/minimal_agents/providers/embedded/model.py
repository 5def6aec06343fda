"""The embedded model as a `Model`: fetched, loaded and served on first use."""

import threading
from importlib.util import find_spec

from msgspec.structs import replace

from ...contracts.errors import ConfigError
from ...contracts.messages import LLMResponse, Message
from ...contracts.model import Emit, Request
from ...threads import in_thread
from ..calling import check_calling, with_calling
from ..chat_completions import ChatCompletions
from .prefixes import prime
from .server import Server
from .weights import cache_folder, locate

_EXTRA = ("xllamacpp", "huggingface_hub", "gguf", "numpy", "filelock", "tqdm")
_MAX_TOKENS = 2048  # a small model that starts to repeat itself never stops

_servers: dict[str, Server] = {}
_loading = threading.Lock()


class EmbeddedModel:
    """`source` is a GGUF path, `owner/repository[:file or quantisation]`, or empty: the default."""

    def __init__(self, source: str = "", calling: str = "auto") -> None:
        check_calling(calling, "auto")
        self._source, self._calling = source, calling
        self._client: tuple[Server, ChatCompletions] | None = None

    @property
    def name(self) -> str:
        return f"local:{self._source}"

    async def window(self) -> int:
        """The context window in tokens. This loads the model."""
        server, _ = await self._connect()
        return server.window

    async def shows_tools(self) -> bool:
        """Whether its chat template shows it the tools. This loads the model."""
        server, _ = await self._connect()
        return server.shows_tools

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        server, client = await self._connect()
        calling = self._calling
        if calling == "auto":
            calling = "native" if server.shows_tools else "constrained"
        if request.tools:
            await prime(server, client, request, calling)
        messages = [_without_images(message) for message in request.messages]
        options = {"max_tokens": _MAX_TOKENS} | request.options
        request = replace(request, messages=messages, options=options)
        reply = await with_calling(client, calling).respond(request, emit)
        return replace(reply, model=server.source)  # llama.cpp reports the file's path

    async def _connect(self) -> tuple[Server, ChatCompletions]:
        if not (self._client and self._client[0].running):
            server = await in_thread(_serve, self._source)
            self._client = server, ChatCompletions(server.source, f"{server.url}/v1", server.key)
        return self._client


def _without_images(message: Message) -> Message:
    if not message.images:
        return message
    markers = [image.marker for image in message.images if image.marker not in message.content]
    return replace(message, content="\n".join([message.content, *markers]), images=())


def _serve(source: str) -> Server:
    if not all(map(find_spec, _EXTRA)):
        raise ConfigError(
            'The embedded model is not installed: run pip install "minimal-agents[local]", '
            "or name another model."
        )
    with _loading:
        source, path = locate(source)
        if str(path) not in _servers or not _servers[str(path)].running:
            _servers[str(path)] = Server(source, path, cache_folder() / "prefixes")
        return _servers[str(path)]
