"""Finds what a sandbox must show of a package mirror that is a local folder."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from .toolchains import links_to, real

_LINK = re.compile(r"""href=["'](?:file://)?([^"'#?:]+)["'#?]""", re.IGNORECASE)
_PACKAGE = re.compile(r".*\.(whl|zip|egg|tgz|tar\.(gz|bz2|xz))(\.metadata|\.asc)?")
_MAX_PAGES = 2_000
_MAX_CHECKED = 20_000  # names in a folder of packages
_MAX_SINGLE_FILES = 500  # each is a mount


def paths_to_show(variables: Mapping[str, str], writable: Sequence[Path]) -> list[Path]:
    """Return the folders that pip's and uv's settings name, and the packages that they link to.

    A mirror that a command can write is left out, or the command could choose what is mounted.
    """
    named = [v for name, v in variables.items() if re.match("(PIP|UV)_.*(INDEX|LINKS)", name)]
    paths = {Path(unquote(word.removeprefix("file://"))) for word in " ".join(named).split()}
    mirrors = [
        path
        for path in paths
        if path.is_absolute()
        and not any(p.is_relative_to(w) for p in (*links_to(path), real(path)) for w in writable)
    ]
    return [*mirrors, *(path for mirror in mirrors for path in _linked_from(mirror))]


def _linked_from(index: Path) -> Iterator[Path]:
    """Yield each folder that an index links into. Of one that holds more, yield only packages."""
    groups: dict[str, list[str]] = {}  # by the first folder that is not on the way to the index
    for package in _packages_outside(str(index)):
        shared = os.path.commonpath([index, package])
        branch = package[len(shared) :].lstrip("/").partition("/")[0]
        groups.setdefault(os.path.join(shared, branch), []).append(package)
    single = list[str]()
    for packages in groups.values():
        folder = os.path.commonpath([os.path.dirname(package) for package in packages])
        names = (name for _, _, files in os.walk(folder) for name in files)
        if all(map(_PACKAGE.fullmatch, islice(names, _MAX_CHECKED))):
            yield Path(folder)
        else:
            single += packages
    yield from map(Path, single[:_MAX_SINGLE_FILES])


def _packages_outside(index: str) -> Iterator[str]:
    inside = (f"{index}/", f"{real(index)}/")
    with contextlib.suppress(OSError), os.scandir(index) as projects:
        for project in islice(projects, _MAX_PAGES):
            with contextlib.suppress(OSError, ValueError):
                page = Path(project.path, "index.html").read_text("utf-8", "replace")
                for link in _LINK.findall(page):
                    path = os.path.normpath(os.path.join(project.path, unquote(link)))
                    path = os.path.realpath(path) if path.startswith(inside) else path
                    if _PACKAGE.fullmatch(path) and not path.startswith(inside):
                        yield path
