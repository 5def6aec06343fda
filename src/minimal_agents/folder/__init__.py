"""An agent that is just a folder: config.yaml, tools/ and skills/."""

from .assembly import AgentFolder, build_graph, run_agent

__all__ = ["AgentFolder", "build_graph", "run_agent"]
