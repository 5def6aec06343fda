"""Install the programs that tests need and this machine lacks, and print the PATH to use.

A failure is only reported: the tests that need the program then skip, or fail in CI.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parent.parent / ".cache" / "programs"


class Program(NamedTuple):
    """A command, and its package in each registry that has one."""

    command: str
    conda: str = ""
    debian: str = ""
    npm: str = ""
    pypi: str = ""  # requirements, for an environment of its own
    platforms: tuple[str, ...] = ("linux", "darwin")


PROGRAMS = [
    Program("bwrap", conda="bubblewrap", debian="bubblewrap", platforms=("linux",)),
    Program("chromium", debian="chromium", platforms=("linux",)),
    Program("initdb", conda="postgresql"),
    Program("pgbouncer", debian="pgbouncer", platforms=("linux",)),
    Program("temporal", conda="temporalio-cli"),
    Program("git", conda="git", debian="git"),
    Program("acpx", npm="acpx@0.1.15"),
    Program("mcp-server-everything", npm="@modelcontextprotocol/server-everything@2026.8.31"),
    Program("mcp-server-time", pypi="mcp-server-time==2025.9.25 mcp==1.30.0"),  # the older protocol
]


def attempts(program: Program, prefix: Path) -> list[list[str]]:
    """Commands to try in order, those that leave the system alone first."""
    lines = []
    if program.conda:
        source = ["--override-channels", "--channel", "conda-forge", program.conda]
        lines.append(["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix), *source])
    if program.npm:
        lines.append(["npm", "install", "--global", "--prefix", str(prefix), program.npm])
    if program.pypi:
        lines.append([sys.executable, "-m", "venv", str(prefix / "env")])
        install = [str(prefix / "env/bin/python"), "-m", "pip", "install", "--quiet"]
        lines.append([*install, *program.pypi.split()])
        lines.append(["mkdir", str(prefix / "bin")])  # its python must stay off the PATH
        lines.append(["ln", "-s", str(prefix / "env/bin" / program.command), str(prefix / "bin")])
    if program.debian and os.geteuid() == 0:
        lines.append(["apt-get", "update", "-qq"])
        lines.append(["apt-get", "install", "-qq", "--no-install-recommends", program.debian])
    return [line for line in lines if os.path.isabs(line[0]) or shutil.which(line[0])]


def provide(program: Program) -> None:
    if sys.platform not in program.platforms or shutil.which(program.command):
        return
    prefix = FOLDER / program.command
    os.environ["PATH"] += f"{os.pathsep}{prefix / 'bin'}"
    if shutil.which(program.command):
        return
    print(f"Installing {program.command} for the tests.", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted installation left
    unattended = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for line in attempts(program, prefix):
        try:
            subprocess.run(
                line, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=unattended, timeout=900
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
        if shutil.which(program.command):
            return
    print(f"Could not install {program.command}. Put it on the PATH to test it.", file=sys.stderr)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for wanted in PROGRAMS:
            provide(wanted)
    print(os.environ["PATH"])
