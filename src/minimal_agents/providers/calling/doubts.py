"""Signs that a weak model is answering too soon, and what it must do instead."""

import re
from collections.abc import Sequence

from ...contracts.messages import Message
from ...contracts.model import Request
from ...contracts.observation import as_text
from ...contracts.tools import ToolSpec

_GUESSED = "is in no result. Do not guess or calculate in your head: use a tool."
_UNUSED = "is in the request, and you have not used it. Use a tool for the rest of the request."
_UNTOUCHED = "is in the request, and no call has used that file. Do the rest of the request."
_NUMBER = re.compile(r"(?<![A-Za-z_\d.])\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)
_FILE = re.compile(r"(?<![\w./@-])[\w/-]{1,80}\.[a-z]{2,4}(?![\w/])", re.ASCII)
_MISTAKE = re.compile(r'\{"status": "error".*"code": "(invalid_input|not_found)"')
_COUNTABLE = 12  # a whole number up to this may be a count, or the numbering of a list
_SHORT_REQUEST = 300  # characters; a longer one holds data, which need not all be used


def is_doubt(message: Message) -> bool:
    return message.role == "user" and message.content.endswith((_GUESSED, _UNUSED, _UNTOUCHED))


def this_turn(messages: Sequence[Message]) -> Sequence[Message]:
    """The latest request, and all that followed it."""
    asked = [i for i, m in enumerate(messages) if m.role == "user" and not is_doubt(m)]
    return messages[asked[-1] if asked else 0 :]


def doubt_about(answer: str, request: Request) -> str:
    """What to tell a model that has used a tool and now answers. It is told once a request."""
    turn = this_turn(request.messages)
    if not request.tools or not turn or turn[-1].role != "tool" or any(map(is_doubt, turn)):
        return ""
    if turn[-1].content.startswith('{"status": "error"'):
        return ""
    task = turn[0].content if len(turn[0].content) <= _SHORT_REQUEST else ""
    done = " ".join(
        [as_text(call.arguments) for message in turn for call in message.tool_calls]
        + [message.content for message in turn if message.role == "tool"]
    ).replace("\\n", " ")
    if any("path" in tool.parameters.get("properties", ()) for tool in request.tools):
        for name in (name for name in _FILE.findall(task) if name not in done):
            return f"{name} {_UNTOUCHED}"
    given = " ".join([done, *(m.content for m in request.messages if m.role != "assistant")])
    if number := _first_absent(answer, given):
        return f"{number} {_GUESSED}"
    if number := _first_absent(task, done):
        return f"{number} {_UNUSED}"
    return ""


def must_call(tools: Sequence[ToolSpec], turn: Sequence[Message]) -> list[ToolSpec]:
    """The tools of which it must now call one, if any. It is never forced into an effect."""
    readers = [tool for tool in tools if tool.reads_only and tool.examples]
    if not turn:
        return []
    if turn[-1].content.endswith((_GUESSED, _UNUSED)):
        return [tool for tool in readers if all(tool.name != message.name for message in turn)]
    mistakes = [m for m in turn if m.role == "tool" and _MISTAKE.match(m.content)]
    others = [tool for tool in readers if tool.name != turn[-1].name]
    if not mistakes or mistakes[-1] is not turn[-1] or mistakes[2:] or others == readers:
        return []
    calls = [(call.name, call.arguments) for message in turn for call in message.tool_calls]
    return others if calls[-1:] == calls[-2:-1] else readers  # it would only repeat itself again


def _first_absent(text: str, source: str) -> str:
    """A number of the text that the source lacks, rounding aside."""
    known = [float(number.replace(",", "")) for number in set(_NUMBER.findall(source))]
    for number in _NUMBER.findall(text):
        value, places = float(number.replace(",", "")), len(number.partition(".")[2])
        if (places or value > _COUNTABLE) and all(round(k, places) != value for k in known):
            return str(number)
    return ""
