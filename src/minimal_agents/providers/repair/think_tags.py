"""Tell reasoning from the answer when a server leaves <think> tags in the content."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ...contracts.messages import LLMResponse
from ...contracts.model import ReasoningDelta, TextDelta

_OPEN, _CLOSE = "<think>", "</think>"
_CLOSE_ENDING_A_LINE = re.compile(r"</think>[ \t]*\r?\n")
_UNCLOSED = "Your reply ended inside <think>. Close it with </think>, then give the answer."


class ThinkTags:
    """An opening tag counts only at the very start, so an answer may mention one."""

    def __init__(self, starts_thinking: bool = False) -> None:
        self.thinking = starts_thinking
        self._at_start = True
        self._just_closed = False
        self._held = ""

    def feed(self, text: str) -> Iterator[TextDelta | ReasoningDelta]:
        text, self._held = self._held + text, ""
        if self._at_start:
            start = text.lstrip()
            if start.startswith(_OPEN):
                self.thinking, text = True, start.removeprefix(_OPEN)
            elif _OPEN.startswith(start):
                self._held = text
                return
            self._at_start = False
        if self.thinking:
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self.thinking, self._just_closed = False, True
            elif (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            if thought:
                yield ReasoningDelta(thought)
        if self._just_closed:
            text = text.lstrip()
        if text:
            self._just_closed = False
            yield TextDelta(text)

    def end(self) -> Iterator[TextDelta | ReasoningDelta]:
        if self._held:
            yield ReasoningDelta(self._held) if self.thinking else TextDelta(self._held)


def without_think_tags(reply: LLMResponse, starts_thinking: bool) -> LLMResponse:
    tags = ThinkTags(starts_thinking and not reply.reasoning)
    deltas = [*tags.feed(reply.content), *tags.end()]
    text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    thought = reply.reasoning + "".join(d.text for d in deltas if isinstance(d, ReasoningDelta))
    if not thought:
        thought, text = split_unopened(text)
    fault = _UNCLOSED if tags.thinking and not reply.tool_calls else reply.fault
    return replace(reply, content=text, reasoning=thought, fault=fault)


def split_unopened(text: str) -> tuple[str, str]:
    """Reasoning and answer, if the template opened the block and no profile told us so.

    The closing tag must end its line, outside a code fence, or it is taken for a mention.
    """
    if found := _CLOSE_ENDING_A_LINE.search(text):
        thought, answer = text[: found.start()], text[found.end() :].lstrip()
        if (
            answer
            and _OPEN not in thought
            and thought.count("```") % 2 == 0
            and thought[-1:] != " "
        ):
            return thought, answer
    return "", text
