"""The `minimal-agents` command. It submits input and reads events, and has no loop of its own."""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..contracts.errors import AgentError, ConfigError
from .arguments import parser, script_parser

_RUN_TOOLS = ("running", "evaluating", "doctor")
_CHAT = ("chat", "agent_script")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    bare = not words or (words[0].startswith("-") and words[0] not in ("-h", "--help"))
    return _execute(parser().parse_args(["chat"] * bare + words))


def folder_main(folder: Path, argv: Sequence[str] | None = None) -> int:
    """What an agent folder's agent.py does when it is run."""
    return _execute(script_parser().parse_args(argv, argparse.Namespace(folder=folder)))


def _execute(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    module, _, function = arguments.command.partition(":")
    try:
        command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        with _apart_from_tools(module):
            code: int = command(arguments)
        sys.stdout.flush()
        return code
    except AgentError as error:
        from .output import report_error

        report_error(error, arguments)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # it may be stdout's fault
        return 1


def _apart_from_tools(module: str) -> contextlib.AbstractContextManager[None]:
    from .output import stdout_reserved

    if module in _RUN_TOOLS or (module in _CHAT and not sys.stdout.isatty()):
        return stdout_reserved()
    return contextlib.nullcontext()
