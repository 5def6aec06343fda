"""What a reply means. A pure function, so a replayed reply always means the same."""

import json
from dataclasses import dataclass
from typing import Any

from ..contracts.messages import LLMResponse, ToolCall
from ..tools.output import OutputType


@dataclass(frozen=True, slots=True)
class Finish:
    value: Any


@dataclass(frozen=True, slots=True)
class CallTools:
    calls: list[ToolCall]


@dataclass(frozen=True, slots=True)
class Repair:
    message: str


@dataclass(frozen=True, slots=True)
class Fail:
    reason: str


Decision = Finish | CallTools | Repair | Fail


def decide(reply: LLMResponse, repairs: int, output: OutputType | None, capped: bool) -> Decision:
    """`repairs` is how many may still be asked for; `capped` is whether the user set a length."""
    if reply.tool_calls:  # whatever the server gave as its reason for stopping
        return CallTools(reply.tool_calls)
    if reply.fault:
        return _repair(reply.fault, repairs)
    if not reply.content.strip():
        return _repair("The reply was empty. Give the answer, or call a tool.", repairs)
    if reply.stop == "length" and not capped:
        return _repair("The reply was cut off at the length limit. Answer more briefly.", repairs)
    return conclude(reply.content, repairs, output)


def conclude(text: str, repairs: int, output: OutputType | None) -> Decision:
    try:
        return Finish(output.parse(text) if output else text)
    except ValueError as error:
        return _repair(str(error), repairs)


def _repair(problem: str, repairs: int) -> Decision:
    return Repair(problem) if repairs else Fail(f"The model gave no usable answer. {problem}")


def answer_format(output: OutputType) -> str:
    schema = json.dumps(output.schema, ensure_ascii=False)
    return f"Give your final answer as JSON alone, matching this schema: {schema}"
