"""Example conversations, from which a small model learns when and how to call a tool."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from ...contracts.messages import Message, ToolCall
from ...contracts.tools import ToolExample, ToolSpec

_MAX_EXAMPLES = 15
_NO_TOOL_EVERY = 5


def _call(thought: str, tool: str, arguments: dict[str, Any], result: str) -> list[Message]:
    call = ToolCall("", tool, arguments)
    return [
        Message("assistant", "", tool_calls=(call,), reasoning=thought),
        Message("tool", result),
    ]


def _answer(thought: str, text: str) -> Message:
    return Message("assistant", text, reasoning=thought)


# Without examples that need no tool, a small model calls a tool for everything.
_NO_TOOL = (
    (
        "Who painted the Mona Lisa?",
        "I need a painter's name. I know it myself.",
        "Leonardo da Vinci.",
    ),
    ("“风筝”的英文是什么？", "I need an English word. I know it myself.", "Kite。"),
    ("Good morning!", "This is a greeting.", "Good morning! What can I do for you?"),
)
# For tools that have no worked example. It shows a tool that does not fit, an id that must be
# looked up, and a call for each item of a list.
_ON_OTHER_TOOLS = (
    Message(
        "user",
        "Tools:\n- square_area(side: number): The area of a square.\n\n"
        "What is the volume of a cube with side 3?",
    ),
    _answer(
        "I need a cube's volume. square_area gives a square's area, which is another thing.", "27."
    ),
    Message(
        "user",
        "Tools:\n- renew(loan_id): Renew a loan.\n"
        "- days_left(loan_id): The days until a loan is due.\n"
        "- list_loans(name): List a member's loans.\n\n借书证用英语怎么说？",
    ),
    _answer("I need an English word. I know it myself.", "Library card。"),
    Message("user", "Renew each loan of Oda's that has under 3 days left."),
    *_call(
        "I need Oda's loans. list_loans gives them.", "list_loans", {"name": "Oda"}, '["L7", "L8"]'
    ),
    *_call(
        "I need the days left of L7 and L8. days_left gives them, one at a time.",
        "days_left",
        {"loan_id": "L7"},
        "9",
    ),
    *_call("L7 has 9. L8 is next.", "days_left", {"loan_id": "L8"}, "1"),
    *_call(
        "L7: 9 is under 3? No. L8: 1 is under 3? Yes. So I renew L8.",
        "renew",
        {"loan_id": "L8"},
        "OK",
    ),
    _answer("L8 is renewed, and no other is left.", "I renewed L8."),
)


def worked_examples(tool: ToolSpec) -> list[ToolExample]:
    """Return the examples of a tool that show a whole task."""
    return [example for example in tool.examples if example.task and example.answer]


def example_turns(tools: Sequence[ToolSpec], thinks: bool) -> Iterator[Message]:
    """Yield the conversations. Every tool's first example is chosen before any second one."""
    names = [tool.name for tool in tools]
    each = [
        [(t, e) for e in worked_examples(t) if not e.after or e.after[0] in names] for t in tools
    ]
    chosen = list(islice(filter(None, chain(*zip_longest(*each))), _MAX_EXAMPLES))
    plain = iter(_NO_TOOL)
    for number, (tool, example) in enumerate(sorted(chosen, key=lambda c: names.index(c[0].name))):
        if number % _NO_TOOL_EVERY == 0:
            question, thought, answer = next(plain)
            yield from (Message("user", question), _answer(thought, answer))
        yield Message("user", example.task)
        thoughts = iter(example.thoughts)
        for call in filter(None, (example.after, (tool.name, example.arguments, example.result))):
            yield from _call(next(thoughts, f"I need {call[0]}."), *call)
        yield _answer(next(thoughts, "I have what was asked for."), example.answer)
    # A very small model copies the last example, so that example must use its real tools.
    if not (all(each) if thinks else any(each)):
        yield from _ON_OTHER_TOOLS
