"""The `init`, `tools` and `skills` commands: make an agent folder, and list what loads."""

import shlex
from argparse import Namespace

from ...contracts.text import redact
from ...folder import AgentFolder
from ...folder.assembly import Fault, faults_of_skills, skill_places, unfit_skills
from ...skills import SkillLoader
from ..loading import load
from ..output import one_line, print_result, say
from ..settings import settings_for, with_menu


def init(arguments: Namespace) -> None:
    files = AgentFolder(arguments.path).create()
    print_result(arguments, [{"name": str(path)} for path in files], "")
    say(f"Wrote {len(files)} files. Try it with:")
    say(f'  minimal-agents run "What time is it?" --agent {shlex.quote(arguments.path)}')


def tools(arguments: Namespace) -> None:
    settings, _ = with_menu(settings_for(arguments)[0])
    with load(settings) as parts:
        box = parts.tools
        loaded = [(tool.name, box.sources.get(tool.name, "MCP"), tool.description) for tool in box]
    loaded += [(sub.name, "sub-agent", sub.description or "") for sub in settings.sub_agents]
    _list(arguments, loaded, box.errors)
    if settings.menu == "short" and not (settings.folder or arguments.json):
        say("This is the short menu, for a small model. --menu full lists the other.")


def skills(arguments: Namespace) -> None:
    settings, _ = with_menu(settings_for(arguments)[0])
    found = SkillLoader(*skill_places(settings))
    served = any(name.startswith("mcp_") for skill in found for name in skill.tool_names)
    with load(settings, connect=served, skills=found) as parts:
        faults = faults_of_skills(settings, found, parts.tools)
        unfit = unfit_skills(settings, found, parts.tools)
    faults = [fault for fault in faults if fault.name not in unfit]
    for skill in (skill for skill in found if skill.name in unfit):
        why = f"It is not offered, as this agent lacks the tool {unfit[skill.name]}."
        faults.append(Fault(skill.name, str(skill.source), why))
    failed = {fault[:2] for fault in faults}
    loaded = [(skill.name, str(skill.source), skill.description) for skill in found]
    _list(arguments, [entry for entry in loaded if entry[:2] not in failed], faults)


def _list(arguments: Namespace, loaded: list[tuple[str, str, str]], faults: list[Fault]) -> None:
    rows = [dict(zip(("name", "source", "description"), entry, strict=True)) for entry in loaded]
    rows += [fault._asdict() | {"error": redact(fault.error)} for fault in faults]
    lines = []
    for row in rows:
        about = f"FAILED: {row['error']}" if "error" in row else one_line(row["description"], 96)
        lines.append(f"{row['name']}  ({row['source']})\n    {about}")
    print_result(arguments, rows, "\n".join(lines))
    if not (rows or arguments.json):
        say("There are none.")
