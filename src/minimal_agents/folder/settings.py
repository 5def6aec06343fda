"""Everything that can be set. A field here is a key of config.yaml, and a flag of its name sets it.

A field named like one of `AgentConfig` goes there, and one of `Model` goes to `HelloAgentsLLM`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..permission.policy import Mode
from ..providers.profiles import PROFILES

Strategy = Literal["minimal", "react", "plan", "checklist", "routed"]
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
Texts = tuple[str, ...]

_ADDED_TO = ("allow", "ask", "deny", "hide", "domains")


@dataclass(frozen=True, kw_only=True)
class Model:
    model: str | None = None
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    temperature: Amount | None = None
    max_tokens: Count | None = None
    calling: Literal["auto", "native", "text", "constrained"] | None = None
    profile: Any = None
    fallbacks: Texts | None = None


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_turns: Count = 50
    max_tool_calls: Count | None = None
    max_total_tokens: Count | None = None
    max_seconds: Amount | None = None
    max_cost: Amount | None = None
    context_window: Count | None = None
    max_menu_tokens: Count | None = None
    plan_max_steps: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Permissions:
    mode: Mode | None = None
    allow: Texts = ()
    ask: Texts = ()
    deny: Texts = ()
    hide: Texts = ()
    domains: Texts = ()
    network: bool = False
    sandbox: bool = True


@dataclass(frozen=True, kw_only=True)
class Route:
    keywords: Texts = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    patterns: Texts = ()


@dataclass(frozen=True, kw_only=True)
class Server:
    name: str = ""
    command: str | None = None
    args: Texts = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    transport: str | None = None
    type: str | None = None
    timeout: Amount | None = None
    start_timeout: Amount | None = None
    untrusted: bool = False
    disabled: bool = False
    route_keywords: dict[str, Route] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SubAgent(Model):
    name: str
    description: str | None = None
    system_prompt: str | None = None
    strategy: Strategy = "minimal"
    max_turns: Count | None = None
    tools: Texts | None = None  # unset: all of its parent's


@dataclass(frozen=True, kw_only=True)
class Settings(Model, Limits, Permissions):
    name: str = "assistant"
    system_prompt: str | None = None
    strategy: Strategy | None = None
    thinking: bool = True
    memory: bool = True
    prices: dict[str, dict[str, Amount]] = field(default_factory=dict)
    builtin_tools: Texts = ()
    databases: Texts = ()
    skill_keywords: dict[str, Texts] = field(default_factory=dict)
    tool_routes: dict[str, Route] = field(default_factory=dict)
    mcp_servers: tuple[Server, ...] = ()
    sub_agents: tuple[SubAgent, ...] = ()
    # config.yaml cannot set these two.
    folder: Path | None = None
    workspace: Path = Path()

    @property
    def way_of_working(self) -> Strategy:
        routes = self.tool_routes or any(server.route_keywords for server in self.mcp_servers)
        return self.strategy or ("routed" if routes or self.skill_keywords else "minimal")

    def overridden(self, given: Mapping[str, Any]) -> "Settings":
        return replace(self, **layered(vars(self), given))


def layered(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings: `over` replaces values and adds rules. A new server drops the URL and key."""
    merged = {**under, **over}
    if _provider(over) and "base_url" not in over:
        merged["base_url"] = None
    if over.get("base_url") and "model" not in over and _provider(under) == "local":
        merged["model"] = None
    before, after = (layer.get("base_url") or _provider(layer) for layer in (under, merged))
    if before and before != after and under.get("api_key"):
        merged["api_key"] = over.get("api_key")
    for key in over.keys() & _ADDED_TO:
        merged[key] = tuple(dict.fromkeys([*under.get(key, ()), *over[key]]))
    return merged


def _provider(layer: Mapping[str, Any]) -> str | None:
    prefix = (layer.get("model") or "").partition(":")[0].lower()
    return prefix if prefix in ("local", *PROFILES) else None
