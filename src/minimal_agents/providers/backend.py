"""Custom backends, which are objects with a `complete` method, and the scripted backend."""

import inspect
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from ..contracts.errors import AgentError, ConfigError, ModelError
from ..contracts.messages import LLMResponse, ToolCall, Usage, with_unique_ids
from ..contracts.model import Emit, ReasoningDelta, Request, TextDelta
from ..contracts.text import redact
from ..threads import call_either
from .openai.chat_completions import read_usage


class BackendModel:
    """Adapts `complete(messages, tools=None, tool_choice="auto", **options)` to `Model`."""

    def __init__(self, backend: Any, name: str, priced_as: str = "") -> None:
        if not callable(getattr(backend, "complete", None)):
            raise ConfigError(
                f"{type(backend).__name__} is not a backend; give it a method "
                'complete(messages, tools=None, tool_choice="auto", **options).'
            )
        self.name, self.priced_as = name, priced_as  # the second is used if `name` has no price
        self._backend = backend

    async def window(self) -> None:
        return None

    async def respond(self, request: Request, emit: Emit) -> LLMResponse:
        # New dicts for each call, because a backend may keep or change them.
        messages = [message.to_dict() for message in request.messages]
        tools = [tool.to_dict() for tool in request.tools] or None
        complete = self._backend.complete
        try:
            args, kwargs = _accepted_arguments(complete, messages, tools, request.options)
            reply = _read_reply(await call_either(complete, *args, **kwargs))
        except AgentError:
            raise
        except Exception as error:
            backend, cause = type(self._backend).__name__, f"{type(error).__name__}: {error}"
            problem = f"The backend {backend} failed ({cause}); check its complete() method."
            raise ModelError(redact(problem)) from error
        if reply.reasoning:
            emit(ReasoningDelta(reply.reasoning))
        if reply.content:
            emit(TextDelta(reply.content))
        return reply


def name_of(backend: Any) -> str:
    """Name a backend for the log, by its `model` attribute or else by its class."""
    model = getattr(backend, "model", None)
    if model and isinstance(model, str):
        return model
    return "scripted" if isinstance(backend, ScriptedLLMBackend) else type(backend).__name__


def _accepted_arguments(
    complete: Any, messages: Any, tools: Any, options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments that this `complete` declares."""
    offered = {"tools": tools, "tool_choice": "auto", **options}
    parameters = list(inspect.signature(complete).parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = {p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY}
    args = [messages]
    if not positional and "messages" in named:
        args, offered["messages"] = [], messages
    elif positional[1:] and "tools" not in named:
        second = positional[1]
        if second.name == "tools" or (
            second.default is second.empty and second.name not in offered
        ):
            args.append(offered.pop("tools"))
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return args, offered
    return args, {name: value for name, value in offered.items() if name in named}


def _read_reply(reply: Any) -> LLMResponse:
    """Read an `LLMResponse`, a string, or a dict or object with `content` and `tool_calls`."""
    if isinstance(reply, str):
        return LLMResponse(reply)
    content, calls = _field(reply, "content"), _field(reply, "tool_calls")
    known = ("content", "tool_calls", "reasoning")
    if reply != {} and not any(_field(reply, name, ...) is not ... for name in known):
        raise ModelError(
            f"The backend returned {reply!r:.80}; return a string, or an LLMResponse or dict with "
            '"content" and "tool_calls".',
            "unusable",
        )
    usage = _field(reply, "usage") or Usage()
    if not isinstance(usage, Usage):
        usage = read_usage(usage if isinstance(usage, dict) else getattr(usage, "__dict__", {}))
    return replace(
        reply if isinstance(reply, LLMResponse) else LLMResponse(),
        content="" if content is None else str(content),
        tool_calls=with_unique_ids(map(_read_call, calls or ())),
        reasoning=str(_field(reply, "reasoning") or _field(reply, "reasoning_content") or ""),
        usage=usage,
    )


def _read_call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall) and isinstance(call.arguments, dict):
        return call
    function = _field(call, "function") or call
    name, arguments = _field(function, "name") or "", _field(function, "arguments")
    return ToolCall.read(str(_field(call, "id") or ""), str(name), arguments)


def _field(value: Any, name: str, default: Any = None) -> Any:
    return value.get(name, default) if isinstance(value, Mapping) else getattr(value, name, default)


class ScriptedLLMBackend:
    """A backend that returns prepared replies in order, for lessons and tests without a model.

    Each of `responses` is a string, an `LLMResponse`, a dict with "content", "tool_calls",
    "reasoning" or "usage", or a function of `(messages, tools)` that returns one of those:

        ScriptedLLMBackend([{"tool_calls": [{"name": "now", "arguments": {}}]}, "It is noon."])

    `calls` records each request as a dict of "messages", "tools", "tool_choice" and the options.
    A call after the last reply raises `ModelError`. Threads may share one backend.
    """

    def __init__(self, responses: Iterable[Any]) -> None:
        if isinstance(responses, str | Mapping) or not isinstance(responses, Iterable):
            raise ConfigError("ScriptedLLMBackend takes a list of replies; put yours in [ ].")
        self.calls: list[dict[str, Any]] = []
        self._replies = list(responses)
        self._played = 0
        self._lock = threading.Lock()

    def complete(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        tool_choice: Any = "auto",
        **options: Any,
    ) -> LLMResponse:
        """Record the request and return the next reply."""
        with self._lock:
            request = {"messages": list(messages), "tools": tools, "tool_choice": tool_choice}
            self.calls.append({**options, **request})
            turn, self._played = self._played, self._played + 1
        if turn >= len(self._replies):
            raise ModelError(
                f"The script ran out at call {turn + 1}; add a reply to ScriptedLLMBackend.",
                "unusable",
            )
        reply = self._replies[turn]
        return _read_reply(reply(messages, tools) if callable(reply) else reply)
