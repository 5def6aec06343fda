"""What a server answers, as a response that a model can read."""

import base64
import json
from typing import Any

from msgspec.structs import replace

from ..contracts.images import Image
from ..contracts.text import as_text
from ..contracts.tools import ToolErrorCode, ToolResponse


def tool_response(result: dict[str, Any]) -> ToolResponse:
    texts = [block_text(block) for block in result.get("content", ())]
    text, structured = "\n".join(texts), result.get("structuredContent")
    data: dict[str, Any] = {}
    if structured is not None and not _restates(structured, texts):
        data = structured if isinstance(structured, dict) else {"output": structured}
        text = text or as_text(structured)
    if result.get("isError"):
        message = text or "The tool failed and gave no reason."
        return ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message, data=data)
    response = ToolResponse.success(text or "The tool returned nothing.", data)
    return replace(response, images=tuple(filter(None, map(_image, result.get("content", ())))))


def _image(block: dict[str, Any]) -> Image | None:
    try:
        return (
            Image.from_bytes(base64.b64decode(block["data"])) if block["type"] == "image" else None
        )
    except (ValueError, KeyError):  # not a picture that vendors take, so the marker must do
        return None


def block_text(block: dict[str, Any]) -> str:
    """A content block or a resource's contents as text. Binary data becomes a short marker."""
    block = block.get("resource", block)
    if "text" in block:
        return str(block["text"])
    if block.get("type") == "resource_link":
        return f"[resource {block.get('name', '')}: {block['uri']}]"
    size = len((block.get("data") or block.get("blob") or "").rstrip("=")) * 3 // 4
    return f"[{block.get('mimeType', 'binary data')}, {size} bytes]"


def _restates(structured: Any, texts: list[str]) -> bool:
    """Servers send most values twice, and Python ones wrap a plain value as {"result": value}."""
    parsed = [_parsed(text) for text in texts]
    forms = [*texts, *parsed, texts, parsed] if texts else []
    return any(structured in (form, {"result": form}) for form in forms)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
