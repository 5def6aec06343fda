"""Checks that catch a weak model answering too early, and the tools that it must call instead."""

import re
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from ...contracts.messages import BEFORE_REQUEST, Message
from ...contracts.model import Request
from ...contracts.text import as_text
from ...contracts.tools import ToolSpec

# A guessed number is not quoted back, or the model would copy it into its next call.
_USE_A_TOOL = "Do not guess or calculate in your head. Use a tool for the rest of the request."
_USE_THE_FILE = "No call has yet used the file "
_NUMBER = re.compile(r"(?<![A-Za-z_\d.])\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)
_FILE = re.compile(r"(?<![\w./@-])[\w/-]{1,80}\.[a-z]{2,4}(?![\w/])", re.ASCII)
_IGNORED = re.compile(  # what the user forbids, a length for the answer, and names such as Node.js
    r"(?i:\b(?:do not|don't|never|except)\b|不要|请勿)(?:[^.,;，。；\n]|\.\w)*"
    r"|\d+[ -]?(?:words?|lines?|sentences?|characters?|个?字)|\b[A-Z][a-z]+\.js\b"
)
_MISTAKE = re.compile(r'\{"status": "error".*"code": "(invalid_input|not_found)"')
_MAX_CORRECTIONS = 2  # for one request
_LARGEST_COUNT = 12  # a whole number up to this may be a count, or the numbering of a list
_SHORT_REQUEST = 300  # characters; a longer one holds data, which need not all be used


def is_correction(message: Message) -> bool:
    """Check whether a message is a correction that `check_answer` wrote."""
    return message.role == "user" and message.content.startswith((_USE_A_TOOL, _USE_THE_FILE))


def this_turn(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the user's latest request and the messages after it."""
    asked = [i for i, m in enumerate(messages) if m.role == "user" and not is_correction(m)]
    return messages[asked[-1] if asked else 0 :]


def check_answer(answer: str, request: Request) -> str:
    """Return a correction if an answer skips a named file or guesses a number, or else ""."""
    turn = this_turn(request.messages)
    if not turn or turn[-1].role != "tool" or sum(map(is_correction, turn)) == _MAX_CORRECTIONS:
        return ""
    if turn[-1].content.startswith('{"status": "error"'):
        return ""
    asked = turn[0].content.rpartition(BEFORE_REQUEST)[2]
    task = _IGNORED.sub("", asked) if len(asked) <= _SHORT_REQUEST else ""
    done = " ".join(
        [as_text(call.arguments) for message in turn for call in message.tool_calls]
        + [message.content for message in turn if message.role == "tool"]
    ).replace("\\n", " ")
    if any(t.reads_only and "path" in t.parameters.get("properties", ()) for t in request.tools):
        for name in (name for name in _FILE.findall(task) if name not in done):
            return f"{_USE_THE_FILE}{name}"
    if not _next_steps(request.tools, turn):
        return ""
    given = " ".join([done, *(m.content for m in request.messages if m.role != "assistant")])
    guessed = _has_other_numbers(answer, given) or _has_other_numbers(task, done)
    return _USE_A_TOOL if guessed else ""


def required_tools(tools: Sequence[ToolSpec], turn: Sequence[Message]) -> list[ToolSpec]:
    """Return the tools of which the model must now call one. One of them is always read-only."""
    if not turn:
        return []
    if is_correction(turn[-1]) and turn[-1].content != _USE_A_TOOL:
        path = {"path": {"const": turn[-1].content.removeprefix(_USE_THE_FILE)}}
        return [
            replace(tool, parameters=tool.parameters | {"properties": fields | path})
            for tool in tools
            if "path" in (fields := tool.parameters.get("properties", {}))
        ]
    if is_correction(turn[-1]):
        return _next_steps(tools, turn)
    mistakes = [m for m in turn if m.role == "tool" and _MISTAKE.match(m.content)]
    readers = [tool for tool in tools if tool.reads_only and tool.examples]
    first = len(mistakes) == 1 and mistakes[0] is turn[-1]  # forcing more retries does not help
    return readers if first and any(tool.name == turn[-1].name for tool in readers) else []


def _next_steps(tools: Sequence[ToolSpec], turn: Sequence[Message]) -> list[ToolSpec]:
    """Return unused read-only tools that have an example of using another tool's result."""
    used = {message.name for message in turn}
    following = (tool for tool in tools if any(example.after for example in tool.examples))
    return [tool for tool in following if tool.reads_only and tool.name not in used]


def _has_other_numbers(text: str, source: str) -> bool:
    """Check whether the text has a number that the source lacks, allowing for rounding."""
    known = [float(number.replace(",", "")) for number in set(_NUMBER.findall(source))]
    rounded = cache(lambda places: {round(number, places) for number in known})
    for number in _NUMBER.findall(text):
        value, places = float(number.replace(",", "")), len(number.partition(".")[2])
        if (places or value > _LARGEST_COUNT) and value not in rounded(places):
            return True
    return False
