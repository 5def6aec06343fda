"""An agent's tools with where each came from, and those that did not load."""

import contextlib
import os
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..contracts.errors import ConfigError
from ..memory import Memory
from ..memory.tools import tools_for
from ..paths import home
from ..tools import Tool, ToolRegistry, builtin
from ..tools.function import as_tool
from ..yaml_text import read_text
from .config_file import hint
from .settings import Settings

_PACKAGES = {"PIL": "pillow", "bs4": "beautifulsoup4", "cv2": "opencv-python"}
_PACKAGES |= {"dotenv": "python-dotenv", "sklearn": "scikit-learn", "docx": "python-docx"}
_SKILL_FOLDERS = (".agents/skills", ".claude/skills")
_NEEDS = {"query_database": "databases", "fetch_url": "permissions.domains"}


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
    """Import tools/*.py. A file that fails is noted, and the rest load."""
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
    """All of them, or for an agent folder those that its settings name."""
    asked = [builtin.database_tool(*settings.databases)] if settings.databases else []
    asked += [builtin.fetch_tool(settings.domains)] if settings.domains else []
    if settings.folder and not settings.builtin_tools:
        return asked
    root = settings.workspace
    fences: Any = {"hidden": hidden(settings, store), "read_only": list(_own_code(settings))}
    tools = [
        builtin.CalculatorTool(),
        *builtin.file_tools(root, **fences),
        builtin.command_tool(
            root,
            network=settings.network,
            sandbox=settings.sandbox,
            visible=skill_places(settings),
            **fences,
        ),
        builtin.summary_tool(),
        *(tools_for(memory) if memory else ()),
        *asked,
    ]
    known = [tool.name for tool in tools]
    for name in settings.builtin_tools:
        if name not in (*known, "remember", "recall"):
            fix = f"Set {_NEEDS[name]} too." if name in _NEEDS else hint(name, known)
            raise ConfigError(f"builtin_tools in config.yaml cannot have {name}. {fix}")
    wanted = settings.builtin_tools or known
    return [tool for tool in tools if tool.name in wanted or tool in asked]


def skill_places(settings: Settings) -> list[Path]:
    """The agent folder's skills win over the workspace's, and those over the user's."""
    places = [settings.folder / "skills"] if settings.folder else []
    places += [root / name for root in (settings.workspace, Path.home()) for name in _SKILL_FOLDERS]
    return list(filter(os.path.isdir, places))


def hidden(settings: Settings, store: object) -> list[str | Path]:
    """What no tool may see, even when it lies inside the workspace."""
    log = getattr(store, "path", None)
    files = [Path(f"{log}{end}") for end in ("", "-wal", "-shm", "-writers")] if log else []
    keys = [model.api_key for model in (settings, *settings.sub_agents)]
    if settings.folder and (any(keys) or any(s.env or s.headers for s in settings.mcp_servers)):
        files.append(settings.folder / "config.yaml")
    return [*settings.hide, home(), *files]


def _own_code(settings: Settings) -> Iterator[Path]:
    """What the agent would run or obey at its next start, so must not change."""
    if not (folder := settings.folder):
        return
    if not settings.workspace.resolve().is_relative_to(folder):
        yield folder
    for name in ("config.yaml", "cases.yaml", "tools", "skills", "__pycache__"):
        yield folder / name
    for pattern in ("*.py", "tools/*", "skills/*"):  # any of them may be a link to elsewhere
        yield from folder.glob(pattern)
    for server in settings.mcp_servers:
        for word in filter(None, (server.command, *server.args)):
            path = Path(folder, server.cwd or "", word)
            with contextlib.suppress(OSError, ValueError):  # most words are not paths
                if path.is_file() or path.suffix in (".py", ".js", ".mjs", ".ts", ".sh"):
                    yield path
