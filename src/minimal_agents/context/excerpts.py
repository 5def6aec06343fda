"""Cuts a long result down to what a model can afford to read."""

import json

from msgspec.structs import replace

from ..contracts.text import as_text
from ..contracts.tools import ToolResponse


def whole_text(response: ToolResponse) -> str:
    """Everything that the model would have read, as text to page through."""
    shown = json.loads(response.to_message())
    return "\n".join(as_text(shown[part]) for part in ("text", "data") if shown.get(part))


def excerpt(response: ToolResponse, whole: str, artifact: str, budget: int) -> ToolResponse:
    """A one-line summary, the start and the end, since failures tend to be reported last."""
    summary = (
        f"[Long result: {len(whole):,} characters in {whole.count(chr(10)) + 1:,} lines, cut "
        f'here. read_artifact(name="{artifact}") pages through all of it.]'
    )
    room = min(budget, len(whole))
    while True:
        head, tail = whole[: room - room // 5], whole[len(whole) - room // 5 :]
        text = f"{summary}\n{head}\n[... cut at offset {len(head)} ...]\n{tail}"
        info = response.error_info and {**response.error_info, "message": summary}
        cut = replace(response, text=text, data={}, error_info=info)
        size = len(cut.to_message())  # escapes make it longer than the text
        if size <= budget or not room:
            return cut
        room = room * budget // size - 1 if room * budget >= size else 0
