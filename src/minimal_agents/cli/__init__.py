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

_RUN_TOOLS = ("run", "eval", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    bare = not words or (words[0].startswith("-") and words[0] not in ("-h", "--help"))
    return _execute(parser().parse_args(["chat"] * bare + words))


def folder_main(folder: str | Path, argv: Sequence[str] | None = None) -> int:
    """Run `folder`'s agent.py: chat, or with `--test` run cases.yaml. Return the exit code."""
    folder = Path(folder)
    arguments = script_parser().parse_args(argv, argparse.Namespace(folder=folder))
    arguments.command = "eval:run" if arguments.test else "chat:run"
    arguments.file = folder / "cases.yaml"
    return _execute(arguments)


def _execute(arguments: argparse.Namespace) -> int:
    from .output import report_error, stdout_reserved  # after parsing, so that `--help` is quick

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    module, _, function = arguments.command.partition(":")
    path = "chat.conversation" if module == "chat" else f"commands.{module}"
    try:
        command = getattr(importlib.import_module(f"{__name__}.{path}"), function)
        may_chat = "go_on" in arguments  # `chat` and agent.py draw on the terminal's own stdout
        reserve = not sys.stdout.isatty() if may_chat else module in _RUN_TOOLS
        with stdout_reserved() if reserve else contextlib.nullcontext():
            code: int = command(arguments) or 0
        sys.stdout.flush()
        return code
    except AgentError as error:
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
