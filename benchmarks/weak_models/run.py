"""Small tasks for a weak model, with the command's default tools.

    python benchmarks/weak_models/run.py Chinook_Sqlite.sqlite [--calling native] [--set tuning]

The database is Luis Rocha's Chinook sample (MIT), from github.com/lerocha/chinook-database.
Each task prints one JSON line on stdout, and the totals go to stderr.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import held_out
import tuning

from minimal_agents.cli.loading import open_agent
from minimal_agents.contracts import events as ev
from minimal_agents.folder.settings import Settings
from minimal_agents.stores.opening import open_store
from minimal_agents.threads import block_on

MODEL = "local:HuggingFaceTB/SmolLM2-1.7B-Instruct"
SETS = {"tuning": tuning, "held-out": held_out}
MAX_TURNS, MAX_TOKENS = 6, 160  # a model that needs more is going round in circles


def attempt(task, files, options, folder):
    workspace = folder / "workspace"
    for name, text in files.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text, "utf-8")
    os.environ["MINIMAL_AGENTS_HOME"] = str(folder / "home")
    settings = Settings(
        workspace=workspace,
        databases=(options.chinook,) if task.database else (),
        mode="auto" if task.writes else "ask",
        model=options.model,
        calling=options.calling,
        temperature=0,
        max_tokens=MAX_TOKENS,
        max_turns=MAX_TURNS,
    )
    store = open_store(folder / "log.db")
    began = time.monotonic()
    with open_agent(settings, store) as agent:
        result = block_on(agent.session().send(task.question))
    events = store.read(result.session)
    calls = [[e.tool, e.arguments] for e in events if isinstance(e, ev.ToolProposed)]
    replies = [e.response for e in events if isinstance(e, ev.ModelAnswered)]
    return {
        "passed": result.status == "done" and task.passes(result.text, len(calls), workspace),
        "question": task.question,
        "calls": calls,
        "answer": result.text,
        "status": result.status,
        "faults": sum(bool(reply.fault) for reply in replies),
        "first_prompt": replies[0].usage.input_tokens if replies else 0,
        "seconds": round(time.monotonic() - began, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chinook", type=os.path.abspath)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--calling", default="auto")
    parser.add_argument("--set", choices=SETS, default="tuning")
    parser.add_argument("--only", type=int, nargs="+", help="task numbers, from 0")
    options = parser.parse_args()
    chosen, scores = SETS[options.set], defaultdict(list)
    numbers = options.only or range(len(chosen.TASKS))
    for number in sorted(numbers, key=lambda n: chosen.TASKS[n].database):  # one menu at a time
        task = chosen.TASKS[number]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            outcome = attempt(task, chosen.FILES, options, Path(folder))
        print(json.dumps({"task": number} | outcome, ensure_ascii=False), flush=True)
        for group in ("all", task.kind, *["chinese"] * task.chinese):
            scores[group].append(outcome["passed"])
    for group, passed in scores.items():
        print(f"{group}: {sum(passed)} of {len(passed)}", file=sys.stderr)


if __name__ == "__main__":
    main()
