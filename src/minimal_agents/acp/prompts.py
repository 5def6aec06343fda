"""Reads an editor's prompt: its text, pictures, and the files that it attaches or names."""

import base64
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from acp import schema

from ..contracts.errors import ConfigError
from ..contracts.messages import Image
from ..contracts.text import fenced
from ..decoding import decode


def read_prompt(blocks: Sequence[object], workspace: Path) -> tuple[str, list[Image]]:
    """Return the message and its pictures. Attached files follow what the user typed."""
    typed, attached, images = "", list[str](), list[Image]()
    for block in blocks:
        part = block.resource if isinstance(block, schema.EmbeddedResourceContentBlock) else block
        if isinstance(part, schema.TextContentBlock):
            typed = _joined(typed, part.text)
        elif isinstance(part, schema.ImageContentBlock):
            images.append(Image.from_bytes(_bytes(part.data)))
        elif isinstance(part, schema.ResourceContentBlock):
            typed = _joined(typed, _name(part.uri, workspace))
        elif isinstance(part, schema.TextResourceContents | schema.BlobResourceContents):
            typed = _joined(typed, name := _name(part.uri, workspace))
            if isinstance(part, schema.TextResourceContents):
                attached.append(f"{name}:\n{fenced(part.text)}")
            elif (part.mime_type or "").startswith("image/"):
                images.append(Image.from_bytes(_bytes(part.blob)))
            elif decoded := decode(_bytes(part.blob)):
                attached.append(f"{name}:\n{fenced(decoded.text)}")
            else:
                raise ConfigError(f"{name} is not text or a picture. Name its path instead.")
        else:
            raise ConfigError("A message may hold text, pictures and files, but no audio.")
    text = "\n\n".join([typed, *attached]).strip() or " ".join(image.marker for image in images)
    if not text:
        raise ConfigError("The message is empty.")
    return text, images


def _joined(before: str, after: str) -> str:
    return before + " " * bool(before[-1:].strip() and after[:1].strip()) + after


def _bytes(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise ConfigError(f"An attachment is not valid base64: {error}.") from None


def _name(uri: str, workspace: Path) -> str:
    """Name a file as the file tools take it. A fragment, such as a range of lines, is kept."""
    if not uri.startswith("file:///"):
        return uri
    parts = urlsplit(uri)
    path = Path(url2pathname(parts.path))
    name = path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else str(path)
    return f"{name}#{parts.fragment}" if parts.fragment else name
