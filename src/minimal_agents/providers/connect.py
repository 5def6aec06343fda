"""Makes a model from a model spec, and chains fallbacks. No server is contacted until a call."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from ..contracts.errors import ConfigError, ModelError
from ..contracts.messages import LLMResponse
from ..contracts.model import Emit, Model, Request, Retrying
from .anthropic import AnthropicMessages
from .calling import with_calling
from .http.endpoint import Endpoint, is_loopback
from .openai.chat_completions import ChatCompletions
from .openai.responses import Responses
from .profiles import PROFILES, Profile, profile_at, resolve_profile, site, split_spec, vendor_at

_WIRES: dict[str, Callable[..., Model]]
_WIRES = {"chat": ChatCompletions, "responses": Responses, "messages": AnthropicMessages}
_OPENAI_NAME = re.compile(r"gpt-\d|chatgpt-|o\d(-|$)")
_OUTAGES = ("unreachable", "server", "cut", "rate_limit", "quota")
_COOLDOWN_SECONDS = 300  # so that later steps do not repeat the same failing retries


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

        window = resolve_profile(Profile(), "", profile).window
        return EmbeddedModel(spec.partition(":")[2], calling, window)
    name, endpoint, known = locate(spec, base_url, api_key, os.environ)
    known = resolve_profile(known, name, profile, endpoint.base_url)
    model = _WIRES[known.wire](name, endpoint.base_url, endpoint.key, profile=known)
    return with_calling(model, calling)


def widen(model: Model, window: int | None) -> Model:
    """Give the embedded model at least this context window. Other servers choose their own."""
    if window and hasattr(model, "widen"):
        model.widen(int(window))
    return model


def is_bare_name(spec: object) -> bool:
    """Check whether a spec is a model name with no provider prefix."""
    if not isinstance(spec, str):
        return False
    return not split_spec(spec)[0] and spec.partition(":")[0].lower() != "local"


def locate(
    spec: str, base_url: str | None, api_key: str | None, environment: Mapping[str, str]
) -> tuple[str, Endpoint, Profile]:
    """Return the model's name, its endpoint with the API key allowed there, and its profile."""
    named, name = split_spec(spec)
    if not name:
        raise ConfigError(
            f"The model spec {spec!r} names no model; write one such as deepseek:deepseek-flash."
        )
    general_url = environment.get("LLM_BASE_URL", "").strip()
    general_key = environment.get("LLM_API_KEY")
    if not (named or base_url or general_url) and _OPENAI_NAME.match(name):
        named = PROFILES["openai"]
    url = (base_url or general_url).strip()
    if named and not base_url and (not url or not _may_serve(vendor_at(url), named)):
        if moved := environment.get(named.url_variable, "").strip():
            # As in the vendor's own client, its key variable holds the key of that server.
            key = api_key or _key_of(named, environment) or (None if general_url else general_key)
            url = _with_path(_with_scheme(moved, named), named)
            profile = profile_at(url, named)
            if named.wire == "messages":  # which is what the variable means, on any host
                profile = replace(profile, wire="messages")
            return name, Endpoint(url, key), profile
        if not (url := named.base_url):
            raise ConfigError(f"{spec!r} needs its server; set {named.url_variable} or base_url.")

    gateway = environment.get("ANTHROPIC_BASE_URL", "").strip()
    if gateway and site(gateway) != site(url):  # the token was issued by that gateway
        environment = {**environment, "ANTHROPIC_AUTH_TOKEN": ""}
    vendor = vendor_at(url)
    vendor_key = _key_of(vendor, environment)
    if named and (base_url or is_loopback(url)) and _may_serve(vendor, named):
        vendor_key = vendor_key or _key_of(named, environment)
    if not general_url:
        key = vendor_key or general_key
    elif site(general_url) == site(url):
        key = general_key or vendor_key
    else:  # LLM_API_KEY belongs to the server at LLM_BASE_URL
        key = vendor_key
    profile = profile_at(url, named)
    return name, Endpoint(_with_path(url, vendor), api_key or key), profile


def _may_serve(vendor: Profile | None, named: Profile) -> bool:
    """Check whether a spec with the prefix of `named` can mean a model at this vendor's host."""
    return vendor is None or vendor is named or (vendor.gateway and not named.gateway)


def _key_of(vendor: Profile | None, environment: Mapping[str, str]) -> str | None:
    return next(filter(None, map(environment.get, vendor.key_variables if vendor else ())), None)


def _with_scheme(address: str, named: Profile) -> str:
    """Complete a local server's address, which may be only the host or port that it listens on."""
    if "://" in address or not named.server:
        return address
    place, slash, path = address.partition("/")
    if not re.search(r":\d+$", place):
        place += ":" + site(named.base_url).rpartition(":")[2]
    return "http://" + re.sub(r"^(0\.0\.0\.0|\[::\])?:", "127.0.0.1:", place) + slash + path


def _with_path(url: str, named: Profile | None) -> str:
    bare = named and named.default_path and re.fullmatch(r"\w+://[^/?]+/*", url)
    return url.rstrip("/") + named.default_path if named and bare else url


class FallbackModel:
    """Tries models in order. Only an outage causes a fallback; a wrong key or request does not."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.name = models[0].name
        self.priced_as = getattr(models[0], "priced_as", self.name)
        self.self_hosted = any(getattr(model, "self_hosted", False) for model in models)
        self._models = models
        self._cooldown_ends: dict[int, float] = {}

    def widen(self, window: int) -> None:
        widen(self._models[0], window)  # the window was set for the first choice

    def _in_order(self) -> list[Model]:
        now = time.monotonic()
        return sorted(self._models, key=lambda model: self._cooldown_ends.get(id(model), 0) > now)

    async def window(self) -> int | None:
        return await self._in_order()[0].window()

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        models, problems = self._in_order(), []
        while True:
            model = models.pop(0)
            try:
                reply = await model.respond(request, emit)
                return reply if reply.model else replace(reply, model=model.name)
            except ModelError as error:
                if error.fault == "overflow":  # the caller compacts the transcript and retries
                    raise
                problems.append(f"{model.name}: {error}")
                if outage := error.fault in _OUTAGES:
                    self._cooldown_ends[id(model)] = time.monotonic() + _COOLDOWN_SECONDS
                else:  # this fallback is misconfigured, so try the first model next time
                    self._cooldown_ends.clear()
                if not (outage and models):
                    raise ModelError(" ".join(problems), error.fault) from error
                emit(Retrying(f"{problems[-1]} Switching to {models[0].name}."))
