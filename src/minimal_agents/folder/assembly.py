"""From settings to an agent."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

from ..agents import ChecklistAgent, MinimalAgent, PlanAndExecuteAgent, ReActAgent, RoutedAgent
from ..contracts.errors import ConfigError
from ..contracts.text import keep_secret
from ..core import AgentBase, AgentConfig, HelloAgentsLLM
from ..memory import Memory
from ..skills import SkillLoader
from ..stores.opening import StoreSpec
from ..tools import Tool
from .config_file import hint
from .settings import Model, Settings, SubAgent
from .toolbox import Fault, Toolbox, builtin_tools

if TYPE_CHECKING:
    from ..mcp import Connections

_STRATEGIES: dict[str, type[AgentBase]] = {
    "minimal": MinimalAgent,
    "react": ReActAgent,
    "plan": PlanAndExecuteAgent,
    "checklist": ChecklistAgent,
    "routed": RoutedAgent,
}


def with_model(settings: Settings, say: Callable[[str], None]) -> Settings:
    """If the settings name no model: the environment's, or else the embedded one."""
    model = settings.model or os.environ.get("LLM_MODEL_ID")
    if not model and (settings.base_url or os.environ.get("LLM_BASE_URL")):
        raise ConfigError("A base URL is set, but no model; name one with --model or LLM_MODEL_ID.")
    if not model:
        say("No model is configured, so the embedded one is used. Choose another with --model.")
    return replace(settings, model=model or "local:")


def connect(settings: Settings, taken: Iterable[str] = ()) -> "Connections | None":
    if not settings.mcp_servers:
        return None
    from ..mcp import connect_servers

    entries = [_given(server) for server in settings.mcp_servers]
    return connect_servers(entries, folder=settings.folder, taken=taken)


def gather_tools(
    settings: Settings,
    own: Iterable[Any],
    servers: "Connections | None",
    store: object = None,
    memory: Memory | None = None,
) -> Toolbox:
    box = Toolbox()
    box.servers_skipped = bool(settings.mcp_servers) and servers is None
    if isinstance(own, Toolbox):
        box.errors += own.errors
        for tool in own:
            box.add([tool], own.sources.get(tool.name, "Python"))
    else:
        box.add(own, "Python")
    box.add(builtin_tools(settings, store, memory), "built in")
    for server in settings.mcp_servers if servers else ():
        assert servers
        source = f"MCP server {server.name}"
        tools = {tool.spec.name: tool for tool in servers.tools if tool.server == server.name}
        box.add(tools.values(), source)
        if server.name in servers.errors:
            box.errors.append(Fault(server.name, source, servers.errors[server.name]))
        for name in server.route_keywords if tools else ():
            if name not in tools:
                fault = f"route_keywords names {name}, which the {source} does not have."
                box.errors.append(Fault(name, source, f"{fault} {hint(name, tools)}"))
    for name in settings.tool_routes:
        if not _may_exist(name, settings, box):
            fault = f"tool_routes names {name}, which is not loaded. {hint(name, box.sources)}"
            box.errors.append(Fault(name, "config.yaml", fault))
    return box


def _may_exist(name: str, settings: Settings, tools: Toolbox) -> bool:
    unknowable = tools.servers_skipped and name.startswith("mcp_")
    return unknowable or name in tools or any(sub.name == name for sub in settings.sub_agents)


def faults_of_skills(settings: Settings, skills: SkillLoader, tools: Toolbox) -> list[Fault]:
    known = {n for skill in skills for n in skill.tool_names if _may_exist(n, settings, tools)}
    errors = (*skills.errors, *skills.missing_tools(known))
    faults = [Fault(error.name, str(error.path), error.cause) for error in errors]
    for name in settings.skill_keywords:
        if not skills.get_skill(name) and all(error.name != name for error in errors):
            fault = f"skill_keywords names {name}, which is not loaded."
            faults.append(Fault(name, "config.yaml", f"{fault} {hint(name, skills.list_skills())}"))
    return faults


def build_agent(
    settings: Settings,
    tools: Iterable[Tool],
    skills: SkillLoader,
    store: StoreSpec = None,
    memory: Memory | None = None,
) -> AgentBase:
    tools = list(tools)
    limits = {k: v for k, v in _given(settings).items() if k in AgentConfig.__dataclass_fields__}
    turns, options = settings.max_turns, dict[str, Any]()
    if settings.way_of_working == "routed":
        options = {"tool_routes": _routes(settings, tools), "thinking": settings.thinking}
    for model in (settings, *settings.sub_agents):
        keep_secret(model.api_key)
    agent = _STRATEGIES[settings.way_of_working](
        settings.name,
        llm_for(settings),
        system_prompt=settings.system_prompt,
        tools=[*tools, *(_sub_agent(sub, settings, tools) for sub in settings.sub_agents)],
        skills=skills._with_keywords(settings.skill_keywords),
        config=AgentConfig(max_tool_iterations=turns, max_react_steps=turns, **limits),
        store=store,
        **options,
    )
    agent._remembers = memory  # the settings have already chosen among its tools
    return agent


def llm_for(settings: Settings) -> HelloAgentsLLM:
    names = {field.name for field in fields(Model)}
    return HelloAgentsLLM(**{k: v for k, v in _given(settings).items() if k in names})


def _routes(settings: Settings, tools: list[Any]) -> dict[str, Any]:
    """Routes by the names that the tools ended up with."""
    routes = dict(settings.tool_routes)
    for server in settings.mcp_servers:
        for tool in (tool for tool in tools if getattr(tool, "server", None) == server.name):
            if route := server.route_keywords.get(tool.spec.name):
                routes[tool.name] = route
    return {name: asdict(route) for name, route in routes.items()}


def _sub_agent(sub: SubAgent, parent: Settings, tools: list[Tool]) -> Tool:
    """It has its parent's model, limits and rules, except where it says otherwise."""
    given = {k: v for k, v in _given(sub).items() if k not in ("description", "tools")}
    settings = replace(parent, system_prompt=None, sub_agents=()).overridden(given)
    if sub.tools is not None:
        known = [tool.name for tool in tools]
        # Those of a server that is down, or not connected, are simply absent.
        for name in (n for n in sub.tools if n not in known and not n.startswith("mcp_")):
            raise ConfigError(f"The sub-agent {sub.name} cannot have {name}. {hint(name, known)}")
        tools = [tool for tool in tools if tool.name in sub.tools]
    return build_agent(settings, tools, SkillLoader()).as_tool(sub.description)


def _given(record: object) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if value is not None}
