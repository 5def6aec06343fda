"""Repairs a reply: fragmented tool calls, tool calls written as text, and <think> tags."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, ToolCall, with_unique_ids
from ...contracts.model import ReasoningDelta, TextDelta
from ...contracts.text import repair_surrogates
from ...contracts.tools import ToolSpec
from ..wire_json import decode
from .request import simplified

CUT_OFF = (
    "The reply reached the output limit during this call, so it was not run. "
    "Do the work in smaller pieces."
)
REISSUE = (
    "Your tool call was not complete, or not in your reply itself, so nothing ran. Make it again."
)

_DSML = r"[｜|]{1,2}\s?DSML\s?[｜|]{1,2}\s?"
_WRAPPER = re.compile(
    rf"</?{_DSML}(?:tool_|function_)?calls>|<\|tool_calls_section_(?:begin|end)\|>|</?tool_call>"
)
# Code is matched so that it can be skipped.
_START = re.compile(
    r"(?P<code>```.*?(?:```|\Z)|^~~~.*?(?:^~~~|\Z)|`[^`\n]+`)"
    r"|<(?P<json>tool_call|tools)>\s*(?=[{\[])"
    r"|<function=(?P<qwen>[^>\s]{1,200})>"
    r"|<tool_call>\s*(?P<glm>[^<>\s{]{1,200})\s*(?=<arg_key>|</tool_call>|\Z)"
    rf'|<{_DSML}invoke name="(?P<dsml>[^"]{{1,200}})"\s*>'
    r"|<\|tool_call_begin\|>\s*(?:functions\.)?(?P<kimi>[^<:\s]{1,200})(?::\d+)?\s*"
    r"<\|tool_call_argument_begin\|>\s*",
    re.DOTALL | re.MULTILINE,
)
_TAGGED = {  # one argument, and the end of the call
    "qwen": (r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", r"</function>"),
    "glm": (r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", r"</tool_call>"),
    "dsml": (
        rf'<{_DSML}parameter name="([^"]+)"[^>]*>(.*?)</{_DSML}parameter>',
        rf"</{_DSML}invoke>",
    ),
}
_JSON_END = re.compile(r"\s*(</tool_call>|</tools>|<\|tool_call_end\|>)")
_BARE_OPENING = re.compile(rf"^\s*<(tool_call>|\|tool_call|{_DSML})[^<\n]*\s*\Z", re.MULTILINE)
_OPEN, _CLOSE = "<think>", "</think>"
_CLOSE_ENDING_A_LINE = re.compile(r"</think>[ \t]*\r?\n")
_UNCLOSED = "Your reply ended inside <think>. Close it with </think>, then give the answer."


@dataclass
class _Draft:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    opaque: Any = None

    def is_whole(self) -> bool:
        closes = bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in ("}", "")
        return closes and isinstance(decode("".join(self.pieces)), dict)

    def to_call(self) -> ToolCall:
        call = ToolCall.read(self.id, self.name, repair_surrogates("".join(self.pieces)))
        return replace(call, opaque=self.opaque)


class CallAssembly:
    """Joins streamed fragments into tool calls, however a server numbers and labels them."""

    def __init__(self, offered: Collection[str] = ()) -> None:
        self._offered = offered
        self._drafts: list[_Draft] = []
        self._at_index: dict[int, _Draft] = {}

    def add(self, entry: dict[str, Any]) -> bool:
        """Add one entry of `tool_calls`, and return whether it held anything."""
        function = entry.get("function") or entry
        call_id, name = str(entry.get("id") or ""), str(function.get("name") or "")
        arguments, extra = function.get("arguments"), entry.get("extra_content")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        if not (call_id or name or arguments or extra):
            return False
        index = entry.get("index")
        if call_id and self._repeats(index, call_id, arguments):
            arguments = ""
        draft = self._continued(index, call_id, name, arguments)
        if draft is None:
            draft = _Draft()
            self._drafts.append(draft)
        if index is not None:
            self._at_index[index] = draft
        draft.id = draft.id or call_id
        if name != draft.name and draft.name not in self._offered:
            draft.name = name if name.startswith(draft.name) else draft.name + name
        if arguments:
            if draft.pieces == ["{}"] and arguments.startswith("{"):  # that was a placeholder
                draft.pieces.clear()
            draft.pieces.append(arguments)
        if extra:
            draft.opaque = {"extra_content": extra}
        return True

    def _repeats(self, index: int | None, call_id: str, arguments: str) -> bool:
        """Detect a server that ends a streamed call by sending all of it again."""
        drafts = self._drafts[-1:] if index is None else [self._at_index.get(index, _Draft())]
        return any(
            d.id == call_id and d.is_whole() and "".join(d.pieces) == arguments for d in drafts
        )

    def _continued(self, index: int | None, call_id: str, name: str, text: str) -> _Draft | None:
        """Return the call that this entry continues, or None if it starts a new one."""
        if not self._drafts:
            return None
        latest = self._drafts[-1]
        draft = latest if index is None else self._at_index.get(index)
        if draft is None:
            # Some servers count fragments, not calls.
            stray = not (name or call_id) and latest.name and not text.startswith("{")
            return latest if stray and not latest.is_whole() else None
        if call_id and call_id != draft.id:
            same = [d for d in self._drafts if d.id == call_id and not d.is_whole()]
            if same:
                return same[-1]
            if name and draft.name and draft.id:
                return None
        if not name or not draft.name:
            return draft
        if name != draft.name and name in self._offered and draft.name in self._offered:
            return None
        starts_another = text.lstrip().startswith("{") or not (text or call_id)
        placeholder = bool(call_id) and draft.pieces == ["{}"]
        return None if starts_another and not placeholder and draft.is_whole() else draft

    def calls(self, cut_off: bool = False) -> list[ToolCall]:
        """Return the assembled calls. `cut_off` says that the reply reached the output cap."""
        return finish_calls([d.to_call() for d in self._drafts if d.name or d.pieces], cut_off)


def finish_calls(calls: list[ToolCall], cut_off: bool) -> list[ToolCall]:
    """Give a reply's calls unique ids, and mark the last call as faulty if it was cut off."""
    if calls and cut_off:  # even valid JSON: a server may have closed it for the model
        calls[-1] = replace(calls[-1], fault=CUT_OFF)
    elif calls and calls[-1].raw and not calls[-1].raw.rstrip().endswith("}"):
        hint = "If they were cut off at the output limit, do the work in smaller pieces."
        calls[-1] = replace(calls[-1], fault=f"{calls[-1].fault} {hint}")
    return with_unique_ids(calls)


def read_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """Make a `ToolCall` from fields that may be missing or of the wrong type."""
    return ToolCall.read(str(call_id or ""), str(name or ""), arguments)


def recover_calls(reply: LLMResponse, tools: Sequence[ToolSpec]) -> LLMResponse:
    """Turn tool calls that a model wrote as markup, outside code, into calls of `tools`.

    The markup is removed from the content. If a call is incomplete, or is only in the reasoning,
    nothing is recovered and `fault` asks for the call again.
    """
    offered = {tool.name: tool for tool in tools}
    calls = [_without_markup(call, offered) for call in reply.tool_calls]
    if not offered or "<" not in reply.content:
        silent = not (calls or reply.content.strip())
        if silent and any(name in offered for _, _, name, _ in _blocks(reply.reasoning)):
            return replace(reply, fault=REISSUE)
        return replace(reply, tool_calls=calls)
    leaked, kept, at = [], [], 0
    for start, end, name, arguments in _blocks(reply.content):
        if name not in offered:
            continue
        if arguments is None:
            return replace(reply, tool_calls=calls, fault="" if calls else REISSUE)
        if isinstance(arguments, list):
            arguments = {key: _typed(text, key, offered[name]) for key, text in arguments}
        leaked.append(ToolCall.read("", name, arguments))
        kept.append(reply.content[at:start])
        at = end
    if not leaked:
        cut = not calls and _BARE_OPENING.search(reply.content[-200:])
        return replace(reply, tool_calls=calls, fault=REISSUE if cut else reply.fault)
    # If the server parsed calls, the markup repeats them. It only fills in empty arguments.
    for number, call in enumerate(calls):
        echoes = [echo for echo in leaked if echo.name == call.name]
        same_tool = [other for other in calls if other.name == call.name]
        if len(echoes) == len(same_tool) and not (call.arguments or call.fault):
            calls[number] = replace(call, arguments=echoes[same_tool.index(call)].arguments)
    content = _WRAPPER.sub("", "".join(kept) + reply.content[at:]).strip()
    return replace(reply, content=content, tool_calls=calls or with_unique_ids(leaked))


def _without_markup(call: ToolCall, offered: Mapping[str, ToolSpec]) -> ToolCall:
    if call.name in offered:
        return call
    name = call.name.removeprefix("<tool_call>").partition("<")[0].strip()
    return replace(call, name=name) if name in offered else call


def _blocks(text: str) -> Iterator[tuple[int, int, str, Any]]:
    """Yield each call's span, tool and arguments (JSON, pairs of texts, or None if incomplete)."""
    at = 0
    while start := _START.search(text, at):
        kind, at = start.lastgroup or "", start.end()
        if kind in _TAGGED:
            argument, closing = (re.compile(rf"\s*{part}", re.DOTALL) for part in _TAGGED[kind])
            pairs = []
            while found := argument.match(text, at):
                pairs.append((found[1].strip(), found[2]))
                at = found.end()
            closed = closing.match(text, at)
            at = closed.end() if closed else len(text)
            yield start.start(), at, start[kind], pairs if closed else None
        elif kind != "code":
            try:
                value, end = json.JSONDecoder(strict=False).raw_decode(text, at)
            except (ValueError, RecursionError):
                value, end = None, at
            if not (closed := _JSON_END.match(text, end)) or value is None:
                named = re.search(r"""["']name["']\s*:\s*["']([^"']+)""", text[at:])
                yield start.start(), len(text), start["kimi"] or (named[1] if named else ""), None
                return
            at = closed.end()
            if kind == "kimi":
                value = {"name": start[kind], "arguments": value}
            for call in value if isinstance(value, list) else [value]:
                if isinstance(call, dict) and "description" not in call:  # that is a definition
                    arguments = call.get("arguments", call.get("parameters"))
                    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
                    yield start.start(), at, str(call.get("name")), arguments


def _typed(text: str, key: str, tool: ToolSpec) -> Any:
    """Markup has only text, so a value is decoded unless its parameter takes a string."""
    schema = simplified(tool.parameters, "simple")["properties"].get(key)
    if not isinstance(schema, dict):
        return text
    options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    options = [option for option in options if isinstance(option, dict)]
    if any("string" in o.get("type", "") or text in o.get("enum", ()) for o in options):
        return text
    literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
    value = decode(literal) if ToolCall.read("", "", f'{{"v":{literal}}}').arguments else None
    return text if value is None and literal != "null" else value


class ThinkTags:
    """Splits streamed text into reasoning and answer. <think> counts only at the very start."""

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
    """Move a leading <think> block from a reply's content to its reasoning."""
    if not starts_thinking and "<" not in reply.content:
        return reply
    tags = ThinkTags(starts_thinking and not reply.reasoning)
    deltas = [*tags.feed(reply.content), *tags.end()]
    text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    thought = reply.reasoning + "".join(d.text for d in deltas if isinstance(d, ReasoningDelta))
    if not thought:
        thought, text = split_unopened(text)
    fault = _UNCLOSED if tags.thinking and not reply.tool_calls else reply.fault
    return replace(reply, content=text, reasoning=thought, fault=fault)


def split_unopened(text: str) -> tuple[str, str]:
    """Split reasoning from the answer when the text has </think> but no opening tag.

    The tag must end its line, outside a code fence. Otherwise it is ordinary text.
    """
    if found := _CLOSE_ENDING_A_LINE.search(text):
        thought, answer = text[: found.start()], text[found.end() :].lstrip()
        in_code = thought.count("```") % 2
        if answer and not in_code and _OPEN not in thought and not thought.endswith(" "):
            return thought, answer
    return "", text
