"""The tuning tasks for a small model. Their results may guide changes, so they are no fair score.

    python benchmarks/weak_models/run.py Chinook_Sqlite.sqlite --model local:OWNER/NAME [--code]

The database is Luis Rocha's Chinook sample (MIT), from github.com/lerocha/chinook-database.
Each task prints one JSON line on stdout, and the totals go to stderr.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import own_tools
import tuning

from minimal_agents import AgentConfig, HelloAgentsLLM, MinimalAgent
from minimal_agents import events as ev
from minimal_agents.tools.builtin import CalculatorTool, code_tool, database_tool, file_tools

TASKS = [*tuning.TASKS, *own_tools.TASKS]
MAX_TOKENS = 300  # a model that needs more is going round in circles
CONFIG = AgentConfig(max_tool_iterations=12)


def tools_for(task, workspace, effects, options):
    if task.tools:
        tools = task.tools(effects)
    elif task.database:
        tools = [CalculatorTool(), database_tool(options.chinook)]
    else:
        tools = [*file_tools(workspace), CalculatorTool()]
    return [*tools, code_tool()] if options.code else tools


async def attempt(task, llm, options, workspace):
    for name, text in tuning.FILES.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text, "utf-8")
    effects, began = [], time.monotonic()
    tools = tools_for(task, workspace, effects, options)
    session = MinimalAgent("assistant", llm, tools=tools, config=CONFIG).session()
    result = await session.send(task.question)
    while result.pending:
        result = await session.approve(seq=result.pending[0].seq)
    calls = [[e.tool, e.arguments] for e in session.events() if isinstance(e, ev.ToolProposed)]
    passed = result.status == "done" and task.passes(result.text, len(calls), workspace, effects)
    return {
        "passed": passed,
        "question": task.question,
        "calls": calls,
        "thoughts": [
            e.response.reasoning for e in session.events() if isinstance(e, ev.ModelAnswered)
        ],
        "answer": result.text,
        "status": result.status,
        "seconds": round(time.monotonic() - began, 1),
    }


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chinook")
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url")
    parser.add_argument("--calling", default="auto")
    parser.add_argument("--code", action="store_true", help="also offer run_code")
    parser.add_argument("--only", type=int, nargs="+", help="task numbers, from 0")
    options = parser.parse_args()
    llm = HelloAgentsLLM(
        options.model, base_url=options.base_url, calling=options.calling, max_tokens=MAX_TOKENS
    )
    scores = defaultdict(list)
    numbers = options.only or range(len(TASKS))
    for number in sorted(numbers, key=lambda n: TASKS[n].database):  # one set of tools at a time
        task = TASKS[number]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            outcome = await attempt(task, llm, options, Path(folder))
        print(json.dumps({"task": number} | outcome, ensure_ascii=False), flush=True)
        for group in ("all", task.kind, *["chinese"] * task.chinese):
            scores[group].append(outcome["passed"])
    for group, passed in scores.items():
        print(f"{group}: {sum(passed)} of {len(passed)}", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main())
