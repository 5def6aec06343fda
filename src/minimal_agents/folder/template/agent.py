"""`python agent.py` chats. `--mcp` connects the servers, and `--test` runs cases.yaml."""

from pathlib import Path

from minimal_agents.cli import folder_main
from minimal_agents.folder import AgentFolder, build_graph, run_agent

__all__ = ["build_graph", "load_config", "run_agent", "scan_skills", "scan_tools"]

folder = AgentFolder(Path(__file__).parent)
load_config, scan_tools, scan_skills = folder.load_config, folder.scan_tools, folder.scan_skills

if __name__ == "__main__":
    raise SystemExit(folder_main(folder.path))
