"""Runs and checks cases. A trial is one run of a case, with its own workspace copy and store."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import regex

from ..contracts import events as ev
from ..contracts.errors import AgentError, ConfigError
from ..contracts.messages import Usage
from ..contracts.result import Result
from ..contracts.text import as_text, redact
from ..contracts.tools import ToolError
from ..core import AgentBase, Session
from ..folder.assembly import hidden
from ..folder.settings import Settings
from ..log import views
from ..threads import in_thread
from ..tools import builtin
from ..tools.builtin.files import disk
from ..tools.builtin.files.disk import contents, holds_key
from ..tools.builtin.files.workspace import Workspace
from ..tools.direct import DirectContext
from .cases import Case, FileChecks, TextChecks, skills_in
from .report import Trial

MAX_ENTRIES, MAX_MEGABYTES = 20_000, 200
_COMMAND_SECONDS = 600
_REGEX_SECONDS = 2


class WorkspaceCopier:
    """Copies a workspace for each trial, with only the files that a file tool would list."""

    def __init__(self, settings: Settings) -> None:
        workspace = Workspace(settings.workspace, hidden(settings, None))
        self._root, size = workspace.root, 0
        self._names: list[str] = []
        for name in workspace.walk(self._root):
            path = self._root / name
            plain = path.is_file() and not path.is_symlink()
            size += path.stat().st_size if plain else 0
            if len(self._names) >= MAX_ENTRIES or size > MAX_MEGABYTES * 2**20:
                raise ConfigError(
                    f"Each case gets a copy of {self._root}, which holds more than {MAX_ENTRIES:,} "
                    f"files or {MAX_MEGABYTES} MB. Name a smaller --workspace, or --hide some."
                )
            if not plain or (os.access(path, os.R_OK) and not holds_key(contents(path))):
                self._names.append(name)

    def copy_to(self, root: Path) -> None:
        for name in self._names:
            source, copy = self._root / name, root / name
            if source.is_symlink():  # made relative, or it could lead back to the copier
                target = os.path.relpath(os.path.realpath(source), source.parent)
                copy.symlink_to(target, source.is_dir())
            elif source.is_dir():
                copy.mkdir()
            elif source.is_file():
                shutil.copy2(source, copy)


@dataclass(frozen=True)
class TrialRunner:
    settings: Settings
    build: Callable[[Settings], AgentBase]  # each agent with a new store
    copier: WorkspaceCopier | None  # None if neither tools nor checks use the workspace

    async def run(
        self, cases: Sequence[Case], jobs: int, on_trial: Callable[[Case, Trial], None]
    ) -> None:
        waiting = iter(cases)

        async def work() -> None:
            for case in waiting:
                on_trial(case, await self._try(case))

        await asyncio.gather(*(work() for _ in cases[:jobs]))

    async def _try(self, case: Case) -> Trial:
        trial = Trial()
        with tempfile.TemporaryDirectory(prefix="case-", ignore_cleanup_errors=True) as folder:
            try:
                await self._run_and_check(trial, case, Path(folder).resolve())
            except (AgentError, OSError) as error:
                trial.faults.append(f"The case could not be run: {error}")
        trial.faults = [redact(fault) for fault in trial.faults]
        return trial

    async def _run_and_check(self, trial: Trial, case: Case, root: Path) -> None:
        if self.copier:
            await in_thread(self.copier.copy_to, root)
        for name, text in case.given.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text.encode(errors="replace"))
        limits = {k: v for k, v in vars(case).items() if k.startswith("max_") and v is not None}
        settings = replace(self.settings, workspace=root, **limits)
        session = (await in_thread(self.build, settings)).session()
        try:
            began = time.monotonic()
            result, usage = await _converse(session, case)
            trial.seconds, events = time.monotonic() - began, session.events()
        finally:
            await in_thread(session.delete)  # its snapshots of files lie outside the store
        trial.tokens, trial.cost = usage.total_tokens, usage.cost
        trial.answer = result.text
        trial.tools = [call.tool for call, _ in views.tool_calls(views.runs(events))]
        if result.status != "done":
            trial.faults.append(_unfinished(result, events))
            return
        trial.faults += [*check_steps(case, events), *_over_budget(case, trial)]
        trial.faults += await in_thread(list, check_text(case, result.text, "The reply"))
        for name, checks in case.files.items():
            trial.faults += await in_thread(list, check_file(checks, root, name))
        if case.command:
            arguments = {"command": case.command, "timeout": _COMMAND_SECONDS}
            # The command runs the model's code, so it gets the same sandbox as the agent.
            shell = builtin.command_tool(root, network=settings.network, sandbox=settings.sandbox)
            done = await shell.execute_call(arguments, DirectContext())
            outcome, _, output = done.text.partition("\n")
            if outcome != "Exit code 0":
                trial.faults.append(f"`{case.command}` failed. {outcome}\n{output[-2000:]}".strip())


async def _converse(session: Session, case: Case) -> tuple[Result, Usage]:
    usage = Usage()
    for text in case.input:
        result = await session.send(text)
        while result.pending and (asked := result.pending[0]).kind == "approval":
            if any(fnmatchcase(asked.tool, pattern) for pattern in case.refuse):
                result = await session.deny(step=asked.step)
            elif any(fnmatchcase(asked.tool, pattern) for pattern in case.approve):
                result = await session.approve(asked.step)
            else:
                break
        usage += result.usage
        if result.status != "done":
            break
    return result, usage


def _unfinished(result: Result, events: Sequence[ev.Event]) -> str:
    if result.pending and (asked := result.pending[0]).kind == "approval":
        return f"{asked.tool} needs approval. List it under approve or refuse, or use --mode auto."
    reasons = [event.reason for event in events if isinstance(event, ev.LimitReached)]
    if result.status == "limit" and reasons:
        return f"The run reached {reasons[-1]}."
    return f"The run ended as {result.status}: {result.text}"


def _over_budget(case: Case, trial: Trial) -> list[str]:
    """Check the totals too: a budget refuses only the next step, so the last can exceed it."""
    spent = {"max_total_tokens": trial.tokens, "max_seconds": trial.seconds, "max_cost": trial.cost}
    return [
        f"It took {amount:g}, and {key} is {limit:g}."
        for key, amount in spent.items()
        if (limit := getattr(case, key)) is not None and amount > limit
    ]


def check_steps(case: Case, events: Sequence[ev.Event]) -> Iterator[str]:
    skills, runs = skills_in(events), views.runs(events)
    if case.skill and case.skill not in skills:
        yield f"The skill was {', '.join(skills) or 'none'}, not {case.skill}."
    if case.not_skill in skills:
        yield f"The skill {case.not_skill} was used."
    for tool in dict.fromkeys([*case.tools, *case.arguments]):
        wanted = case.arguments.get(tool, {})
        given = [call.arguments for call, _ in views.successful_calls(runs) if call.tool == tool]
        if not given:
            yield f"{tool} did not run, or failed."
        elif not any(_includes(arguments, wanted) for arguments in given):
            yield f"{tool} never got {as_text(wanted)}. It got {as_text(given):.300}"
    tried = {call.tool for call, _ in views.tool_calls(runs)}
    yield from (f"{tool} was called, and is forbidden." for tool in case.not_tools if tool in tried)


def _includes(given: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Compare arguments, also as text, because YAML reads an order id such as 17 as a number."""
    return all(
        name in given and (given[name] == value or as_text(given[name]) == as_text(value))
        for name, value in wanted.items()
    )


def check_text(checks: TextChecks, text: str, what: str) -> Iterator[str]:
    lower = text.casefold()
    faults = [f"lacks {part!r}" for part in checks.contains if part.casefold() not in lower]
    faults += [f"has {part!r}" for part in checks.not_contains if part.casefold() in lower]
    if checks.equals and text.strip() not in map(str.strip, checks.equals):
        faults.append(f"is not {' or '.join(map(repr, checks.equals)):.300}")
    for pattern in checks.regex:
        try:
            if not regex.search(pattern, text, regex.MULTILINE, timeout=_REGEX_SECONDS):
                faults.append(f"does not match /{pattern}/")
        except TimeoutError:
            faults.append(f"takes over {_REGEX_SECONDS} seconds to match against /{pattern}/")
    yield from (f"{what} {fault}: {text!r:.300}" for fault in faults)


def check_file(checks: FileChecks, root: Path, name: str) -> Iterator[str]:
    try:  # a symlink that the agent made must not bring an outside file into the report
        path = Workspace(root).resolve(name)
        if path.exists() != checks.exists:
            yield f"{name} does not exist." if checks.exists else f"{name} exists."
        elif checks.exists and checks != FileChecks():
            yield from check_text(checks, disk.as_text(disk.read_bytes(path, name), name)[0], name)
    except ToolError as error:
        yield str(error)
