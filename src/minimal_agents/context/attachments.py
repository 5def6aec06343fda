"""Reads the pictures that come with a run's input."""

import os
from collections.abc import Iterable

from ..contracts.errors import ConfigError
from ..contracts.messages import MAX_IMAGE_BYTES, Image
from ..paths import resolved

Picture = Image | bytes | str | os.PathLike[str]


def read_images(given: Picture | Iterable[Picture]) -> tuple[Image, ...]:
    """Each is a path, a URL, the bytes of a file, or an `Image`."""
    many = [given] if isinstance(given, Image | bytes | str | os.PathLike) else given
    return tuple(map(_read, many))


def _read(picture: Picture) -> Image:
    if isinstance(picture, Image):
        return picture
    if isinstance(picture, bytes):
        return Image.from_bytes(picture)
    if isinstance(picture, str) and picture.startswith(("data:image/", "http://", "https://")):
        return Image(picture)
    try:
        with resolved(picture).open("rb") as file:
            return Image.from_bytes(file.read(MAX_IMAGE_BYTES + 1))
    except (OSError, ConfigError) as error:
        raise ConfigError(f"Cannot attach {os.fspath(picture)}: {error}") from error
