"""Whole tool calls from streamed fragments, however a server numbers and labels them."""

import json
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ..contracts.messages import ToolCall
from .wire_json import decode, whole_characters

CUT_OFF = (
    "The reply reached the output limit during this call, so it was not run. "
    "Do the work in smaller pieces."
)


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
