"""The functions that an agent folder's agent.py uses to load and run its agent."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..contracts.errors import ConfigError
from ..contracts.result import RunCancelled, RunFailed, RunWaiting
from ..core import AgentBase
from ..paths import resolved
from ..skills import SkillLoader
from . import assembly
from .config_file import load_settings
from .settings import Settings

if TYPE_CHECKING:
    from ..mcp import Connections

_TEMPLATE = Path(__file__).with_name("template")
_ERRORS = {"failed": RunFailed, "waiting": RunWaiting, "cancelled": RunCancelled}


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

    def scan_tools(self) -> assembly.Toolbox:
        """Import the `TOOLS` of each tools/*.py. Failures are listed in the result's `errors`."""
        return assembly.scan_tools(self.path)

    def scan_skills(self) -> SkillLoader:
        """Load the skills in skills/. Failures are listed in the result's `errors`."""
        return SkillLoader(*self.path.glob("skills"))

    def connect(self) -> "Connections | None":
        """Start the MCP servers, for `build_graph`. None if the config names none."""
        return assembly.connect(self.load_config())


async def build_graph(
    config: Settings, skills: SkillLoader, servers: "Connections | None", tools: Iterable[Any]
) -> AgentBase:
    """Build the agent from what `AgentFolder` loaded. Each load error is logged as a warning."""
    warn = logging.getLogger("minimal_agents").warning
    box = assembly.gather_tools(config, tools, servers)
    for fault in (*box.errors, *assembly.faults_of_skills(config, skills, box)):
        warn(fault.error)
    return assembly.build_agent(assembly.with_model(config, warn), box, skills)


async def run_agent(text: str, graph: AgentBase, session: str | None = None) -> dict[str, Any]:
    """Send `text` to the agent, and return `reply`, `thinking`, `skill`, `status` and `session`.

    Calls with the same `session` are one conversation. A run with no answer raises `RunError`.
    """
    result = await graph.session(session).send(text)
    if result.status in _ERRORS:
        raise _ERRORS[result.status](result)
    kept = ("thinking", "skill", "status", "session")
    return {"reply": result.text, **{name: getattr(result, name) for name in kept}}
