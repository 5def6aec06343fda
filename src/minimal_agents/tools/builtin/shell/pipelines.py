"""Finds a failure that a pipeline hides, as in `pytest | tail`.

`set -o pipefail` would change what a command does. Instead, bash records the exit codes of each
pipeline in a file of ours.
"""

import contextlib
import os
import re
import sys
import tempfile

from ....permission.shell import possible_commands
from .process import Launch, shell_program

_DESCRIPTOR = 200  # or the next free one: above those that scripts use
_MAX_RECORDS = 5_000  # so that a long loop neither slows down nor fills the disk
# Before each simple command, and at the end, this writes the last pipeline's exit codes and the
# command. It keeps `$_`, and prints nothing under `set -x`.
_RECORDER = r"""unset BASH_ENV
trap '{ :; } 2>/dev/null' EXIT
trap '{ printf "%s\t%.200s\0%.0s" "${PIPESTATUS[*]-}" "$BASH_COMMAND" "$_" >&FILE || :
((++_records < MOST)) || trap - DEBUG; } 2>/dev/null' DEBUG
"""
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_COMPOUND_PART = re.compile(
    r"\|\s*(?:while|until|for|if|[({])\s|(?:\bdone|\bfi|[)}])(?: 2>\S+)?\s+\|\s"
)
# For these, exit code 1 is an answer: nothing was found, or a test was false. xargs makes it 123.
_ANSWERS = re.compile(
    r"(\w+=\S* |git |xargs (\S+ )*?)*(\S*/)?([efzp]?grep|rg|diff|cmp|test|\[+)( |$)"
)
_SIGPIPE = 141
_BROKEN_PIPE = re.compile(r"broken ?pipe|\bEPIPE\b", re.IGNORECASE)


def recorded(launch: Launch, cleanup: contextlib.ExitStack) -> Launch:
    """Have bash record the exit codes of a command's pipelines, until `cleanup` closes."""
    if sys.platform == "win32" or shell_program() != "/bin/bash":
        return launch
    if not _PIPE.search(launch.command):
        return launch
    import fcntl

    with tempfile.TemporaryFile() as file:
        try:
            record = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _DESCRIPTOR)
        except OSError:  # the limit on open files is lower
            return launch
    cleanup.callback(os.close, record)
    script = _RECORDER.replace("FILE", str(record)).replace("MOST", str(_MAX_RECORDS))
    os.pwrite(record, script.encode(), 0)
    fcntl.fcntl(record, fcntl.F_SETFL, os.O_APPEND)
    variables = launch.environment | {"BASH_ENV": f"/dev/fd/{record}"}
    return launch._replace(environment=variables, record=record)


def hidden_failure(launch: Launch, code: int | None, output: str) -> str:
    """Return the words to put after "exit code 0" if an earlier part of a pipeline failed."""
    if launch.record is None or code != 0:
        return ""
    text = os.pread(launch.record, 256 * _MAX_RECORDS, 0).decode(errors="replace")
    records = re.findall(r"(?<=[\n\0])([\d ]*)\t([^\0]*)\0", text)
    # The parts of a pipeline all carry the codes of the one before, so this reads from the end.
    end = len(records) - 1 if len(records) < _MAX_RECORDS else 0  # or the end is missing
    while end > 0:
        codes, start = [int(word) for word in records[end][0].split()], end - 1
        while start > max(end - len(codes), 0) and records[start - 1][0] == records[start][0]:
            start -= 1
        parts, end = [command for _, command in records[start:end]], start
        # A part that is a loop or a group has no record, so the others' places are unknown.
        in_place = len(parts) == len(codes) and not _COMPOUND_PART.search(launch.command)
        for place, failed in enumerate(codes[:-1]):
            suspects = [parts[place]] if in_place else possible_commands(launch.command)
            if failed in (0, _SIGPIPE) or (
                failed in (1, 123) and any(map(_ANSWERS.match, suspects))
            ):
                continue
            # Python and Node ignore SIGPIPE, and fail when `head` stops reading.
            cut = any(part.split()[:1] == ["head"] for part in parts)
            if not (cut and _BROKEN_PIPE.search(output)):
                doubt = ", perhaps only because head stopped reading" * cut
                return f", but an earlier part of a pipeline failed with exit code {failed}{doubt}"
    return ""
