"""`@path` in a message: completes the path, and attaches the file, the folder or the picture."""

import os
import re
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from ...context.attachments import read_images
from ...contracts.errors import ConfigError
from ...contracts.messages import Image
from ...contracts.tools import ToolError
from ...permission.policy import Policy
from ...tools.builtin.files.menu import file_and_data_tools
from ...tools.builtin.files.workspace import Paths, Workspace
from ...tools.direct import run_directly
from ..output import escape_controls

_MENTION = re.compile(r'(?<![A-Za-z0-9_])@(?:"([^"\n]+)"|([^\s"@]{1,500}))')  # no mail address
_BEING_TYPED = re.compile(r'(?<![A-Za-z0-9_])@"?([^\s"@]*)\Z')
# A path may end before punctuation, or before a word of a script that is written with no spaces.
_POSSIBLE_END = re.compile(r"(?=[^\w./~-]|[^\x00-\x7f]|\.(?!\w)|\Z)")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_MOST_FILES = 20  # in one message
_MOST_LISTED, _MOST_OFFERED = 20_000, 50
_LIST_SECONDS = 10  # for how long a list of the workspace is used


class Attached(NamedTuple):
    text: str  # to follow the message
    images: list[Image]
    notes: list[str]  # for the person


class Attachments:
    """Reads what a message names as the file tools would, so the same files stay hidden."""

    def __init__(self, root: Path, hidden: Paths, extra: Paths = ()) -> None:
        self._root, self._hidden, self._extra = root, hidden, extra
        self._workspace = Workspace(root, hidden, extra=extra)
        self._listed: tuple[float, list[str]] | None = None

    def read(self, message: str, policy: Policy) -> Attached:
        paths = list(dict.fromkeys(filter(None, map(self._path_of, _MENTION.finditer(message)))))
        if len(paths) > _MOST_FILES:
            raise ConfigError(f"A message can attach {_MOST_FILES} files. Name their folder.")
        text, images, notes = "", list[Image](), []
        for path in paths:
            try:
                content, pictures = self._content(path, policy)
            except (ConfigError, ToolError) as error:
                notes.append(f"Not attached: {error}")
                continue
            images += pictures
            text += f'\n\n<file path="{path}">\n{content}\n</file>' if content else ""
            notes.append(f"Attached {path}")
        return Attached(text, images, notes)

    def _path_of(self, mention: re.Match[str]) -> str:
        """Return the longest start of a mention that exists. `@property` names no file."""
        typed = mention[1] or mention[2]
        ends = [len(typed)] if mention[1] else [e.start() for e in _POSSIBLE_END.finditer(typed)]
        paths = (typed[:end] for end in reversed(ends) if end)
        return next((p for p in paths if os.path.exists(self._root / os.path.expanduser(p))), "")

    def _content(self, path: str, policy: Policy) -> tuple[str, tuple[Image, ...]]:
        place, root = self._root / os.path.expanduser(path), self._workspace.root
        is_picture = path.lower().endswith(_PICTURES) and place.is_file()
        spellings = Path(os.path.abspath(place)), Path(os.path.realpath(place))
        folders = [folder.root for folder in (self._workspace, *self._workspace.extra)]
        if is_picture and not any(p.is_relative_to(f) for p in spellings for f in folders):
            return "", read_images(place)  # such as a screenshot
        real = self._workspace.resolve(path)
        name = "list_files" if real.is_dir() else "read_file"
        tools = file_and_data_tools(root, full=False, hidden=self._hidden, extra=self._extra)
        tool = next(tool for tool in tools if tool.name == name)
        verdict = policy.judge(tool, {"path": self._workspace.relative(real)})
        if verdict.action == "deny":
            raise ConfigError(f"{verdict.rule} covers {path}.")
        if is_picture:
            return "", read_images(real)
        if not (response := run_directly(tool, {"path": path})).ok:
            raise ConfigError(response.text)
        return response.text, response.images

    def matching(self, typed: str) -> list[str]:
        """Return the paths that contain this text, first those whose name starts with it."""
        if not self._listed or time.monotonic() - self._listed[0] > _LIST_SECONDS:
            paths = islice(self._workspace.walk(self._workspace.root), _MOST_LISTED)
            self._listed = time.monotonic(), [path for path in paths if path.isprintable()]
        wanted = typed.lower()

        def rank(path: str) -> tuple[bool, bool]:
            return not path.startswith(typed), not Path(path).name.lower().startswith(wanted)

        found = (path for path in self._listed[1] if wanted in path.lower() and path != typed)
        return sorted(found, key=rank)[:_MOST_OFFERED]


def mention_of(path: str) -> str:
    return f'@"{path}"' if re.search(r"[\s@]", path) else f"@{path}"


def as_mention(pasted: str) -> str:
    """Turn a picture's path, which a terminal pastes when a file is dropped, into a mention."""
    path = pasted.strip().strip("'\"")
    path = path if os.name == "nt" else re.sub(r"\\(.)", r"\1", path)
    is_picture = os.path.isabs(path) and path.lower().endswith(_PICTURES) and os.path.isfile(path)
    return f"{mention_of(path)} " if is_picture else ""


class Completions(Completer):
    """Completes a slash command at the start of a message, and `@path` anywhere in it."""

    def __init__(
        self, commands: Callable[[], dict[str, str]], paths: Callable[[str], list[str]]
    ) -> None:
        self._commands, self._paths = commands, paths

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        if re.fullmatch(r"/[\w-]*", before):
            for name, meaning in self._commands().items():
                if name.startswith(before):
                    yield Completion(name, -len(before), display_meta=escape_controls(meaning))
        elif found := _BEING_TYPED.search(document.current_line_before_cursor):
            for path in self._paths(found[1]):
                yield Completion(mention_of(path), -len(found[0]), display=path)
