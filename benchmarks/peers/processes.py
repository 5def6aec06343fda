"""Runs a script for a contestant. Each peer has an environment of its own under .cache/peers."""

import os
import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import model_server  # noqa: E402

PACKAGES = {  # by how a contestant's name begins
    "langgraph": "langchain langchain-openai langgraph langgraph-checkpoint-sqlite",
    "pydantic_ai": "pydantic-ai-slim[openai,dbos]",
    "openai_agents": "openai-agents",
    "agno": "agno openai",
}
ENVIRONMENT = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "unused",
    "NO_PROXY": "127.0.0.1",
    "PYTHONDONTWRITEBYTECODE": "",  # pip compiles the peers, so our checkout is compiled too
}
serving = model_server.running


class Trial(NamedTuple):
    cpu: float
    peak: float
    wall: float  # of the whole process


def python_for(name):
    peer = next((peer for peer in PACKAGES if name.startswith(peer)), None)
    if not peer:
        return sys.executable
    folder, constraints = HERE.parent.parent / ".cache" / "peers" / peer, HERE / "constraints.txt"
    marker, wanted = folder / "installed", f"{PACKAGES[peer]}\n{constraints.read_text()}"
    if not marker.exists() or marker.read_text() != wanted:
        venv.create(folder, clear=True, with_pip=True)
        install = [folder / "bin/pip", "install", "--quiet", "-c", constraints]
        subprocess.run([*install, *PACKAGES[peer].split()], check=True, stdout=sys.stderr)
        marker.write_text(wanted)
    return folder / "bin/python"


def run(script, folder, name, *arguments, status=0):
    """Return what the script printed. It must end with this status."""
    line = [python_for(name), HERE / script, name, *map(str, arguments)]
    done = subprocess.run(
        line, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600
    )
    if done.returncode != status:
        sys.exit(f"{name} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def trial(folder, name, url, shape):
    """`shape` is the steps, the concurrent runs and the warm-ups."""
    began = time.perf_counter()
    cpu, peak = run("trial.py", folder, name, url, *shape).split()[-2:]
    return Trial(float(cpu), float(peak), time.perf_counter() - began)


def print_table(heads, rows):
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for row in rows:
        cells = (f"{cell:#.3g}".rstrip(".") if isinstance(cell, float) else cell for cell in row)
        print(f"| {' | '.join(map(str, cells))} |")
    print()
