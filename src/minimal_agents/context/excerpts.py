"""Cuts a long tool result to a number of characters."""

import json

from msgspec.structs import replace

from ..contracts.text import as_text
from ..contracts.tools import ToolResponse


def whole_text(response: ToolResponse) -> str:
    """Return everything that the model would have read, as text to page through."""
    shown = json.loads(response.to_message())
    return "\n".join(as_text(shown[part]) for part in ("text", "data") if shown.get(part))


def excerpt(response: ToolResponse, whole: str, artifact: str, budget: int) -> ToolResponse:
    """Keep a result's start and end under a heading. Failures tend to be reported last."""
    summary = (
        f"[Long result: {len(whole):,} characters in {whole.count(chr(10)) + 1:,} lines, cut "
        f'here. read_artifact(name="{artifact}") pages through all of it.]'
    )
    shown = min(budget, len(whole))
    while True:
        head, tail = whole[: shown - shown // 5], whole[len(whole) - shown // 5 :]
        text = f"{summary}\n{head}\n[... cut at offset {len(head)} ...]\n{tail}"
        info = response.error_info and {**response.error_info, "message": summary}
        cut = replace(response, text=text, data={}, error_info=info)
        size = len(cut.to_message())  # escapes make it longer than the text
        if size <= budget or not shown:
            return cut
        shown = shown * budget // size - 1 if shown * budget >= size else 0
