"""The peers with their persistence on: python benchmarks/peers/durable.py [--repeats N]

It measures the CPU of a step and the size of the store. Then it kills a run inside an effect,
starts a new process that resumes the run, and counts the effects.
"""

import argparse
import signal
import sqlite3
import statistics
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import processes
from crash import KILLED_IN

NAMES = {
    "langgraph_sqlite": "LangGraph",
    "langgraph_sqlite_delta": "LangGraph, `DeltaChannel`",
    "pydantic_ai_dbos": "pydantic-ai on DBOS",
    "minimal_agents": "Ours",
}
LENGTHS = 50, 200


def cost(name, url, steps):
    """Return the CPU milliseconds of a step, and the megabytes of the store after the run."""
    with tempfile.TemporaryDirectory() as folder:
        trial, store = processes.trial(folder, name, url, (steps, 1, 1)), Path(folder, "log.db")
        with closing(sqlite3.connect(store)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return trial.cpu * 1000 / steps, store.stat().st_size / 1e6


def crash(name, url):
    """Count the repeats of finished calls and the runs of the killed one, and give the ending."""
    with tempfile.TemporaryDirectory() as folder:
        processes.run("crash.py", folder, name, url, "start", status=-signal.SIGKILL)
        answer = processes.run("crash.py", folder, name, url, "resume").splitlines()[-1]
        effects = [int(line) for line in Path(folder, "effects").read_text().split()]
    repeated = sum(n < KILLED_IN for n in effects) - KILLED_IN
    ending = "finishes" if answer == "All done." else f'stops: "{answer.partition(". ")[0]}"'
    return repeated, effects.count(KILLED_IN), ending


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1)
    repeats, costs = parser.parse_args().repeats, defaultdict(list)
    with processes.serving() as url:
        crashes = [crash(name, url) for name in NAMES]
        for _ in range(repeats):
            for steps in LENGTHS:
                for name in NAMES:
                    costs[name, steps].append(cost(name, url, steps))
    rows = [
        [
            title.format(steps),
            *(statistics.median(each[index] for each in costs[name, steps]) for name in NAMES),
        ]
        for index, title in enumerate(["CPU ms a step, {}-step run", "MB stored, {}-step run"])
        for steps in LENGTHS
    ]
    rows += zip(
        [
            "After `kill -9`: finished effects that ran again",
            "After `kill -9`: times that the killed effect ran",
            "After `kill -9`: the resumed run",
        ],
        *crashes,
        strict=True,
    )
    processes.print_table(["", *NAMES.values()], rows)


if __name__ == "__main__":
    main()
