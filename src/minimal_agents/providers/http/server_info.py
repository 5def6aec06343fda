"""Asks a self-hosted server about the model that it has loaded."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ...contracts.errors import ModelError
from ..wire_json import decode
from .endpoint import Endpoint

_SECONDS = 2
_Ask = Callable[..., Awaitable[Any]]


class ServerInfo(NamedTuple):
    """The loaded context window, and whether the chat template shows tools. None is unknown."""

    window: int | None = None
    shows_tools: bool | None = None


async def fetch_server_info(server: str, endpoint: Endpoint, model: str) -> ServerInfo:
    """Ask the server. Errors are ignored, because the model request that follows reports them."""
    import aiohttp

    from .transport import session

    root = re.sub(r"(/v1)?(/chat/completions)?/*(\?.*)?$", "", endpoint.base_url, count=1)

    async def ask(path: str, body: Any = None) -> Any:
        async with (await session()).request(
            "POST" if body else "GET",
            root + path,
            json=body,
            headers=endpoint.bearer,
            proxy=endpoint.proxy,
            allow_redirects=False,
        ) as response:
            return (decode(await response.read()) or {}) if response.status == 200 else {}

    try:
        async with asyncio.timeout(_SECONDS):
            window, tools = await _READERS[server](ask, model)
    except (aiohttp.ClientError, OSError, ModelError, ValueError, TypeError, AttributeError):
        return ServerInfo()
    usable = type(window) is int and window > 0
    return ServerInfo(window if usable else None, tools if isinstance(tools, bool) else None)


def _entry(entries: Any, key: str, *names: str) -> Any:
    return next((entry for entry in entries or () if entry.get(key) in names), {})


async def _llamacpp(ask: _Ask, model: str) -> tuple[Any, Any]:
    props = await ask("/props")
    window = props.get("default_generation_settings", {}).get("n_ctx")
    return window, props.get("chat_template_caps", {}).get("supports_tools")


async def _vllm(ask: _Ask, model: str) -> tuple[Any, Any]:
    return _entry((await ask("/v1/models")).get("data"), "id", model).get("max_model_len"), None


async def _lmstudio(ask: _Ask, model: str) -> tuple[Any, Any]:
    entry = _entry((await ask("/api/v0/models")).get("data"), "id", model)
    return entry.get("loaded_context_length"), None


async def _ollama(ask: _Ask, model: str) -> tuple[Any, Any]:
    shown = await ask("/api/show", {"model": model})
    loaded = _entry((await ask("/api/ps")).get("models"), "name", model, f"{model}:latest")
    # The context_length under model_info is the trained one, and often far more than is loaded.
    set_to = re.search(r"^num_ctx\s+(\d+)", shown.get("parameters", ""), re.MULTILINE)
    window = int(set_to[1]) if set_to else loaded.get("context_length")
    return window, "tools" in shown["capabilities"] if "capabilities" in shown else None


_READERS = {"llamacpp": _llamacpp, "vllm": _vllm, "lmstudio": _lmstudio, "ollama": _ollama}
