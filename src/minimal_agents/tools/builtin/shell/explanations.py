"""What the model and the user are told about the sandbox."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ....permission.access import Access

_NO_NETWORK = re.compile(
    r"failure in name resolution|could ?n.t resolve|name or service not known"
    r"|\bEAI_AGAIN\b|\bENOTFOUND\b"
    r"|network is unreachable|\bENETUNREACH\b|failed to lookup address|dial (tcp|udp)"
    r"|UnknownHostException|No matching distribution found",
    re.IGNORECASE,
)
_REFUSED = re.compile(
    r"connection refused|\bECONNREFUSED\b|(couldn.t|failed to) connect", re.IGNORECASE
)
_READ_ONLY = re.compile(r"read-only file system|\bEROFS\b|readonly database", re.IGNORECASE)
_GIT = re.compile(r"\.git\b.*(read-only file system|resource busy)", re.IGNORECASE)
_MISSING = re.compile(r"no such file|\bENOENT\b|cannot (access|open)", re.IGNORECASE)
_PATH = re.compile(r"""(?<![^\s'"(=])(?:/|\.\./)[^\s'":,)]+""")
_NO_LOGIN = re.compile(
    r"No configured push destination|does not appear to be a git repository|No such remote"
    r"|could not read Username|Permission denied \(publickey|\bE401\b|401 (Client|Unauthorized)"
)
_IN_BACKGROUND = re.compile(r"(?<![&>|])&(?![&>])\s*(?:$|\n|;|\)|[a-z]+\s)")
_ASK_FULL = 'call again with access="full", which asks the user'


def remedy(obstacle: str) -> str:
    """Say what the user can do about a `Sandbox.obstacle`. For the question, and for `doctor`."""
    if sys.platform == "win32":
        return "To get a sandbox, run the agent in WSL 2 and install bubblewrap there."
    if sys.platform != "linux":
        return "To get a sandbox, run the agent in a Linux virtual machine."
    if "not installed" in obstacle:
        return "Install it, as with `sudo apt install bubblewrap` or `sudo dnf install bubblewrap`."
    if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        return (
            "A container blocks namespaces. Start it with `--security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`. Or, if "
            "the container holds nothing else of value, let it be the sandbox: use --no-sandbox."
        )
    if _setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor blocks it, as on Ubuntu 24.04. To allow it, run: echo 'abi <abi/4.0>, "
            "profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' | sudo tee "
            "/etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"
        )
    for name, value in (
        ("kernel.unprivileged_userns_clone", 1),
        ("user.max_user_namespaces", 15000),
    ):
        if _setting(name.replace(".", "/")) == "0":
            return f"User namespaces are off. To allow them, run: sudo sysctl -w {name}={value}"
    return "It needs unprivileged user namespaces. Ask the machine's administrator to allow them."


def _setting(name: str) -> str:
    try:
        return Path("/proc/sys", name).read_text("ascii").strip()
    except OSError:
        return ""


def sandbox_hint(
    command: str, code: int | None, output: str, access: Access, online: bool, seen: Sequence[Path]
) -> str:
    """Say which limit of the sandbox a failure looks like, and how to ask for more.

    `seen` holds the project's folders, the workspace first.
    """
    if code == 0 and not re.search(r"[|;\n]", command):  # these can hide a failure
        return ""
    if _GIT.search(output):
        return f".git is read-only in the sandbox. To change it, {_ASK_FULL}."
    if not online and _NO_NETWORK.search(output):
        return (
            "The sandbox has no network. If the command needs it, call again with "
            'access="network", which asks the user.'
        )
    if _READ_ONLY.search(output):
        if access == "read":
            return 'With access="read" only /tmp is writable. To write, use access="write".'
        return (
            "That path is read-only in the sandbox. Write in the workspace or /tmp, and install "
            f"into the project's own environment, such as .venv. Otherwise {_ASK_FULL}."
        )
    if _NO_LOGIN.search(output):
        return f"The sandbox hides credentials and git's remotes. To use them, {_ASK_FULL}."
    if not online and _REFUSED.search(output):
        return (
            "The sandbox has its own localhost, with only this session's jobs on it. For a server "
            'or proxy outside it, or a job that has the network, use access="network".'
        )
    inside = [*seen, *map(Path, ("/tmp", "/usr", "/bin", "/lib", "/dev", "/proc"))]
    for line in filter(_MISSING.search, output.splitlines()):
        for path in _PATH.findall(line):
            if not any(map(Path(os.path.normpath(seen[0] / path)).is_relative_to, inside)):
                return (
                    f"{path} is outside what the sandbox shows. If it exists, {_ASK_FULL}, or ask "
                    "the user to add its folder with --add-dir."
                )
    return ""


def pipeline_hint(access: Access, online: bool) -> str:
    """Name the sandbox's limits after a failed pipeline, whose filter may have cut the cause."""
    limits = ['with access="read" only /tmp is writable'] if access == "read" else []
    limits += [] if online else ['only access="network" has the network']
    limits += [] if access == "read" else ['only access="full" can write .git']
    return (
        "If the cause is not shown, run it without the pipe. It may be the sandbox: "
        f"{', and '.join(limits)}."
    )


def private_port_hint(output: str) -> str:
    """Explain why a command on the machine's network did not reach a job that has none."""
    if not _REFUSED.search(output):
        return ""
    return (
        "A job without the network has its own localhost, which this command cannot reach. "
        'Use access="read" to reach it, or start the job again with access="network".'
    )


def background_hint(command: str) -> str:
    """Warn that what a command left running with `&` has ended with it."""
    if _IN_BACKGROUND.search(command) and not re.search(r"\b(wait|kill)\b", command):
        return "What & left running was stopped. To keep it running, use background=true and no &."
    return ""
