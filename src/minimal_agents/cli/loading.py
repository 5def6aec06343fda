"""Loads the command's agent: its tools, MCP servers, skills, memory, AGENTS.md and tracing."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from ..contracts.store import Store
from ..contracts.text import redact
from ..core import AgentBase
from ..core.rule_check import rule_problems
from ..folder import assembly
from ..folder.assembly import Toolbox, scan_tools, skill_places
from ..folder.settings import Settings, layered
from ..memory import Memory
from ..permission.always import project_rules
from ..skills import SkillLoader
from ..stores.opening import open_store
from .defaults import user_defaults
from .instructions import instructions
from .output import say
from .settings import memory_at

if TYPE_CHECKING:
    from ..mcp import Connections

_OTEL_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


@dataclass(frozen=True)
class Parts:
    """The parts that are slow to load. Agents with other settings or stores can share them."""

    settings: Settings
    store: Store
    own: Toolbox
    servers: "Connections | None"
    skills: SkillLoader

    @cached_property
    def memory(self) -> Memory | None:
        return memory_at(self.settings.workspace, self.store) if self.settings.memory else None

    @cached_property
    def tools(self) -> Toolbox:
        parts = self.own, self.servers, self.store, self.memory, self._instructions
        return assembly.gather_tools(self.settings, *parts)

    @cached_property
    def _instructions(self) -> list[str]:
        return instructions(self.settings, self.store)

    def print_warnings(self) -> None:
        settings, tools = self.settings, self.tools
        unfit = assembly.unfit_skills(settings, self.skills, tools)
        faults = assembly.faults_of_skills(settings, self.skills, tools)
        for fault in (*tools.errors, *(fault for fault in faults if fault.name not in unfit)):
            say(f"Warning: {redact(fault.error)}")
        writes = "write_file" in tools or "run_command" in tools
        if settings.mode == "auto" and writes and settings.workspace.resolve() == settings.folder:
            say(
                "Warning: the workspace is the agent's own folder, where it can add a module that "
                "runs at the next start, outside the sandbox. Work in another folder."
            )

    def agent(self) -> AgentBase:
        settings = self.settings
        if sections := self._instructions:
            prompt = "\n\n".join((assembly.prompt_of(settings), *sections))
            settings = replace(settings, system_prompt=prompt)
        agent = assembly.build_agent(settings, self.tools, self.skills, self.store, self.memory)
        # The user's and the project's rules are for all agents, and this may have fewer tools.
        shared = {"allow": project_rules(settings.workspace)}
        if settings.folder or settings.menu != "full":
            shared = layered(user_defaults(settings.folder, {}), shared)
        quiet = [
            f"The rule {k} {r} can" for k in ("allow", "ask", "deny") for r in shared.get(k, ())
        ]
        for problem in rule_problems(agent):
            warnings.filterwarnings("ignore", re.escape(problem))  # the library would repeat it
            if not problem.startswith(tuple(quiet)):
                _warn_once(problem)
        return agent

    def start(self) -> AgentBase:
        """Print the warnings, and build an agent that sends spans if tracing is set up."""
        self.print_warnings()
        agent = self.agent()
        if provider := _tracer_provider():
            from ..telemetry import instrument

            instrument(agent, provider)
        return agent


@cache
def _warn_once(problem: str) -> None:
    say(f"Warning: {redact(problem)}")


@contextlib.contextmanager
def load(
    settings: Settings,
    store: Store | None = None,
    connect: bool = True,
    skills: SkillLoader | None = None,
) -> Iterator[Parts]:
    """Load an agent's parts. The MCP servers stay connected until the block ends."""
    own = scan_tools(settings.folder) if settings.folder else Toolbox()
    servers = assembly.connect(settings, own.sources) if connect else None
    with servers or contextlib.nullcontext():
        skills = skills or SkillLoader(*skill_places(settings))
        yield Parts(settings, open_store(store), own, servers, skills)


@contextlib.contextmanager
def open_agent(settings: Settings, store: Store, connect: bool = True) -> Iterator[AgentBase]:
    with load(settings, store, connect) as parts:
        yield parts.start()


@cache
def _tracer_provider() -> Any:
    """Export spans to where the standard OpenTelemetry variables say. None if they are unset."""
    if not any(map(os.getenv, _OTEL_ENDPOINTS)) or os.getenv("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        say('Warning: no spans are sent. They need: pip install "minimal-agents[otel]"')
        return None
    service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "minimal-agents")}
    provider = TracerProvider(resource=Resource.create(service))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
