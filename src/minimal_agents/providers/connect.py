"""Makes a model from a model spec. No server is contacted until the model's first call."""

import os
import re
from collections.abc import Mapping

from ..contracts.errors import ConfigError
from ..contracts.model import Model
from .calling import with_calling
from .http.endpoint import Endpoint, is_loopback
from .openai.chat_completions import ChatCompletions
from .profiles import PROFILES, Profile, profile_at, resolve_profile, site, vendor_at
from .wire import Wire

_OPENAI_NAME = re.compile(r"gpt-\d|chatgpt-|o\d(-|$)")


def connect(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    calling: str = "auto",
    profile: str | Mapping[str, object] | None = None,
) -> Model:
    """Return the model for `provider:model`, `local:SOURCE`, or a model name at the base URL."""
    spec = spec.strip()
    if spec.startswith("local:") or (spec == "local" and not base_url):
        from .embedded.model import EmbeddedModel

        return EmbeddedModel(spec.partition(":")[2], calling=calling)
    name, endpoint, known = locate(spec, base_url, api_key, os.environ)
    known = resolve_profile(known, name, profile)
    model = _wire_class(known.wire)(name, endpoint.base_url, endpoint.key, profile=known)
    return with_calling(model, calling)


def is_bare_name(spec: object) -> bool:
    """Check whether a spec is a model name with no provider prefix."""
    return isinstance(spec, str) and spec.partition(":")[0].lower() not in (*PROFILES, "local")


def _wire_class(wire: str) -> type[Wire]:
    if wire == "responses":
        from .openai.responses import Responses

        return Responses
    if wire == "messages":
        from .anthropic.messages import AnthropicMessages

        return AnthropicMessages
    return ChatCompletions


def locate(
    spec: str, base_url: str | None, api_key: str | None, environment: Mapping[str, str]
) -> tuple[str, Endpoint, Profile]:
    """Return the model's name, its endpoint with the API key allowed there, and its profile."""
    prefix, colon, name = spec.partition(":")
    named = PROFILES.get(prefix.lower()) if colon else None
    name = name.strip() if named else spec
    if not name:
        raise ConfigError(
            f"The model spec {spec!r} names no model; write one such as deepseek:deepseek-flash."
        )
    general_url = environment.get("LLM_BASE_URL", "").strip()
    if not (named or base_url or general_url) and _OPENAI_NAME.match(name):
        named = PROFILES["openai"]
    moved = environment.get("OPENAI_BASE_URL")
    if moved and named is PROFILES["openai"] and not (base_url or general_url):
        # As in OpenAI's SDK, OPENAI_API_KEY holds the key of the server at OPENAI_BASE_URL.
        key = api_key or environment.get("OPENAI_API_KEY") or environment.get("LLM_API_KEY")
        return name, Endpoint(moved, key), profile_at(moved)
    url = (base_url or general_url).strip()
    if named and not base_url and (not url or vendor_at(url) not in (None, named)):
        url = named.base_url

    vendor = vendor_at(url)
    owner = vendor or (named if base_url or is_loopback(url) else None)
    vendor_key = environment.get(owner.key_variable) if owner else None
    general_key = environment.get("LLM_API_KEY")
    if not general_url:
        key = vendor_key or general_key
    elif site(general_url) == site(url):
        key = general_key or vendor_key
    else:  # LLM_API_KEY belongs to the server at LLM_BASE_URL
        key = vendor_key
    return name, Endpoint(url, api_key or key), profile_at(url, named)
