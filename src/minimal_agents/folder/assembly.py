"""Loads an agent folder and builds its agent, recording each tool's source and each failure."""

import contextlib
import copy
import logging
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..agents import ChecklistAgent, MinimalAgent, PlanAndExecuteAgent, ReActAgent, RoutedAgent
from ..contracts.errors import ConfigError
from ..contracts.result import RunCancelled, RunFailed, RunWaiting
from ..contracts.text import keep_secret
from ..core import AgentBase, AgentConfig, HelloAgentsLLM
from ..core.agent_base import DEFAULT_SYSTEM_PROMPT, recall_from
from ..mcp.config import fill_paths
from ..memory import Memory, tools_for
from ..paths import home, resolved
from ..skills import SkillLoader
from ..skills.loader import with_keywords, without_offering
from ..skills.toolset import runs_commands
from ..stores.opening import StoreSpec
from ..tools import Tool, ToolRegistry, builtin
from ..tools.builtin.files.menu import file_and_data_tools
from ..tools.builtin.shell.command import command_tools, describe_sandbox
from ..tools.function import as_tool
from ..yaml_text import read_text
from .briefing import HOW_TO_WORK, briefed
from .menu import menu_for
from .session_tools import AskingFetch, AskUser, todo_tool
from .settings import Model, Settings, SubAgent, hint, load_settings

if TYPE_CHECKING:
    from ..mcp import Connections

_TEMPLATE = Path(__file__).with_name("template")
_ERRORS = {"failed": RunFailed, "waiting": RunWaiting, "cancelled": RunCancelled}
_PACKAGES = {"PIL": "pillow", "bs4": "beautifulsoup4", "cv2": "opencv-python"}
_PACKAGES |= {"dotenv": "python-dotenv", "sklearn": "scikit-learn", "docx": "python-docx"}
_SKILL_FOLDERS = (".agents/skills", ".claude/skills")
_NEEDS = {"query_database": "databases", "save_query": "menu: full", "job": "menu: full"}
_FULL_MENU_ONLY = ("ask_user", "todo", "delegate", "fetch_url")  # unless the settings name them
_NOT_DELEGATED = ("ask_user", "todo", "generate_summary", "job")
_DELEGATE = (
    "Hand a question to a sub-agent that can read and search, and can change nothing. It starts "
    "with an empty context and returns only its findings, so use it for a wide search whose "
    "details you do not need. Several calls in one reply run side by side."
)
_DELEGATE_PROMPT = (
    "You investigate one question for another agent, which sees only your final answer. You can "
    "read, and can change nothing. Answer with what you found, the paths and lines that show it, "
    "and what you could not check."
)
_STRATEGIES: dict[str, type[AgentBase]] = {
    "minimal": MinimalAgent,
    "react": ReActAgent,
    "plan": PlanAndExecuteAgent,
    "checklist": ChecklistAgent,
    "routed": RoutedAgent,
}


class AgentFolder:
    """The agent folder at `path`, with its config.yaml, tools/ and skills/."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = resolved(path)

    def create(self) -> list[Path]:
        """Write a working agent here, and return its files. Nothing is ever overwritten."""
        names = [path.relative_to(_TEMPLATE) for path in sorted(_TEMPLATE.rglob("*.*"))]
        names = [name for name in names if "__pycache__" not in name.parts]
        if self.path.is_file():
            raise ConfigError(f"{self.path} is a file. Name a new or empty folder.")
        if taken := [name.as_posix() for name in names if os.path.lexists(self.path / name)]:
            raise ConfigError(f"{self.path} already has {', '.join(taken)}. Name another folder.")
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self.path / name, "xb") as file:
                file.write((_TEMPLATE / name).read_bytes())
        return [self.path / name for name in names]

    def load_config(self) -> Settings:
        """Read config.yaml. A mistake raises `ConfigError` with its line and a fix."""
        return load_settings(self.path)

    def scan_tools(self) -> "Toolbox":
        """Import the `TOOLS` of each tools/*.py. Failures are listed in the result's `errors`."""
        return scan_tools(self.path)

    def scan_skills(self) -> SkillLoader:
        """Load the skills in skills/. Failures are listed in the result's `errors`."""
        return SkillLoader(*self.path.glob("skills"))

    def connect(self) -> "Connections | None":
        """Start the MCP servers, for `build_graph`. None if the config names none."""
        return connect(self.load_config())


async def build_graph(
    config: Settings, skills: SkillLoader, servers: "Connections | None", tools: Iterable[Any]
) -> AgentBase:
    """Build the agent from what `AgentFolder` loaded. Each load error is logged as a warning."""
    warn = logging.getLogger("minimal_agents").warning
    config = with_model(config, warn)
    config = replace(config, menu=menu_for(config))
    box = gather_tools(config, tools, servers)
    for fault in (*box.errors, *faults_of_skills(config, skills, box)):
        warn(fault.error)
    return build_agent(config, box, skills)


async def run_agent(text: str, graph: AgentBase, session: str | None = None) -> dict[str, Any]:
    """Send `text` to the agent, and return `reply`, `thinking`, `skill`, `status` and `session`.

    Calls with the same `session` are one conversation. A run with no answer raises `RunError`.
    """
    result = await graph.session(session).send(text)
    if result.status in _ERRORS:
        raise _ERRORS[result.status](result)
    kept = ("thinking", "skill", "status", "session")
    return {"reply": result.text, **{name: getattr(result, name) for name in kept}}


class Fault(NamedTuple):
    name: str
    source: str
    error: str


class Toolbox(ToolRegistry):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, str] = {}
        self.errors: list[Fault] = []
        self.servers_skipped = False  # so a name that starts with mcp_ cannot be checked

    def add(self, tools: Iterable[Any], source: str) -> None:
        for given in tools:
            try:
                tool = as_tool(given)
            except ConfigError as error:
                name = getattr(given, "__name__", type(given).__name__)
                self.errors.append(Fault(name, source, f"{source}: {error}"))
                continue
            if tool.name not in self:
                self.sources[self.register_tool(tool).name] = source
            elif self.get_tool(tool.name) is not tool:
                both = f"Both {self.sources[tool.name]} and {source} have a tool {tool.name}."
                self.errors.append(Fault(tool.name, source, f"{both} Rename the second."))


def scan_tools(folder: Path) -> Toolbox:
    """Import tools/*.py. A file that fails is listed in `errors`, and the others still load."""
    # Each folder gets a package of its own, in which relative imports work.
    package = ModuleType(f"agent_tools_{zlib.crc32(bytes(folder)):x}")
    package.__path__ = [str(folder / "tools")]
    for stale in [name for name in list(sys.modules) if name.startswith(f"{package.__name__}.")]:
        del sys.modules[stale]
    sys.modules[package.__name__] = package
    sys.path += [str(p) for p in (folder, folder / "tools") if str(p) not in sys.path]
    box = Toolbox()
    for path in sorted((folder / "tools").glob("[!_.]*.py")):
        try:
            tools = getattr(_import(path, package.__name__), "TOOLS", None)
        except (Exception, SystemExit) as error:
            box.errors.append(Fault(path.stem, str(path), _explain(error, path)))
            continue
        if isinstance(tools, list | tuple):
            box.add(tools, str(path))
        else:
            fix = "End it with TOOLS = [your_function], or start its name with _."
            box.errors.append(Fault(path.stem, str(path), f"{path} has no TOOLS list. {fix}"))
    return box


def _import(path: Path, package: str) -> ModuleType:
    """Python's own loader would refuse a file saved as GBK."""
    if (name := f"{package}.{path.stem}") in sys.modules:  # an earlier file imported it
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    sys.modules[name] = module
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the answer
            exec(compile(read_text(path), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]  # or a later file would import half of it
        raise
    return module


def _explain(error: BaseException, path: Path) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    line = lines[-1] if lines else getattr(error, "lineno", 1)
    text = f"{path}, line {line}: {type(error).__name__}: {error}"
    top = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if top and top not in sys.modules:
        package = _PACKAGES.get(top, top.replace("_", "-"))
        text += f". Install it with: {sys.executable} -m pip install {package}"
    return text


def builtin_tools(settings: Settings, store: object, memory: Memory | None) -> list[Tool]:
    """Return the menu's built-in tools, or those that the settings name."""
    fetch = builtin.fetch_tool(settings.domains) if settings.domains else AskingFetch()
    if settings.folder and not settings.builtin_tools:
        tools = [builtin.database_tool(*settings.databases)] if settings.databases else []
        return [*tools, fetch] if settings.domains else tools
    root, full = settings.workspace, settings.menu == "full"
    limits: Any = {"hidden": hidden(settings, store), "read_only": list(_own_code(settings))}
    boxed: Any = {"network": settings.network, "sandbox": settings.sandbox, **limits}
    boxed["visible"] = skill_places(settings)
    if full or settings.add_dirs:
        commands = command_tools(root, extra=settings.add_dirs, **boxed)
    else:
        commands = [builtin.command_tool(root, **boxed)]
    files = file_and_data_tools(
        root, full=full, databases=settings.databases, extra=settings.add_dirs, **limits
    )
    tools = [
        builtin.CalculatorTool(),
        *(tool for tool in files if tool.name != "query_database"),
        *commands,
        builtin.summary_tool(),
        *(tools_for(memory) if memory else ()),
        *(tool for tool in files if tool.name == "query_database"),  # replays need this order
        fetch,
        AskUser(),
        todo_tool(),
    ]
    known = [*(tool.name for tool in tools), "delegate"]
    for name in settings.builtin_tools:
        if name not in (*known, "remember", "recall"):
            fix = f"Set {_NEEDS[name]} too." if name in _NEEDS else hint(name, known)
            raise ConfigError(f"builtin_tools in config.yaml cannot have {name}. {fix}")
    for tool in tools if full else ():
        tool.examples = ()  # they teach a small model the form of a call, and mislead a capable one
    return [tool for tool in tools if _is_offered(tool.name, settings)]


def _is_offered(name: str, settings: Settings) -> bool:
    if {"query_database": settings.databases, "fetch_url": settings.domains}.get(name):
        return True
    if settings.builtin_tools or settings.folder:
        named = settings.builtin_tools
        return name in named or (name == "job" and "run_command" in named)
    return settings.menu == "full" or name not in _FULL_MENU_ONLY


def _describe_limits(tools: Iterable[Tool]) -> str:
    """Say what the built-in `run_command` can reach, if the agent has it."""
    commands = (tool for tool in tools if hasattr(tool, "describe_sandbox"))
    return "".join(f"- {describe_sandbox(tool)}" for tool in commands)


def _delegate(settings: Settings, tools: Iterable[Tool], instructions: Iterable[str]) -> Tool:
    """Build the read-only sub-agent. The rules and budgets of its parent bind it too."""
    own: Any = {"name": "delegate", "strategy": "minimal", "mode": "read-only", "sub_agents": ()}
    prompt = "\n\n".join((_DELEGATE_PROMPT, *instructions))
    settings = replace(settings, system_prompt=prompt, skill_keywords={}, **own)
    readers = [tool for tool in tools if tool.name not in _NOT_DELEGATED]
    return build_agent(settings, readers, SkillLoader()).as_tool(_DELEGATE)


def skill_places(settings: Settings) -> list[Path]:
    """The agent folder's skills win over the workspace's, and those over the user's."""
    places = [settings.folder / "skills"] if settings.folder else []
    places += [root / name for root in (settings.workspace, Path.home()) for name in _SKILL_FOLDERS]
    return list(filter(os.path.isdir, places))


def hidden(settings: Settings, store: object) -> list[str | Path]:
    """Return the paths and patterns that are hidden from tools, even inside the workspace."""
    log = getattr(store, "path", None)
    files = [Path(f"{log}{end}") for end in ("", "-wal", "-shm", "-writers")] if log else []
    keys = [model.api_key for model in (settings, *settings.sub_agents)]
    if settings.folder and (any(keys) or any(s.env or s.headers for s in settings.mcp_servers)):
        files.append(settings.folder / "config.yaml")
    return [*settings.hide, home(), *files]


def _own_code(settings: Settings) -> Iterator[Path]:
    """Yield the agent's own code and configuration, which its tools must not change."""
    folder = settings.folder or home()  # without an agent folder, the servers are the user's own
    if settings.folder:
        if not settings.workspace.resolve().is_relative_to(folder):
            yield folder
        for name in ("config.yaml", ".env", "cases.yaml", "tools", "skills", "__pycache__"):
            yield folder / name
        for pattern in ("*.py", "tools/*", "skills/*"):  # any of them may be a link to elsewhere
            yield from folder.glob(pattern)
    for server in settings.mcp_servers:
        for word in filter(None, (server.command, *server.args)):
            parts = (fill_paths(part, folder) for part in (server.cwd or "", word))
            path = Path(folder, *parts)
            with contextlib.suppress(OSError, ValueError):  # most words are not paths
                if path.is_file() or path.suffix in (".py", ".js", ".mjs", ".ts", ".sh"):
                    yield path


def with_model(settings: Settings, say: Callable[[str], None]) -> Settings:
    """Fill in a missing model from LLM_MODEL_ID, or else with the embedded model."""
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
    return connect_servers(entries, folder=settings.folder or home(), taken=taken)


def gather_tools(
    settings: Settings,
    own: Iterable[Any],
    servers: "Connections | None",
    store: object = None,
    memory: Memory | None = None,
    instructions: Iterable[str] = (),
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
    if settings.code:
        box.add([builtin.code_tool()], "built in")
    if _is_offered("delegate", settings):
        box.add([_delegate(settings, box, instructions)], "built in")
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


def unfit_skills(settings: Settings, skills: SkillLoader, tools: Iterable[Tool]) -> dict[str, str]:
    """Name the user's own skills for which this agent lacks a tool, each with that tool."""
    places = [Path.home() / name for name in _SKILL_FOLDERS]
    names = {tool.name for tool in tools} | {sub.name for sub in settings.sub_agents}
    unfit = {}
    for skill in skills:
        if skill.source and any(map(skill.source.is_relative_to, places)):
            parts = skills.resolve(skill.name)
            needed = [name for part in parts for name in part.tool_names]
            if "run_command" not in names and any(map(runs_commands, parts)):
                needed.append("run_command")
            if missing := [name for name in needed if name not in names]:
                unfit[skill.name] = missing[0]
    return unfit


def prompt_of(settings: Settings) -> str:
    if settings.system_prompt is not None:
        return settings.system_prompt
    return HOW_TO_WORK if settings.menu == "full" else DEFAULT_SYSTEM_PROMPT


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
    skills = without_offering(skills, unfit_skills(settings, skills, tools))
    kind = _STRATEGIES[settings.way_of_working]
    if settings.menu == "full":
        kind = briefed(kind, settings.workspace, lambda: _describe_limits(tools))
    agent = kind(
        settings.name,
        llm_for(settings),
        system_prompt=prompt_of(settings) if settings.menu == "full" else settings.system_prompt,
        tools=[*tools, *(_sub_agent(sub, settings, tools) for sub in settings.sub_agents)],
        skills=with_keywords(skills, settings.skill_keywords),
        config=AgentConfig(max_tool_iterations=turns, max_react_steps=turns, **limits),
        store=store,
        **options,
    )
    recall_from(agent, memory)  # the settings have already chosen among its tools
    return agent


def llm_for(settings: Settings) -> HelloAgentsLLM:
    names = {field.name for field in fields(Model)}
    return HelloAgentsLLM(**{k: v for k, v in _given(settings).items() if k in names})


def _routes(settings: Settings, tools: list[Any]) -> dict[str, Any]:
    """Key the routes by each tool's registered name, which for MCP tools has a prefix."""
    routes = dict(settings.tool_routes)
    for server in settings.mcp_servers:
        for tool in (tool for tool in tools if getattr(tool, "server", None) == server.name):
            if route := server.route_keywords.get(tool.spec.name):
                routes[tool.name] = route
    return {name: asdict(route) for name, route in routes.items()}


def _sub_agent(sub: SubAgent, parent: Settings, tools: list[Tool]) -> Tool:
    """Build a sub-agent. It inherits the model, limits and rules that it does not set."""
    given = {k: v for k, v in _given(sub).items() if k not in ("description", "tools")}
    settings = replace(parent, system_prompt=None, sub_agents=()).overridden(given)
    if sub.tools is not None:
        known = [tool.name for tool in tools]
        # The tools of an MCP server that is not connected are left out without an error.
        for name in (n for n in sub.tools if n not in known and not n.startswith("mcp_")):
            raise ConfigError(f"The sub-agent {sub.name} cannot have {name}. {hint(name, known)}")
        # An MCP tool is copied, so that the tools that its server adds later do not follow it.
        named = (tool for tool in tools if tool.name in sub.tools)
        tools = [copy.copy(tool) if tool.zone == "mcp" else tool for tool in named]
    return build_agent(settings, tools, SkillLoader()).as_tool(sub.description)


def _given(record: object) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if value is not None}
