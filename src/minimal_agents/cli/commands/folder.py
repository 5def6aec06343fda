"""Commands that make an agent folder, and list what loads."""

import shlex
from argparse import Namespace

from ...contracts.text import redact
from ...folder import AgentFolder
from ...folder.assembly import faults_of_skills
from ...folder.toolbox import Fault
from ..loading import load, skills_for
from ..output import one_line, print_json, print_text, say
from ..settings import settings_for


def init(arguments: Namespace) -> int:
    files = AgentFolder(arguments.path).create()
    if arguments.json:
        print_json([{"name": str(path)} for path in files])
    say(f"Wrote {len(files)} files. Try it with:")
    say(f'  minimal-agents run "What time is it?" --agent {shlex.quote(arguments.path)}')
    return 0


def tools(arguments: Namespace) -> int:
    settings, _ = settings_for(arguments)
    with load(settings) as parts:
        box = parts.tools
        loaded = [(tool.name, box.sources[tool.name], tool.description) for tool in box]
    loaded += [(sub.name, "sub-agent", sub.description or "") for sub in settings.sub_agents]
    return _list(arguments, loaded, box.errors)


def skills(arguments: Namespace) -> int:
    settings, _ = settings_for(arguments)
    found = skills_for(settings)
    served = any(name.startswith("mcp_") for skill in found for name in skill.tool_names)
    with load(settings, connect=served, skills=found) as parts:
        faults = faults_of_skills(settings, found, parts.tools)
    failed = {fault[:2] for fault in faults}
    loaded = [(skill.name, str(skill.source), skill.description) for skill in found]
    return _list(arguments, [entry for entry in loaded if entry[:2] not in failed], faults)


def _list(arguments: Namespace, loaded: list[tuple[str, str, str]], faults: list[Fault]) -> int:
    rows = [
        {"name": name, "source": source, "description": about} for name, source, about in loaded
    ]
    rows += [fault._asdict() | {"error": redact(fault.error)} for fault in faults]
    if arguments.json:
        print_json(rows)
        return 0
    if not rows:
        say("There are none.")
    for row in rows:
        about = f"FAILED: {row['error']}" if "error" in row else one_line(row["description"], 96)
        print_text(f"{row['name']}  ({row['source']})\n    {about}")
    return 0
