"""A small agent runtime in which every step is logged, gated and resumable."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agents import ChecklistAgent, MinimalAgent, PlanAndExecuteAgent, ReActAgent, RoutedAgent
    from .contracts.errors import (
        AgentError,
        ConfigError,
        LogMismatch,
        ModelError,
        Refuse,
        Retry,
        SessionBusy,
        StoreError,
    )
    from .contracts.messages import LLMResponse, ToolCall
    from .contracts.result import Result, RunCancelled, RunError, RunFailed, RunWaiting
    from .core import AgentBase, AgentConfig, HelloAgentsLLM, Session
    from .providers.backend import ScriptedLLMBackend
    from .runtime.run import Run
    from .tools import ToolRegistry, tool

__all__ = [
    "AgentBase",
    "AgentConfig",
    "AgentError",
    "ChecklistAgent",
    "ConfigError",
    "HelloAgentsLLM",
    "LLMResponse",
    "LogMismatch",
    "MinimalAgent",
    "ModelError",
    "PlanAndExecuteAgent",
    "ReActAgent",
    "Refuse",
    "Result",
    "Retry",
    "RoutedAgent",
    "Run",
    "RunCancelled",
    "RunError",
    "RunFailed",
    "RunWaiting",
    "ScriptedLLMBackend",
    "Session",
    "SessionBusy",
    "StoreError",
    "ToolCall",
    "ToolRegistry",
    "tool",
]

# Names load on first use, so that `minimal-agents --help` does not pay for the runtime.
_HOMES = (
    "contracts.errors",
    "contracts.result",
    "tools",
    "core",
    "core.llm",
    "runtime.run",
    "agents",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"{__name__}.{home}")
        if hasattr(module, name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
