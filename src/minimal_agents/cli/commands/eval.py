"""The `eval` command."""

import json
import sys
import time
from argparse import Namespace
from dataclasses import replace

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ...contracts.errors import ConfigError
from ...core import AgentBase
from ...evals.cases import Case, CaseFile, examples_of, named
from ...evals.report import Report, Trial, read_baseline
from ...evals.trials import TrialRunner, WorkspaceCopier
from ...folder import assembly
from ...folder.session_tools import AskingFetch
from ...folder.settings import Settings
from ...paths import resolved
from ...stores.opening import open_store
from ...threads import block_on
from ..loading import Parts, load
from ..output import print_result, say
from ..settings import settings_for, with_menu

_JOBS = 4
_TOOLS_OF_REACT = ("Thought", "Finish")


def run(arguments: Namespace) -> int:
    path = resolved(arguments.file)
    file = CaseFile(path)
    baseline = read_baseline(resolved(arguments.baseline)) if arguments.baseline else {}
    for target in map(resolved, filter(None, (arguments.save, arguments.junit))):
        if target == path or target.is_dir() or not target.parent.is_dir():
            raise ConfigError(f"The report cannot be written to {target}. Name another file.")
    if arguments.save and arguments.junit and resolved(arguments.save) == resolved(arguments.junit):
        raise ConfigError("--save and --junit name the same file. Give each its own.")
    if arguments.folder is None and path.with_name("config.yaml").exists():
        say(f"This tests the default agent. For that folder's, add --agent {path.parent}")
    settings, _ = with_menu(assembly.with_model(settings_for(arguments)[0], say))
    if settings.add_dirs:
        raise ConfigError("Cases work on copies, and an added folder is not copied. Leave it out.")
    with load(settings, connect=arguments.mcp) as parts:
        parts.print_warnings()
        subs = [sub.name for sub in settings.sub_agents]
        tools = [*parts.tools.sources, *subs, *(n for s in parts.skills for n in s.tool_names)]
        ways = settings.way_of_working, *(sub.strategy for sub in settings.sub_agents)
        tools += _TOOLS_OF_REACT if "react" in ways else ()
        if parts.tools.servers_skipped:  # their names cannot be checked
            tools += [name for case in file.cases for name in _tools_of_servers(case, parts)]
        if unknown := list(file.unknown_names(tools, parts.skills.list_skills())):
            raise ConfigError("\n".join(unknown))
        examples = examples_of(parts.skills) if arguments.examples else ()
        if not (cases := list(named([*file.cases, *examples]))):
            raise ConfigError(f"{path} has no cases. Add one, as in `- input: hello`.")
        skipped = {case.name: why for case in cases if (why := _why_skipped(case, parts))}
        began = time.monotonic()
        trials = _try([case for case in cases if case.name not in skipped], parts, arguments)
    report = Report(trials, baseline, time.monotonic() - began, skipped)
    print_result(arguments, report.to_dict(), "\n".join(report.lines()))
    if arguments.save:
        text = json.dumps(report.to_dict(), ensure_ascii=False, indent=1)
        resolved(arguments.save).write_text(text + "\n", "utf-8", "replace")
    if arguments.junit:
        resolved(arguments.junit).write_text(report.to_junit(path.stem), "utf-8")
    return 1 if report.failed else 0


def _tools_of_servers(case: Case, parts: Parts) -> list[str]:
    """Name the MCP tools that a case or its skill refers to, and that are not loaded."""
    skill = parts.skills.get_skill(case.skill) if case.skill else None
    names = [*case.tools, *case.not_tools, *case.arguments, *case.refuse]
    names += skill.tool_names if skill else ()
    return [name for name in names if name.startswith("mcp_") and name not in parts.tools]


def _why_skipped(case: Case, parts: Parts) -> str:
    """Say why a case cannot run while the MCP servers are not connected, if it cannot."""
    if not parts.tools.servers_skipped:
        return ""
    needed = [name for name in _tools_of_servers(case, parts) if name not in case.refuse]
    said = "\n".join(case.input).casefold()
    for server in parts.settings.mcp_servers:
        routes = server.route_keywords.items()
        needed += [name for name, to in routes if any(k.casefold() in said for k in to.keywords)]
    return f"It needs the MCP tool {needed[0]}. Add --mcp to run it." if needed else ""


def _out_of_bounds(parts: Parts) -> list[str]:
    """Return deny rules for the calls that reach outside. A case's `approve` is no person's yes."""
    settings, rules = parts.settings, list[str]()
    if settings.menu == "full" and settings.sandbox and "job" in parts.tools:
        rules.append("run_command:full" if settings.network else "run_command:network")
    if isinstance(parts.tools.get_tool("fetch_url"), AskingFetch):
        rules.append("fetch_url")
    return rules


def _try(cases: list[Case], parts: Parts, arguments: Namespace) -> dict[str, list[Trial]]:
    settings = parts.settings.overridden({"deny": _out_of_bounds(parts)})

    def build(own: Settings) -> AgentBase:
        return replace(parts, settings=own, store=open_store(None)).agent()

    sees_files = settings.builtin_tools or not settings.folder
    copied = sees_files or any(case.files or case.command for case in cases)
    copier = WorkspaceCopier(settings) if copied else None
    jobs = arguments.jobs or (1 if (settings.model or "").startswith("local:") else _JOBS)
    trials: dict[str, list[Trial]] = {case.name: [] for case in cases}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    quiet = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet) as bar:
        runs = [case for case in cases for _ in range(arguments.repeat)]
        counter = bar.add_task("Cases", total=len(runs))

        def count(case: Case, trial: Trial) -> None:
            trials[case.name].append(trial)
            bar.advance(counter)

        block_on(TrialRunner(settings, build, copier).run(runs, jobs, count))
    return trials
