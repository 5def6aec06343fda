"""Runs cases. A trial is one run of one case, in a workspace and a store of its own."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..contracts import events as ev
from ..contracts.errors import AgentError
from ..contracts.messages import Usage
from ..contracts.result import Result
from ..contracts.text import redact
from ..core import AgentBase, Session
from ..folder.settings import Settings
from ..log import views
from ..threads import in_thread
from ..tools import Tool, builtin
from ..tools.direct import DirectContext
from .cases import Case
from .checks import check_file, check_steps, check_text
from .copies import Original, write_files
from .report import Trial

_COMMAND_SECONDS = 600


@dataclass(frozen=True)
class Bench:
    settings: Settings
    build: Callable[[Settings], AgentBase]  # each agent with a new store
    original: Original | None  # None: nothing would look at a copy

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
                await self._fill_in(trial, case, Path(folder).resolve())
            except (AgentError, OSError) as error:
                trial.faults.append(f"The case could not be run: {error}")
        trial.faults = [redact(fault) for fault in trial.faults]
        return trial

    async def _fill_in(self, trial: Trial, case: Case, root: Path) -> None:
        if self.original:
            await in_thread(self.original.copy_to, root)
        write_files(root, case.given)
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
        trial.faults += [*check_steps(case, events), *_overspent(case, trial)]
        trial.faults += await in_thread(list, check_text(case, result.text, "The reply"))
        for name, checks in case.files.items():
            trial.faults += await in_thread(list, check_file(checks, root, name))
        if case.command:
            arguments = {"command": case.command, "timeout": _COMMAND_SECONDS}
            done = await shell_for(settings).execute_call(arguments, DirectContext())
            outcome, _, output = done.text.partition("\n")
            if outcome != "Exit code 0":
                trial.faults.append(f"`{case.command}` failed. {outcome}\n{output[-2000:]}".strip())


def shell_for(settings: Settings) -> Tool:
    """Confined like the agent's own commands, since it runs what the model wrote."""
    return builtin.command_tool(
        settings.workspace, network=settings.network, sandbox=settings.sandbox
    )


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


def _overspent(case: Case, trial: Trial) -> list[str]:
    """A budget stops only the next step, so the last one can still pass it."""
    spent = {"max_total_tokens": trial.tokens, "max_seconds": trial.seconds, "max_cost": trial.cost}
    return [
        f"It took {amount:g}, and {key} is {limit:g}."
        for key, amount in spent.items()
        if (limit := getattr(case, key)) is not None and amount > limit
    ]
