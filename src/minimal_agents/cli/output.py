"""Writing to the terminal. Answers go to stdout, and everything else to stderr."""

import json
import re
import sys
from argparse import Namespace
from typing import Any

from ..contracts.errors import AgentError
from ..contracts.messages import Usage
from ..contracts.redaction import redact
from ..contracts.result import Result

# Control characters and direction overrides, with which a file or a model could redraw the screen.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
YES, NO = ("y", "yes", "是", "好"), ("n", "no", "否", "不")


def harmless(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int = 100) -> str:
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width else line[: width - 3] + "..."


def say(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(harmless(text))


def print_json(value: Any, indent: int | None = None) -> None:
    utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    text = json.dumps(value, ensure_ascii=not utf8, indent=indent)
    print(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def report_error(error: AgentError, arguments: Namespace) -> None:
    text = redact(str(error))
    say(f"Error: {text}")
    if arguments.json and arguments.command.startswith("running:"):
        print_json(Result("failed", text, arguments.session or "", Usage()).to_dict())
