"""What the command gives an agent: tools, servers, skills and the workspace's instructions."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ..contracts.errors import ConfigError
from ..contracts.observation import ToolError
from ..contracts.redaction import redact
from ..contracts.store import Store
from ..core import AgentBase
from ..core.agent_base import DEFAULT_SYSTEM_PROMPT
from ..folder import assembly
from ..folder.settings import Settings
from ..folder.toolbox import Toolbox, hidden, scan_tools, skill_places
from ..skills import SkillLoader
from ..tools.builtin.workspace import Workspace
from ..yaml_text import read_text
from .output import say

_MAX_INSTRUCTIONS = 32_000  # characters


@contextlib.contextmanager
def open_agent(settings: Settings, store: Store, connect: bool = True) -> Iterator[AgentBase]:
    """The agent, whose servers last as long as the block. What did not load is said."""
    with open_tools(settings, store, connect) as tools:
        skills = skills_for(settings)
        for fault in (*tools.errors, *assembly.faults_of_skills(settings, skills, tools)):
            say(f"Warning: {redact(fault.error)}")
        if settings.mode == "auto" and _can_add_modules(settings, tools):
            say(
                "Warning: the workspace is the agent's own folder, where it can add a module that "
                "runs at the next start, outside the sandbox. Work in another folder."
            )
        if notes := _instructions(settings, store):
            prompt = settings.system_prompt or DEFAULT_SYSTEM_PROMPT
            settings = replace(settings, system_prompt=f"{prompt}\n\nFrom AGENTS.md:\n{notes}")
        yield assembly.build_agent(settings, tools, skills, store)


@contextlib.contextmanager
def open_tools(
    settings: Settings, store: Store | None = None, connect: bool = True
) -> Iterator[Toolbox]:
    own = scan_tools(settings.folder) if settings.folder else Toolbox()
    servers = assembly.connect(settings, own.sources) if connect else None
    with servers or contextlib.nullcontext():
        yield assembly.gather_tools(settings, own, servers, store)


def skills_for(settings: Settings) -> SkillLoader:
    return SkillLoader(*skill_places(settings))


def _can_add_modules(settings: Settings, tools: Toolbox) -> bool:
    writes = "write_file" in tools or "run_command" in tools
    return writes and settings.workspace.resolve() == settings.folder


def _instructions(settings: Settings, store: Store) -> str:
    if not (settings.workspace / "AGENTS.md").exists():
        return ""
    try:  # a link must not lead to what the tools may not see
        text = read_text(
            Workspace(settings.workspace, hidden(settings, store)).resolve("AGENTS.md")
        )
    except (ConfigError, ToolError) as error:
        say(f"Warning: AGENTS.md is left out. {error}")
        return ""
    if len(text) > _MAX_INSTRUCTIONS:
        say(f"Warning: only the first {_MAX_INSTRUCTIONS:,} characters of AGENTS.md are used.")
    return text[:_MAX_INSTRUCTIONS].strip()
