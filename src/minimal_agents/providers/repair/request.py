"""Repairs a request's messages, tool names and tool schemas so that strict servers accept them."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from ...contracts.messages import Image, Message
from ...contracts.text import as_text
from ..profiles import Profile
from ..wire_json import decode, encode

_BLOCK_BYTES = 2**16
_NO_RESULT = "No result was recorded for this call."
_PORTABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
RESULTS_SEEN = Message("assistant", "I have the results.")

Turn = list[Message]  # one message, and after it the result of each call that it makes
_LEGAL_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}")
_UNIONS = ("anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "not", *_UNIONS)
_DROPPED = ("$ref", "$defs", "definitions", "$schema", "$id", "discriminator")
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
_LARGEST_BOUND = 200  # a grammar writes out each repetition
_MAX_REFS, _MAX_DEPTH = 200, 32


def system_text(messages: Sequence[Message]) -> str:
    """Return the text of the leading system messages, joined."""
    leading = takewhile(lambda message: message.role == "system", messages)
    return "\n\n".join(message.content for message in leading if message.content)


def _with_valid_start(messages: list[Message]) -> list[Message]:
    """Ensure at most one leading system message and at least one user message, for templates."""
    start = next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))
    has_user = any(message.role == "user" for message in messages)
    if start < 2 and has_user:
        return messages
    system = [Message("system", system_text(messages))] if start else []
    return [*system, *([] if has_user else [Message("user", "Go ahead.")]), *messages[start:]]


def plain_result(content: str, after_a_mistake: str = "") -> str | None:
    """Return a result without its JSON wrapper, which a small model copies. None if it has none."""
    result = decode(content)
    if not (
        isinstance(result, dict)
        and result.get("status") in ("success", "error")
        and result.keys() <= {"status", "text", "data", "error", "warning"}
    ):
        return None
    error = result.get("error")
    advice = error.get("suggestion") if isinstance(error, dict) else error
    parts = [result.get("text"), result.get("data"), advice, result.get("warning")]
    if isinstance(error, dict) and error.get("code") in ("invalid_input", "not_found"):
        parts.insert(1, after_a_mistake)  # the model copies what comes last: the advice
    label = "Result" if result["status"] == "success" else "Error"
    return f"{label}: " + ("\n".join(as_text(part) for part in parts if part) or "(empty)")


def with_calls_as_text(turn: Turn) -> list[Turn]:
    """Write a turn's calls in its text, and its results as the user's, which any template shows."""
    first, *results = turn
    calls = (as_text({"name": call.name, "arguments": call.arguments}) for call in first.tool_calls)
    lines = [first.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    images = tuple(image for result in results for image in result.images)
    return [
        [replace(first, content="\n".join(filter(None, lines)), tool_calls=())],
        [Message("user", "\n\n".join(result.content for result in results), images=images)],
    ]


def with_one_call_each(turn: Turn) -> list[Turn]:
    """Split a turn, for a template that takes only one call in a message."""
    first, *results = turn
    return [
        [replace(Message("assistant", "") if number else first, tool_calls=(call,)), result]
        for number, (call, result) in enumerate(zip(first.tool_calls, results, strict=True))
    ]


def _as_user_text(result: Message) -> Message:
    text = f"Result of {result.name or 'a tool'}:\n{result.content}"
    return Message("user", text, images=result.images)


class EncodedHistory:
    """Repairs and encodes a transcript's messages, and caches them for its next request."""

    def __init__(
        self,
        items: Callable[[Turn], list[Any]],
        origin: str = "",
        profile: Profile | None = None,
        refused: frozenset[Image] = frozenset(),
    ) -> None:
        self._items, self._origin = items, origin
        self.profile, self.refused = profile or Profile(), refused
        self._seen: list[Message] = []
        self._done = 0
        self._blocks: list[bytes] = []
        self._first_use: dict[str, tuple[int, int]] = {}

    def blocks(self, transcript: Sequence[Message]) -> list[bytes]:
        """Return the encoded items in blocks. Joining them would copy the history at every step."""
        given = transcript if isinstance(transcript, list) else list(transcript)
        messages = _with_valid_start(given)
        self._seen += messages[len(self._seen) :]
        if self._seen != messages:  # identical objects compare by address alone
            self._seen, self._done, self._blocks, self._first_use = list(messages), 0, [], {}
        complete = max(self._done, _first_incomplete(messages))
        self._append(self._blocks, messages, self._done, complete)
        self._done, blocks = complete, list(self._blocks)
        self._append(blocks, messages, complete, len(messages))
        return blocks

    def _append(self, blocks: list[bytes], messages: list[Message], start: int, end: int) -> None:
        if start == end:
            return
        turns = self._repaired(messages, start, end)
        if self.profile.answers_results:
            turns = _with_results_answered(turns, _follows_results(messages, start))
        items = b",".join(encode(item) for turn in turns for item in self._items(turn))
        if items and blocks and len(blocks[-1]) < _BLOCK_BYTES:
            blocks[-1] += b"," + items
        elif items:
            blocks.append(b"," + items if blocks else items)

    def _repaired(self, messages: list[Message], at: int, end: int) -> Iterator[Turn]:
        """Yield turns in which each call has exactly one result. Skip empty assistant messages."""
        while at < end:
            message, after = self._for_this_model(messages[at]), at + 1
            if message.tool_calls:
                while after < end and messages[after].role == "tool":
                    after += 1
                results = [*map(self._for_this_model, messages[at + 1 : after])]
                yield from self._paired(message, results, at)
            elif message.role == "tool":
                yield [_as_user_text(message)]
            elif message.role == "system" and at:
                yield [replace(message, role="user")]
            elif message.role != "assistant" or message.content.strip():
                yield [message]
            at = after

    def _for_this_model(self, message: Message) -> Message:
        if message.role == "tool" and self.profile.plain_results:
            message = replace(message, content=plain_result(message.content) or message.content)
        if hidden := [i for i in message.images if not self.profile.images or i in self.refused]:
            why = " (not shown: the server refused it)" if self.profile.images else ""
            text = "\n".join(filter(None, (message.content, *(i.marker + why for i in hidden))))
            shown = tuple(image for image in message.images if image not in hidden)
            message = replace(message, content=text, images=shown)
        if message.role == "assistant" and message.origin != self._origin:
            calls = tuple(replace(call, opaque=None) for call in message.tool_calls)
            message = replace(message, reasoning="", opaque=None, tool_calls=calls)
        return message

    def _paired(self, message: Message, results: list[Message], place: int) -> Iterator[Turn]:
        calls, answers = list(message.tool_calls), list[Message]()
        for number, call in enumerate(calls):
            result = next((r for r in results if (r.tool_call_id or "") in (call.id, "")), None)
            if result is None:
                result = Message("tool", _NO_RESULT)
            else:
                results.remove(result)
            is_first = self._first_use.setdefault(call.id, (place, number)) == (place, number)
            if message.origin == self._origin:  # a server expects its own ids, in any form
                stays = bool(call.id) and all(call.id != other.id for other in calls[:number])
            else:
                stays = is_first and bool(_PORTABLE_ID.fullmatch(call.id))
            call_id = call.id if stays else f"call_{place}_{number}"
            if self.profile.short_ids and not _SHORT_ID.fullmatch(call_id):
                call_id = f"{place:06x}{number:03x}"
            name = legal_name(call.name or "unnamed")
            calls[number] = replace(call, id=call_id, name=name)
            answers.append(replace(result, tool_call_id=call_id, name=name))
        yield [replace(message, tool_calls=tuple(calls)), *answers]
        yield from ([_as_user_text(result)] for result in results)


def _follows_results(messages: list[Message], at: int) -> bool:
    for before in range(at - 1, -1, -1):
        message = messages[before]
        if message.role != "assistant" or message.tool_calls or message.content.strip():
            return message.role == "tool" or bool(message.tool_calls)
    return False


def _with_results_answered(turns: Iterator[Turn], after_results: bool) -> Iterator[Turn]:
    """Put an assistant message between a tool result and a user message."""
    for turn in turns:
        if after_results and turn[0].role == "user":
            yield [RESULTS_SEEN]
        yield turn
        after_results = len(turn) > 1


def _first_incomplete(transcript: Sequence[Message]) -> int:
    """Return the index of a last turn that still lacks tool results, or the transcript's length."""
    at = len(transcript) - 1
    while at > 0 and transcript[at].role == "tool":
        at -= 1
    if at < 0 or not transcript[at].tool_calls:
        return len(transcript)
    answered = [result.tool_call_id for result in transcript[at + 1 :]]
    return len(transcript) if answered == [call.id for call in transcript[at].tool_calls] else at


def legal_name(name: str) -> str:
    """Return a tool name that every vendor accepts. It is stable, so past calls still match."""
    if _LEGAL_NAME.fullmatch(name):
        return name
    stem = re.sub(r"[^a-zA-Z0-9_-]+", "_", name).strip("_")
    stem = stem if stem[:1].isalpha() else f"tool_{stem}".rstrip("_")
    return f"{stem[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def simplified(schema: dict[str, Any], level: str) -> dict[str, Any]:
    """Return a tool's schema as one object with properties. Validation still uses the original.

    The level "simple" also inlines references and writes types in one form. The level "grammar"
    also drops patterns and large bounds.
    """
    if level != "whole" or any(key in schema for key in ("$ref", *_UNIONS)):
        schema = _normalised(schema, level == "grammar")
    root = {key: value for key, value in schema.items() if key not in _UNIONS}
    root |= {"type": "object", "properties": dict(root.get("properties") or {})}
    for union in _UNIONS:
        branches = [simplified(branch, "whole") for branch in schema.get(union, ())]
        for name, value in (item for branch in branches for item in branch["properties"].items()):
            if (known := root["properties"].setdefault(name, value)) != value and union != "allOf":
                root["properties"][name] = {"anyOf": [*known.get("anyOf", [known]), value]}
        needs = [set(branch.get("required", ())) for branch in branches]
        if needs and (needed := (set.union if union == "allOf" else set.intersection)(*needs)):
            root["required"] = sorted(needed.union(root.get("required", ())))
    return root


def _normalised(root: dict[str, Any], grammar: bool) -> dict[str, Any]:
    refs_left = _MAX_REFS

    def walk(node: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal refs_left
        if isinstance(node, list):
            return [walk(item, within, depth) for item in node]
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return {}
        if isinstance(ref := node.get("$ref"), str) and ref not in within and refs_left:
            refs_left -= 1
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return walk(_target(root, ref) | beside, (*within, ref), depth + 1)
        plain = {key: value for key, value in node.items() if key not in _DROPPED}
        for key, value in list(plain.items()):
            if key in _NAMED and isinstance(value, dict):
                plain[key] = {name: walk(part, within, depth + 1) for name, part in value.items()}
            elif key in _NESTED and not (key == "additionalProperties" and isinstance(value, bool)):
                plain[key] = walk(value, within, depth + 1)
            elif grammar and (key == "pattern" or (key in _BOUNDS and value > _LARGEST_BOUND)):
                del plain[key]
        if isinstance(kinds := plain.get("type"), list):
            kinds = [kind for kind in kinds if kind != "null"] or ["null"]
            plain["type"] = kinds[0]
            if kinds[1:]:
                plain.setdefault("anyOf", [{"type": kind} for kind in kinds])
        if "anyOf" in plain and (kind := plain.pop("type", None)):
            plain["anyOf"] = [{"type": kind, **branch} for branch in plain["anyOf"]]
        if plain.get("type") == "object" and "properties" not in plain:
            plain = {"properties": {}, "additionalProperties": True, **plain}
        return plain

    return dict(walk(root, ("#",), 0))


def _target(root: Any, ref: str) -> dict[str, Any]:
    for part in ref.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(at): item for at, item in enumerate(root)}
        root = root.get(key) if isinstance(root, dict) else None
    return root if isinstance(root, dict) and ref.startswith("#/") else {}
