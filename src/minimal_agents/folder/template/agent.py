"""`python agent.py` chats. `--mcp` connects the servers, and `--test` runs cases.yaml."""

import sys
from pathlib import Path

try:
    from minimal_agents.cli import folder_main
    from minimal_agents.folder import AgentFolder, build_graph, run_agent
except ModuleNotFoundError as error:
    if error.name != "minimal_agents":
        raise
    raise SystemExit(
        "This agent needs the minimal-agents package, which this Python does not have.\n"
        f"In a clone of minimal-agents, run: {sys.executable} -m pip install ."
    ) from None

__all__ = ["build_graph", "load_config", "run_agent", "scan_skills", "scan_tools"]

folder = AgentFolder(Path(__file__).parent)
load_config, scan_tools, scan_skills = folder.load_config, folder.scan_tools, folder.scan_skills

if __name__ == "__main__":
    raise SystemExit(folder_main(folder.path))
