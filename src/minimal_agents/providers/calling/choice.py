"""Checks a doubtful first call with a separate, short question: does any tool fit the request?

A small model that is shown a tool tends to call it, and invents the arguments that the request
lacks. Asked only to choose, it sees that the tool does not fit. But it then also rejects tools
that would have helped, so the choice is asked for only when a call already looks invented.
"""

import re

from ...contracts.messages import LLMResponse, Message
from ...contracts.model import Request
from ...contracts.text import as_text
from .examples import worked_examples

_NONE = re.compile(r"\W*none\b", re.IGNORECASE)
_LONGEST_FACT = 40  # bytes; a longer text, such as a letter or a plan, is for the model to write
_QUESTION = (
    "Choose the tool that the request needs first. Choose none if no tool does what is asked, "
    "or if you can answer from general knowledge. Reply with only the name, or none."
)


def is_doubtful(reply: LLMResponse, request: Request) -> bool:
    """Whether a conversation opens with a call that has a required value which nobody gave."""
    if not reply.tool_calls or any(m.role == "assistant" or m.images for m in request.messages):
        return False
    call = reply.tool_calls[0]
    tool = next((tool for tool in request.tools if tool.name == call.name), None)
    if tool is None or worked_examples(tool):  # its examples show when it fits
        return False
    given = " ".join(message.content for message in request.messages).casefold()
    values = (call.arguments.get(name, "") for name in tool.parameters.get("required", ()))
    facts = (v for v in values if not (isinstance(v, str) and len(v.encode()) > _LONGEST_FACT))
    return any(as_text(fact).casefold() not in given for fact in facts)


def question(request: Request) -> Request:
    """Return the request that asks for the name of a tool, or for "none"."""
    system = [message.content for message in request.messages if message.role == "system"]
    task = "\n\n".join(message.content for message in request.messages if message.role == "user")
    tools = "\n".join(f"- {tool.name}: {tool.description}" for tool in request.tools)
    messages = [
        Message("system", "\n\n".join([*system, _QUESTION])),
        Message("user", f"Tools:\n{tools}\n\nRequest: {task}"),
    ]
    # There is no schema, because a reply that has to be JSON names a tool far more often.
    return Request(messages, (), request.options | {"temperature": 0, "max_tokens": 4})


def chose_none(reply: LLMResponse) -> bool:
    return bool(_NONE.match(reply.content))
