"""Tool calls that a model wrote as text, in the markup of its family, and no server parsed."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ..contracts.messages import LLMResponse, ToolCall
from ..contracts.tools import ToolSpec
from .call_assembly import with_ids
from .tool_menu import simplified
from .wire_json import decode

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
