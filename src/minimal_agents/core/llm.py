"""`HelloAgentsLLM`, the object through which users choose and call a model."""

import math
import os
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from ..blocking import steps
from ..blocking.adapter import warn_if_stray
from ..context.builder import Prompt
from ..contracts.errors import ConfigError
from ..contracts.messages import LLMResponse, Message, ToolCall, as_message
from ..contracts.model import Model, Request
from ..contracts.tools import ToolSpec
from ..providers.backend import BackendModel, ScriptedLLMBackend, name_of
from ..providers.connect import FallbackModel, connect, is_bare_name, widen
from ..runtime.scope import enclosing_scope
from ..threads import block_on

__all__ = ["HelloAgentsLLM", "LLMResponse", "ScriptedLLMBackend", "ToolCall"]

_DEFAULT_MODEL = "gpt-4o-mini"


class HelloAgentsLLM:
    """A connection to a model.

    The first argument is a model spec such as "deepseek:deepseek-flash", or a backend, which is any
    object with a `complete` method like this one's. `calling` says how tools are offered: "auto",
    "native", "text", "constrained" or "reasoned". `profile` describes the server, and
    `fallbacks` are the models to ask when this one cannot be reached. Other keyword arguments,
    such as `max_tokens`, are sent with every request.
    """

    # The model's name. The default is for a subclass that does not call `__init__`.
    model: str = "custom"
    temperature: float | None = None  # the sampling temperature. If it is None, none is sent
    _options: Mapping[str, Any] = {}
    _assumed_model: str | None = None  # the value of `model`, if the caller gave none

    def __init__(
        self,
        backend: Any = None,
        model: str | None = None,
        api_key: str | None = None,
        base_url: str | None = None,
        temperature: float | None = None,
        *,
        calling: str = "auto",
        profile: str | Mapping[str, Any] | None = None,
        fallbacks: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        if isinstance(backend, str):
            backend, model = None, backend
        self.backend = backend
        self.model = model or os.environ.get("LLM_MODEL_ID") or _DEFAULT_MODEL
        self._assumed_model = None if model else self.model
        self.api_key, self.base_url, self.temperature = api_key, base_url, temperature
        self._calling, self._options = calling, options
        self._profile = profile
        self._fallbacks = [fallbacks] if isinstance(fallbacks, str) else fallbacks
        self._connected: tuple[object, Model] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Inside a run, a subclass's own `complete` is a step too, with itself as the backend."""
        super().__init_subclass__(**kwargs)
        if "complete" in vars(cls):
            steps.log_own_complete(cls, _COMPLETE)

    def complete(
        self,
        messages: Sequence[Mapping[str, Any] | Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: Any = "auto",
        **options: Any,
    ) -> LLMResponse:
        """Call the model and wait for its reply. Inside a run, the call is a logged step."""
        said = list(map(as_message, messages))
        menu = tuple(ToolSpec.from_dict(tool) for tool in tools or ())
        options = self._with_defaults(options)
        if tool_choice not in ("auto", None):
            options["tool_choice"] = tool_choice
        if scope := enclosing_scope():
            prompt = Prompt(self._for_agent(), said, "", menu, options, replaces=True)
            return steps.complete(scope, prompt)
        warn_if_stray(self)
        return block_on(self._model().respond(Request(said, menu, options), lambda delta: None))

    def _for_agent(self, window: int | None = None) -> Model:
        """Return the model that an agent calls. It uses `complete` if that was overridden."""
        if _has_own_complete(self):
            return BackendModel(self, logged_name(self), self.model)
        return widen(self._model(), window)

    def _model(self) -> Model:
        # The attributes are public, so they may have been changed since the last call.
        source = (self.backend, self.model, self.base_url, self.api_key)
        if self._connected is None or self._connected[0] != source:
            models = [self._first_choice(), *(llm._for_agent() for llm in fallback_models(self))]
            self._connected = source, FallbackModel(models) if models[1:] else models[0]
        return self._connected[1]

    def _first_choice(self) -> Model:
        if self.backend is not None:
            return BackendModel(self.backend, logged_name(self), self.model)
        return connect(
            self.model,
            base_url=self.base_url,
            api_key=self.api_key,
            calling=self._calling,
            profile=self._profile,
        )

    def _with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        merged = {"temperature": self.temperature, **self._options, **options}
        for name, value in merged.items():
            if name == "deps" or not is_plain_data(value):
                raise ConfigError(
                    f"The option {name}= would be sent to the model's vendor and logged, so it is "
                    "refused. Live objects and secrets go in the agent's deps= function, and facts "
                    "about the user in agent.session(id, metadata=)."
                )
        return {name: value for name, value in merged.items() if value is not None}


_COMPLETE = HelloAgentsLLM.complete


def _has_own_complete(llm: HelloAgentsLLM) -> bool:
    return getattr(llm.complete, "__func__", None) is not _COMPLETE


def logged_name(llm: HelloAgentsLLM) -> str:
    """Name what answers. An assumed model says nothing about a backend, which never gets it."""
    if llm.model != llm._assumed_model:
        return llm.model
    if llm.backend is not None:
        return name_of(llm.backend)
    is_custom = llm.model == _DEFAULT_MODEL and _has_own_complete(llm)
    return type(llm).__name__ if is_custom else llm.model


def is_plain_data(value: Any, depth: int = 64) -> bool:
    """Whether a value is made only of what JSON has, and nests no deeper than `depth`."""
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return depth > 0 and all(is_plain_data(item, depth - 1) for item in value)
    return isinstance(value, str | int | Enum | None) or (
        isinstance(value, float) and math.isfinite(value)
    )


def model_of(llm: HelloAgentsLLM) -> Model:
    """Return the provider's model behind an llm, with its fallbacks."""
    return llm._model()


def fallback_models(llm: HelloAgentsLLM) -> list[HelloAgentsLLM]:
    """Return an llm's fallbacks. A name without a provider is another model on the same server."""
    here: dict[str, Any] = {"base_url": llm.base_url, "api_key": llm.api_key}
    here |= {"calling": llm._calling, "profile": llm._profile}
    return [
        HelloAgentsLLM(other, **here) if llm.base_url and is_bare_name(other) else as_llm(other)
        for other in llm._fallbacks
    ]


def as_llm(llm: Any) -> HelloAgentsLLM:
    """Accept a model spec or a backend where a `HelloAgentsLLM` is expected."""
    if isinstance(llm, HelloAgentsLLM):
        return llm
    made = HelloAgentsLLM(llm)
    made._model()  # so that a bad spec or backend is reported where it was given
    return made
