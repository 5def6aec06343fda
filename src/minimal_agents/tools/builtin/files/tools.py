"""The tools that read, list, search, write and edit a workspace's files."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ....contracts.scripts import MOST_FOR_A_SCRIPT, for_script
from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from ....decoding import Decoded
from ...base import Tool
from . import documents, globs
from .disk import MAX_FILE_BYTES, as_text, check_lines, read_bytes
from .file_tool import Reader, remember
from .matching import MAX_MATCHES, compile_pattern, matches, with_context
from .workspace import Paths, Workspace
from .writing import Writer

_PAGE = 8_000
_MAX_ENTRIES = 200
_SEARCH_SECONDS = 20.0
_IGNORED = "skipped because of .gitignore, unless given as path"
_GENERATED = "skipped as environments or caches, unless given as path"
_NOT_SEARCHED = "documents not searched, unless path is one of them or a glob such as *.pdf"
_GENERATED_NAMES = {
    *("node_modules", "site-packages", "__pycache__", ".tox", ".nox", ".eggs", ".hypothesis"),
    *(".ipynb_checkpoints", ".gradle", ".next", ".nuxt", ".turbo", ".parcel-cache", ".terraform"),
}
_GENERATED_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")  # files inside such a folder

_READ = ToolExample(
    {"path": "kites.csv"},
    task="What is the weight of delta in kites.csv?",
    result="name,span,weight\nbox,90,310\ndelta,140,225",
    answer="The weight of delta is 225.",
    thoughts=("I need to see kites.csv.", "The row is delta,140,225, and weight is column 3."),
)
_LIST = ToolExample(
    {"path": "trips"},
    task="Which files are in the folder trips?",
    result="trips/beach.md\ntrips/ferry.txt",
    answer="beach.md and ferry.txt.",
    thoughts=("I need the names in trips.", "I have the names."),
)
_SEARCH = ToolExample(
    {"pattern": "kite"},
    task="Who flies the kite, according to my notes?",
    result="beach.md:3: Oda flies the kite.",
    answer="Oda, says beach.md.",
    thoughts=("No file is named, so I search for a word.", "The line says that it is Oda."),
)

_APPEND = ToolExample(
    {"path": "行李.txt", "content": "帽子\n地图\n绳子\n"},
    task="在 行李.txt 末尾加上绳子。",
    after=("read_file", {"path": "行李.txt"}, "帽子\n地图"),
    result="Changed 行李.txt.",
    answer="已经加上了。",
    thoughts=(
        "I need to see 行李.txt first.",
        "It has 帽子 and 地图. write_file replaces all, so I write them again, and then 绳子.",
        "The file is written.",
    ),
)
_WRITE = ToolExample(
    {"path": "kite.txt", "content": "Buy string.\n"},
    task='Save "Buy string." as kite.txt.',
    result="Created kite.txt.",
    answer="I saved it as kite.txt.",
    thoughts=("The text is given, and the file is new.", "The file is written."),
)
_EDIT = ToolExample(
    {"path": "piers.txt", "old": "South pier\nboats: 4", "new": "South pier\nboats: 9"},
    task="In piers.txt, give the south pier 9 boats.",
    after=("read_file", {"path": "piers.txt"}, "North pier\nboats: 4\nSouth pier\nboats: 4"),
    result="Changed piers.txt.",
    answer="The south pier now has 9 boats.",
    thoughts=(
        "I need to see piers.txt first.",
        "The line to change is boats: 4. It is there twice, so I copy the line above it too.",
        "The change is made.",
    ),
)


def file_tools(workspace: str | Path, *, hidden: Paths = (), read_only: Paths = ()) -> list[Tool]:
    """Make `read_file`, `list_files`, `search`, `write_file` and `edit_file` for a folder.

    `hidden` adds paths or globs that no tool sees, and `read_only` those that none changes.
    """
    return short_tools(Files(Workspace(workspace, hidden, read_only)))


def short_tools(files: "Files") -> list[Tool]:
    """The five tools, with the few arguments and the worked examples that a small model needs."""

    async def write_file(
        path: str, content: str, context: ToolContext, encoding: str = ""
    ) -> ToolResponse:
        """Create a file, or replace all of it."""
        return await write.change(context, path=path, content=content, encoding=encoding)

    async def edit_file(
        path: str, old: str, new: str, context: ToolContext, encoding: str = ""
    ) -> ToolResponse:
        """Replace the exact text old with new in a file."""
        return await edit.change(context, path=path, old=old, new=new, encoding=encoding)

    place = files.workspace
    write = Writer(place, write_file, examples=[_APPEND, _WRITE])
    edit = Writer(place, edit_file, examples=[_EDIT])
    return [
        Reader(place, files.read_file, examples=[_READ]),
        Reader(place, files.list_files, examples=[_LIST]),
        Reader(place, files.search, examples=[_SEARCH]),
        write,
        edit,
    ]


class Files:
    """Reads, lists and searches a workspace.

    With `thorough`, as in the command, documents are read too, and environments and caches are
    skipped. `file_tools` is without it, so that a program's model reaches what it always has.
    """

    def __init__(self, workspace: Workspace, thorough: bool = False) -> None:
        self.workspace, self._thorough = workspace, thorough

    def read_file(
        self,
        context: ToolContext,
        path: str,
        start_line: int = 1,
        end_line: int = -1,
        encoding: str = "",
    ) -> ToolResponse:
        """Read a text file."""
        decoded = self.text_of(context, self.workspace.find(path), path, encoding)
        return ToolResponse.success(page_of(decoded, path, start_line, end_line, _PAGE))

    def text_of(self, context: ToolContext, real: Path, path: str, encoding: str) -> Decoded:
        if not encoding and self._is_document(real):
            try:
                return as_text(documents.text_of(real).encode(), path, "utf-8")
            except ValueError as error:
                return self._despite(error, real, path)
        raw = read_bytes(real, path)
        decoded = as_text(raw, path, encoding)
        check_lines(decoded.text, path)
        remember(context, real, raw)
        return decoded

    def _is_document(self, real: str | Path) -> bool:
        kind = documents.kind_of(real)
        return self._thorough and kind not in ("", "picture") and os.path.isfile(real)

    def _despite(self, error: ValueError, real: Path, path: str) -> Decoded:
        """Many programs export HTML or text with tabs, and name it .xls or .doc."""
        named = real.suffix.lower() in (".xls", ".doc") and real.stat().st_size <= MAX_FILE_BYTES
        if named and (raw := read_bytes(real, path)) and not raw.startswith((b"\xd0\xcf", b"PK")):
            return as_text(raw, path)
        raise documents.unreadable(path, error)

    def list_files(self, path: str = "") -> ToolResponse:
        """List files. path: "." for the workspace, or a subfolder or glob."""
        ignored, generated = list[str](), list[str]()
        if for_script.get():
            entries = self._select(path, ignored, generated)
            files = (entry for entry in entries if not entry.endswith("/"))
            return _whole_list(sorted(islice(files, MOST_FOR_A_SCRIPT + 1)), "files")
        found = list(islice(self._select(path, ignored, generated), _MAX_ENTRIES + 1))
        shown = found[:_MAX_ENTRIES]
        implied = {entry.rstrip("/").rpartition("/")[0] + "/" for entry in shown}
        lines = sorted(set(shown) - implied)
        if len(found) > _MAX_ENTRIES:
            lines.append("[There are more. Give a folder or glob as path]")
        if all(line.endswith("/") for line in lines):
            lines = (lines or ["No files."]) + _left_out(ignored, _IGNORED)
        return ToolResponse.success("\n".join(lines + _left_out(generated, _GENERATED)))

    def search(self, pattern: str, path: str = "", encoding: str = "") -> ToolResponse:
        """Find lines in files by text or regex."""
        return self.find(pattern, path, encoding, around=0)

    def find(self, pattern: str, path: str, encoding: str, around: int) -> ToolResponse:
        as_text(b"", path, encoding)  # a wrong name must fail here, or every file would be skipped
        deadline = time.monotonic() + _SEARCH_SECONDS
        matchers = compile_pattern(pattern.replace("\xa0", " "))
        lines, footer, skipped = list[str](), [], []
        ignored, generated, not_text, unopened = list[str](), list[str](), [], []
        room = MOST_FOR_A_SCRIPT + 1 if for_script.get() else MAX_MATCHES
        for entry in self._select(path, ignored, generated, whole_folders=True):
            if time.monotonic() > deadline:
                if for_script.get():
                    raise ToolError(ToolErrorCode.TIMEOUT, f"Out of time at {entry}.")
                footer.append(f"[Out of time at {entry}. Give a folder or glob as path]")
                break
            if entry.endswith("/"):
                continue
            real = os.path.join(self.workspace.root, entry)
            try:
                real = str(self.workspace.resolve(entry)) if os.path.islink(real) else real
                if not encoding and self._is_document(real):
                    # Each takes a process of its own, so they are opened only when asked for.
                    if os.path.splitext(real)[1][1:].lower() not in path.lower().partition(".")[2]:
                        unopened.append(entry)
                        continue
                    decoded = as_text(documents.text_of(Path(real)).encode(), entry, "utf-8")
                elif os.path.getsize(real) > MAX_FILE_BYTES:
                    skipped.append(entry)
                    continue
                else:
                    decoded = as_text(read_bytes(real, entry), entry, encoding)
            except ToolError as error:
                if (error.response.error_info or {})["code"] != ToolErrorCode.PERMISSION_DENIED:
                    not_text.append(entry)
                continue
            except (OSError, ValueError):
                skipped.append(entry)
                continue
            found = matches(matchers, decoded.text, entry, max(room, MAX_MATCHES))
            lines += with_context(dict(islice(found.items(), room)), decoded.text, entry, around)
            if found and decoded.notice:
                footer.append(f"[Encoding of {entry}: {decoded.encoding}]")
            if (room := room - len(found)) < 0:
                footer.append("[There are more. Narrow the pattern or path]")
                break
        if for_script.get():
            return _whole_list(lines, "lines")
        footer += _left_out(skipped, "too large or unreadable, so not searched")
        footer += _left_out(unopened, _NOT_SEARCHED) + _left_out(generated, _GENERATED)
        if not lines:
            footer += _left_out(not_text, "not text, so not searched")
            footer += _left_out(ignored, _IGNORED)
        return ToolResponse.success("\n".join((lines or ["No matches."]) + footer))

    def _select(
        self, path: str, ignored: list[str], generated: list[str], whole_folders: bool = False
    ) -> Iterator[str]:
        """The entries that a file, a folder or a glob stands for. Fills both lists as it goes."""
        workspace = self.workspace
        if not globs.SPECIAL.search(path) or os.path.exists(real := workspace.resolve(path)):
            real = workspace.find(path)
            yield from (
                self._walk(real, path, ignored, generated)
                if real.is_dir()
                else [workspace.relative(real)]
            )
            return
        # Braces are expanded after the path is resolved, so they cannot leave what a rule allowed.
        folder = next(parent for parent in real.parents if os.path.isdir(parent))
        start = "" if folder == workspace.root else f"{workspace.relative(folder)}/"
        if os.path.isabs(path) or path.startswith(("./", ".\\")):
            start = "/" + start.removeprefix("/")
        wanted = globs.compile_glob(start, real.relative_to(folder).as_posix())
        matched, passed_over = set[str](), list[str]()
        for entry in self._walk(folder, path, passed_over, generated):
            parent = entry.rstrip("/").rpartition("/")[0] + "/"
            if (whole_folders and parent in matched) or wanted.verdict(entry):
                matched.add(entry)
                yield entry
        for entry in passed_over:
            parent = entry.rpartition("/")[0] + "/"
            if entry.endswith("/") or parent in matched or wanted.verdict(entry):
                ignored.append(entry)
        if not matched:
            globs.refuse_other_syntax(path)

    def _walk(
        self, folder: Path, path: str, ignored: list[str], generated: list[str]
    ) -> Iterator[str]:
        def is_generated(entry: str) -> bool:
            name, real = entry.rstrip("/").rpartition("/")[2], self.workspace.root / entry
            marks = (os.path.lexists(real / mark) for mark in _GENERATED_MARKS)
            return name not in path.split("/") and (name in _GENERATED_NAMES or any(marks))

        skipped: tuple[str, ...] = ()
        for entry in self.workspace.walk(folder, ignored):
            if entry.startswith(skipped):
                continue
            if self._thorough and entry.endswith("/") and is_generated(entry):
                generated.append(entry)
                skipped = tuple(generated)
            else:
                yield entry


def page_of(
    decoded: Decoded,
    path: str,
    start_line: int,
    end_line: int,
    size: int,
    numbered: bool = False,
    fits: Callable[[str], bool] = bool,
) -> str:
    """As many whole lines of a range as `size` characters and `fits` allow, and at least one."""
    if for_script.get() and ((start_line, end_line) == (1, -1) or not decoded.text):
        return decoded.text
    if not decoded.text:
        return "[The file is empty]"
    lines = decoded.text.removesuffix("\n").split("\n")
    first = start_line or 1
    first = first if first > 0 else max(1, len(lines) + first + 1)
    last = min(end_line, len(lines)) if end_line > 0 else len(lines)
    if first > last:
        message = f"{path} has lines 1 to {len(lines)}, and that range holds none of them."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    if for_script.get():
        return "\n".join(lines[first - 1 : last])
    end, used = first, len(lines[first - 1])
    while end < last and (used := used + len(lines[end]) + 2) <= size:
        end += 1
    while True:
        page = "\n".join(f"{n}|" * numbered + lines[n - 1] for n in range(first, end + 1))
        if (first, end) != (1, len(lines)):
            onward = f". Next: start_line={end + 1}" if end < len(lines) else ""
            page += f"\n[Lines {first}-{end} of {len(lines)}{onward}]"
        if end == first or fits(page + decoded.notice or " "):
            return page + decoded.notice
        end = first + (end - first) * 4 // 5


def _whole_list(items: list[str], noun: str) -> ToolResponse:
    if len(items) > MOST_FOR_A_SCRIPT:
        message = f"There are more than {MOST_FOR_A_SCRIPT:,} {noun}. Give a narrower path."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    return ToolResponse.success("\n".join(items), {"output": items})


def _left_out(entries: list[str], why: str) -> list[str]:
    return [f"[{len(entries)} {why}: {', '.join(entries[:5])}]"] if entries else []
