"""Our cost beside the peers', in one go: python benchmarks/peers/compare.py [--repeats N]

We run with the SQLite log on, and they with no persistence. Each peer gets an environment of its
own under .cache/peers.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import model_server  # noqa: E402

PEERS = {
    "langgraph": "langchain langchain-openai langgraph",
    "pydantic_ai": "pydantic-ai-slim[openai]",
    "openai_agents": "openai-agents",
    "agno": "agno openai",
}
OURS = ["minimal_agents", "minimal_agents_read_only"]
QUIET = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "unused",
    "NO_PROXY": "127.0.0.1",
}
ROWS = [  # a title, the trial's steps, runs and warm-ups, the figure, and the ratio to beat
    ("CPU ms a step, 50-step run", (50, 1, 1), lambda cpu, _: cpu * 1000 / 50, 3),
    ("CPU ms a step, 200-step run", (200, 1, 1), lambda cpu, _: cpu * 1000 / 200, 6),
    ("CPU s, 200 concurrent 5-step runs", (5, 200, 1), lambda cpu, _: cpu, 3),
    ("CPU s, process start to first answer", (0, 1, 0), lambda cpu, _: cpu, 2),
    ("Peak MiB, the concurrent runs", (5, 200, 1), lambda _, peak: peak, 1),
]


def python_for(name):
    if name not in PEERS:
        return sys.executable
    folder = HERE.parent.parent / ".cache" / "peers" / name
    if not (folder / "installed").exists():
        venv.create(folder, clear=True, with_pip=True)
        install = [folder / "bin/pip", "install", "--quiet", "-c", HERE / "constraints.txt"]
        subprocess.run([*install, *PEERS[name].split()], check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return folder / "bin/python"


def trial(name, url, shape):
    with tempfile.TemporaryDirectory() as folder:
        line = [python_for(name), HERE / "trial.py", name, url, *map(str, shape)]
        done = subprocess.run(
            line, cwd=folder, env=os.environ | QUIET, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return [float(figure) for figure in done.stdout.split()[-2:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats, names = parser.parse_args().repeats, [*PEERS, "bare_loop", *OURS]
    results = {(name, shape): [] for _, shape, *_ in ROWS for name in names}
    with model_server.running() as url:
        for name in names:
            trial(name, url, (1, 1, 0))  # installs, and fills the caches of bytecode
        for _ in range(repeats):  # in turn, so that a busy spell falls on all alike
            for (name, shape), trials in results.items():
                trials.append(trial(name, url, shape))
    heads = ["", *(name.replace("_", "-") for name in names), "Best peer / ours", "Target"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for title, shape, figure, target in ROWS:
        medians = [statistics.median(figure(*t) for t in results[name, shape]) for name in names]
        ratios = [min(medians[: len(PEERS)]) / ours for ours in medians[-len(OURS) :]]
        verdict = ", ".join(f"{r:.2f}{'' if r >= target else ' (missed)'}" for r in ratios)
        print(f"| {title} | {' | '.join(f'{m:.3g}' for m in medians)} | {verdict} | {target} |")


if __name__ == "__main__":
    main()
