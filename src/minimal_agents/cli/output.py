"""Writing to the terminal. Answers go to stdout, and everything else to stderr."""

import contextlib
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, TextIO

from ..contracts.errors import AgentError
from ..contracts.events import HumanAsked
from ..contracts.messages import Usage
from ..contracts.result import Result
from ..contracts.text import redact

# Control characters and direction overrides, with which a file or a model could redraw the screen.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
YES, NO = ("y", "yes", "是", "好"), ("n", "no", "否", "不")

_reserved: list[TextIO] = []


def answers() -> TextIO:
    """The stdout that the command was given."""
    return _reserved[-1] if _reserved else sys.stdout


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Within the block, what a tool or a program that it starts prints goes to stderr."""
    with contextlib.ExitStack() as stack:
        given = sys.stdout
        if sys.stdout is sys.__stdout__ and sys.stdout and sys.stderr:
            given.flush()
            copy = os.dup(1)
            given = stack.enter_context(
                open(copy, "w", encoding=given.encoding, errors=given.errors)
            )
            stack.callback(os.dup2, copy, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        _reserved.append(given)
        stack.callback(_reserved.pop)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def is_consent(word: str, rest: str, asked: HumanAsked) -> bool:
    """A "yes, but" is no consent to a call as it stands. Only a question takes further words."""
    return word.lower() in YES and (not rest or asked.kind == "question")


def harmless(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int = 100) -> str:
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width else line[: width - 3] + "..."


def say(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(harmless(text), file=answers(), flush=bool(_reserved))


def print_json(value: Any, indent: int | None = None) -> None:
    utf8 = (answers().encoding or "").lower() == "utf-8"
    text = json.dumps(value, ensure_ascii=not utf8, indent=indent)
    print(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text), file=answers())


def report_error(error: AgentError, arguments: Namespace) -> None:
    text = redact(str(error))
    say(f"Error: {text}")
    if arguments.json and arguments.command.startswith("run:"):
        print_json(Result("failed", text, arguments.session or "", Usage()).to_dict())
