"""Paging through a result that was too long to show whole."""

import re

from ..contracts.text import as_text
from ..contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from .function import tool

_PAGE = 4_000
_LEAD = 200  # characters shown before a found text
_EXAMPLE = ToolExample(
    {"name": "a7", "find": "lantern"},
    task="What does the rest of a7 say about the lantern?",
    result="The lantern is green.",
    answer="It is green.",
)


@tool(risk="read", max_output=_PAGE + 500, examples=[_EXAMPLE])
def read_artifact(name: str, context: ToolContext, offset: int = 0, find: str = "") -> ToolResponse:
    """Read more of a result that was cut."""
    text = context.artifact(name)
    if text is None:
        advice = "Use the name given in the result that was cut."
        raise ToolError(ToolErrorCode.NOT_FOUND, f"No artifact is named {name}.", suggestion=advice)
    if not 0 <= offset < max(len(text), 1):
        message = f"offset must be from 0 to {len(text) - 1}, and is {offset}."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    if find:
        found = re.compile(re.escape(find), re.IGNORECASE).search(text, offset)
        if found is None:
            return ToolResponse.success(f"That text does not occur from offset {offset} on.")
        offset = max(offset, found.start() - _LEAD)
    page = text[offset : offset + _PAGE]
    fits = getattr(context, "fits", bool)  # a page that was cut again would lose its middle
    while len(escaped := as_text([page])) > _PAGE + 200 or not fits(escaped):
        page = page[: len(page) * 3 // 4]
    end = offset + len(page)
    onward = f"Next page: offset={end}" if end < len(text) else "The end"
    return ToolResponse.success(f"{page}\n[Characters {offset}-{end} of {len(text)}. {onward}]")
