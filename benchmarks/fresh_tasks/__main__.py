"""Run the held-out tasks on minimal-agents. Do so only once tuning is over."""

import argparse
import asyncio
import sys
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from minimal_agents import ConfigError, HelloAgentsLLM, MinimalAgent
from minimal_agents.tools.builtin import CalculatorTool, code_tool, database_tool, file_tools

from . import KINDS, load
from .self_check import self_check
from .task import Grade, Task

Converse = Callable[[str, list[Any]], Awaitable[tuple[str, str, int]]]


async def converse(text: str, tools: list[Any], llm: HelloAgentsLLM) -> tuple[str, str, int]:
    """Run one task at the defaults, and return its status, answer and number of calls.

    Every question is approved, so a person saves nothing here.
    """
    session = MinimalAgent("assistant", llm, tools=tools).session()
    result = await session.send(text)
    while result.status == "waiting" and result.pending:
        result = await session.approve(seq=result.pending[0].seq)
    calls = sum(event.type == "tool_proposed" for event in session.events())
    session.delete()
    return result.status, result.text, calls


async def attempt(task: Task, agent: Converse, code: bool) -> tuple[Grade, str, str]:
    """Run one task, and return its grade, status and answer."""
    with TemporaryDirectory() as folder:
        workspace = task.prepare(Path(folder))
        tools: list[Any] = list(task.functions)
        if "files" in task.needs:
            tools += file_tools(workspace.root)
        if "calculator" in task.needs:
            tools.append(CalculatorTool())
        if "database" in task.needs:
            tools.append(database_tool(workspace.database))
        if code:
            tools.append(code_tool())
        status, answer, calls = await agent(task.text, tools)
        grade = task.grade(workspace, answer, calls)
    if status not in ("done", "limit"):  # At a limit the model still gives an answer.
        grade.faults.append("unfinished run")
    return grade, status, answer


async def run(agent: Converse, code: bool, details: bool) -> bool:
    """Run every task once and print the totals. Return whether any run finished."""
    groups: dict[str, list[bool]] = {name: [] for name in (*KINDS, "English", "Chinese", "all")}
    faults: Counter[str] = Counter()
    statuses: Counter[str] = Counter()
    effects = dict.fromkeys(("missing", "repeated", "extra", "invented"), 0)
    for kind, name, task in load():
        grade, status, answer = await attempt(task, agent, code)
        for group in (kind, task.language, "all"):
            groups[group].append(not grade.faults)
        faults.update(grade.faults)
        statuses[status] += 1
        for key in effects:
            effects[key] += getattr(grade, key)
        if details:
            verdict = ", ".join(grade.faults) or "passed"
            print(f"{kind}/{name}: {verdict}\n  {status}: {answer!r}", flush=True)
    for group, passed in groups.items():
        print(f"{group:12} {sum(passed):2} of {len(passed)}")
    for title, counts in ("Effects", effects), ("Tasks by fault", faults), ("Runs", statuses):
        print(f"{title}:", ", ".join(f"{key} {n}" for key, n in counts.items()) or "none")
    if statuses["failed"]:
        print("Some runs failed. Check the model's name and server; --details prints each cause.")
    return faults["unfinished run"] < statuses.total()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fresh_tasks", description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--model", help="the model's spec, or its name on the server")
    choice.add_argument("--self-check", action="store_true", help="test the checks, with no model")
    parser.add_argument("--base-url", help="the server's URL")
    parser.add_argument("--code", action="store_true", help="also offer run_code")
    parser.add_argument("--peer", action="store_true", help="use pydantic-ai, on a local: model")
    parser.add_argument("--details", action="store_true", help="show single tasks and answers")
    options = parser.parse_args()
    if options.self_check:
        return 0 if self_check(options.details) else 1
    if not options.details:
        warnings.simplefilter("ignore")  # A warning may name a task's tools.
    try:
        if options.peer:
            from . import peer

            agent = partial(peer.converse, model=options.model)
        else:
            agent = partial(converse, llm=HelloAgentsLLM(options.model, base_url=options.base_url))
        return 0 if asyncio.run(run(agent, options.code, options.details)) else 1
    except ConfigError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
