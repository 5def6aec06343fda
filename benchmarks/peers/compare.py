"""Our cost beside the peers', and the floor: python benchmarks/peers/compare.py [--repeats N]

We run with the SQLite log on, and they with no persistence. A peer that takes over 1.25 times the
CPU of the best peer in a trial does not repeat that trial, since it cannot decide a ratio.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict

import processes

PEERS = {
    "langgraph": "LangGraph",
    "pydantic_ai": "pydantic-ai",
    "openai_agents": "openai-agents",
    "agno": "agno",
}
OURS = {"minimal_agents": "Ours", "minimal_agents_read_only": "Ours, read-only tools"}
FLOOR = {
    "bare_loop:0": "A bare loop over `aiohttp`",
    "bare_loop:1": "and streaming",
    "bare_loop:2": "and the tool on a thread",
    "bare_loop:3": "and four commits of one row",
    "bare_loop:4": "and a sync before each call: the floor",
}
SHORT, LONG, MANY, START = (50, 1, 1), (200, 1, 1), (5, 200, 1), (0, 1, 0)
ROWS = [  # a title, the trial's shape, the figure, and the ratio to reach
    ("CPU ms a step, 50-step run", SHORT, lambda trial: trial.cpu * 1000 / 50, 4),
    ("CPU ms a step, 200-step run", LONG, lambda trial: trial.cpu * 1000 / 200, 8),
    ("CPU s, 200 concurrent 5-step runs", MANY, lambda trial: trial.cpu, 4),
    ("CPU s, process start to first answer", START, lambda trial: trial.cpu, 3),
    ("Wall s, process start to first answer", START, lambda trial: trial.wall, 3),
    ("Peak MiB, the concurrent runs", MANY, lambda trial: trial.peak, 1),
]
FLOOR_ROWS = ROWS[:4]


def measure(url, repeats):
    """Return the trials of each contestant and shape."""
    trials, names = defaultdict(list), [*PEERS, *OURS, *FLOOR]

    def trial(name, shape):
        with tempfile.TemporaryDirectory() as folder:
            return processes.trial(folder, name, url, shape)

    def is_far_behind(name, shape):
        fastest = {peer: min(each.cpu for each in trials[peer, shape]) for peer in PEERS}
        return name in PEERS and fastest[name] > 1.25 * min(fastest.values())

    for name in names:
        trial(name, (1, 1, 0))  # installs, and fills the caches of bytecode
    for number in range(repeats):  # in turn, so that a busy spell falls on all alike
        for shape in (SHORT, LONG, MANY, START):
            for name in names:
                if not (number and is_far_behind(name, shape)):
                    trials[name, shape].append(trial(name, shape))
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with processes.serving() as url:
        trials = measure(url, repeats)

    def median(name, row):
        return statistics.median(map(row[2], trials[name, row[1]]))

    def best(row):
        return min(median(peer, row) for peer in PEERS)

    def beside_the_peers(row):
        title, *_, target = row
        ratio = best(row) / median("minimal_agents", row)
        verdict = f"{target}, {'met' if ratio >= target else '**missed**'}"
        return [title, *(median(name, row) for name in PEERS | OURS), ratio, verdict]

    heads = ["", *(PEERS | OURS).values(), "Best peer / ours", "Target"]
    processes.print_table(heads, map(beside_the_peers, ROWS))
    levels = [[label, *(median(name, row) for row in FLOOR_ROWS)] for name, label in FLOOR.items()]
    ours = ["Ours / the floor"]
    ours += [median("minimal_agents", row) / median("bare_loop:4", row) for row in FLOOR_ROWS]
    allowed = ["What the target allows", *(best(row) / row[3] for row in FLOOR_ROWS)]
    processes.print_table(["", *(row[0] for row in FLOOR_ROWS)], [*levels, allowed, ours])


if __name__ == "__main__":
    main()
