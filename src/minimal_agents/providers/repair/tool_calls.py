"""Whole tool calls from streamed fragments, however a server numbers and labels them."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import LLMResponse, ToolCall
from ...contracts.tools import ToolSpec
from ..wire_json import decode, whole_characters
from .tool_schemas import simplified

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
# Code is matched so that it can be passed over.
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


@dataclass
class _Draft:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    opaque: Any = None

    def is_whole(self) -> bool:
        closes = bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in ("}", "")
        return closes and isinstance(decode("".join(self.pieces)), dict)


class CallAssembly:
    def __init__(self, offered: Collection[str] = ()) -> None:
        self._offered = offered
        self._drafts: list[_Draft] = []
        self._at_index: dict[int, _Draft] = {}

    def add(self, entry: dict[str, Any]) -> bool:
        """Take one entry of `tool_calls`, and say whether it held anything."""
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
        """Some servers close a streamed call by sending the whole of it again."""
        drafts = self._drafts[-1:] if index is None else [self._at_index.get(index, _Draft())]
        return any(
            d.id == call_id and d.is_whole() and "".join(d.pieces) == arguments for d in drafts
        )

    def _continued(self, index: int | None, call_id: str, name: str, text: str) -> _Draft | None:
        """The call that this entry adds to, or None if it opens another."""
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
        calls = [
            replace(
                ToolCall.read(draft.id, draft.name, whole_characters("".join(draft.pieces))),
                opaque=draft.opaque,
            )
            for draft in self._drafts
            if draft.name or draft.pieces
        ]
        return as_ended(calls, cut_off)


def as_ended(calls: list[ToolCall], cut_off: bool) -> list[ToolCall]:
    """The calls of one reply. `cut_off` says that the last was still being written."""
    if calls and cut_off:  # even valid JSON: a server may have closed it for the model
        calls[-1] = replace(calls[-1], fault=CUT_OFF)
    elif calls and calls[-1].raw and not calls[-1].raw.rstrip().endswith("}"):
        hint = "If they were cut off at the output limit, do the work in smaller pieces."
        calls[-1] = replace(calls[-1], fault=f"{calls[-1].fault} {hint}")
    return with_ids(calls)


def read_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    return ToolCall.read(str(call_id or ""), str(name or ""), arguments)


def with_ids(calls: Iterable[ToolCall]) -> list[ToolCall]:
    """Give each call of one reply an id of its own, keeping the vendor's where it will do."""
    by_id: dict[str, ToolCall] = {}
    for call in calls:
        if not call.id or call.id in by_id:
            call = replace(call, id=f"call_{os.urandom(8).hex()}")
        by_id[call.id] = call
    return list(by_id.values())


def recover_calls(reply: LLMResponse, tools: Sequence[ToolSpec]) -> LLMResponse:
    """Make calls of the complete blocks, outside code, that name one of `tools`.

    They leave the content. If a block is incomplete, or the only call is in the reasoning,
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
    # Beside parsed calls, markup is their echo: it may fill one that came empty, but adds none.
    for number, call in enumerate(calls):
        echoes = [echo for echo in leaked if echo.name == call.name]
        twins = [other for other in calls if other.name == call.name]
        if len(echoes) == len(twins) and not (call.arguments or call.fault):
            calls[number] = replace(call, arguments=echoes[twins.index(call)].arguments)
    content = _WRAPPER.sub("", "".join(kept) + reply.content[at:]).strip()
    return replace(reply, content=content, tool_calls=calls or with_ids(leaked))


def _without_markup(call: ToolCall, offered: Mapping[str, ToolSpec]) -> ToolCall:
    if call.name in offered:
        return call
    name = call.name.removeprefix("<tool_call>").partition("<")[0].strip()
    return replace(call, name=name) if name in offered else call


def _blocks(text: str) -> Iterator[tuple[int, int, str, Any]]:
    """Each block's span, tool and arguments: JSON text, pairs of texts, or None if incomplete."""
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
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
    value = decode(spelled) if ToolCall.read("", "", f'{{"v":{spelled}}}').arguments else None
    return text if value is None and spelled != "null" else value
