"""Asks a self-hosted server about the model that it has loaded."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from ...contracts.errors import ModelError
from ..wire_json import decode
from .endpoint import Endpoint

_SECONDS = 2
# Ollama's own defaults. Its /v1 puts 1.0 in place of each, even over the Modelfile's value.
_OLLAMA_SAMPLING = {"temperature": 0.8, "top_p": 0.9}
_Ask = Callable[..., Awaitable[Any]]


class ServerInfo(NamedTuple):
    """What a server says of its model and its chat template. None is unknown."""

    window: int | None = None
    shows_tools: bool | None = None  # the tools, and the model's own calls of them
    drops_calls: bool = False  # the template leaves out the model's earlier calls
    one_call: bool = False  # it takes only one call in a message
    options: Mapping[str, float] = {}  # to send where the user has set none
    size: int = 0  # the model's number of parameters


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
            info = await _READERS[server](ask, model)
    except (aiohttp.ClientError, OSError, ModelError, ValueError, TypeError, AttributeError):
        return ServerInfo()
    return info if type(info.window) is int and info.window > 0 else info._replace(window=None)


def read_llamacpp(props: Mapping[str, Any], models: Any, model: str = "") -> ServerInfo:
    """Read /props and /v1/models.

    llama.cpp itself makes up for the template's other limits, such as no system message.
    """
    caps = props.get("chat_template_caps", {})
    said = [caps[name] for name in ("supports_tools", "supports_tool_calls") if name in caps]
    return ServerInfo(
        props.get("default_generation_settings", {}).get("n_ctx"),
        all(said) if said else None,
        drops_calls=caps.get("supports_tool_calls") is False,
        one_call=caps.get("supports_parallel_tool_calls") is False,
        size=_size(models, model),
    )


def _size(models: Any, model: str) -> int:
    """Read a model's number of parameters. A server with one model accepts any name for it."""
    try:
        entry = _entry(models["data"], "id", model) or models["data"][0]
        return int(entry["meta"]["n_params"])
    except (LookupError, TypeError, ValueError, AttributeError):  # a proxy may list anything
        return 0


def _entry(entries: Any, key: str, *names: str) -> Any:
    return next((entry for entry in entries or () if entry.get(key) in names), {})


async def _llamacpp(ask: _Ask, model: str) -> ServerInfo:
    return read_llamacpp(await ask("/props"), await ask("/v1/models"), model)


async def _vllm(ask: _Ask, model: str) -> ServerInfo:
    entry = _entry((await ask("/v1/models")).get("data"), "id", model)
    return ServerInfo(entry.get("max_model_len"))


async def _lmstudio(ask: _Ask, model: str) -> ServerInfo:
    entry = _entry((await ask("/api/v0/models")).get("data"), "id", model)
    return ServerInfo(entry.get("loaded_context_length"))


async def _ollama(ask: _Ask, model: str) -> ServerInfo:
    shown = await ask("/api/show", {"model": model})
    loaded = _entry((await ask("/api/ps")).get("models"), "name", model, f"{model}:latest")
    given = dict(re.findall(r"(?m)^(\w+)[ \t]+([\d.]+)[ \t]*$", shown.get("parameters", "")))
    # The context_length under model_info is the trained one, and often far more than is loaded.
    window = int(given["num_ctx"]) if "num_ctx" in given else loaded.get("context_length")
    tools = "tools" in shown["capabilities"] if "capabilities" in shown else None
    sampling = {name: float(given.get(name, usual)) for name, usual in _OLLAMA_SAMPLING.items()}
    size = int(shown.get("model_info", {}).get("general.parameter_count", 0))
    return ServerInfo(window, tools, options=sampling if shown else {}, size=size)


_READERS = {"llamacpp": _llamacpp, "vllm": _vllm, "lmstudio": _lmstudio, "ollama": _ollama}
