"""The tools that read, list, search, write and edit a workspace's files."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from ....decoding import Decoded
from ....threads import in_thread
from ...base import Tool
from ...function import FunctionTool
from . import globs, snapshots
from .disk import MAX_FILE_BYTES, as_text, check_lines, diff, edited, read_bytes, replace_file
from .snapshots import name_of
from .workspace import Paths, Workspace

_PAGE = 8_000
_MAX_ENTRIES = 200
_MAX_MATCHES = 50
_MAX_LINE = 200
_MAX_PATTERN = 1_000
_MAX_REPEATS = 100_000
_RECURSION = re.compile(r"(?<!\\)\(\?(?:R|[-+]?\d|&|P[>&])")
_SEARCH_SECONDS = 20.0
_SECONDS_PER_FILE = 2.0
_IGNORED = "skipped because of .gitignore, unless given as path"

_READ = ToolExample(
    {"path": "ferry.txt"},
    task="When does the ferry leave, according to ferry.txt?",
    result="Pier 2.\nThe ferry leaves at 9:40.\nNo bicycles.",
    answer="At 9:40.",
)
_READ_TABLE = ToolExample(
    {"path": "kites.csv"},
    task="kites.csv 里 delta 的 weight 是多少？",
    result="name,span,weight\nbox,90,310\ndelta,140,225\nsled,75,180",
    answer="是 225。",
)
_LIST = ToolExample(
    {"path": "."},
    task="Which files are here?",
    result="beach.md\nferry.txt",
    answer="beach.md and ferry.txt.",
)
_SEARCH = ToolExample(
    {"pattern": "kite"},
    task="Where in my files is the kite mentioned?",
    result="beach.md:3: Oda flies the kite.",
    answer="In beach.md: Oda flies the kite.",
)

_MAX_LOGGED_DIFF = 20_000
# Neither example starts with a read, or a small model would learn to write after every read.
_WRITE = ToolExample(
    {"path": "kite.txt", "content": "Buy string.\n"},
    task='Save "Buy string." as kite.txt.',
    result="Created kite.txt.",
    answer="Saved.",
)
_EDIT = ToolExample(
    {"path": "ferry.txt", "old": "9:40", "new": "10:15"},
    task="In ferry.txt, change 9:40 to 10:15.",
    result="Changed ferry.txt.",
    answer="Changed.",
)


def file_tools(workspace: str | Path, *, hidden: Paths = (), read_only: Paths = ()) -> list[Tool]:
    """Make `read_file`, `list_files`, `search`, `write_file` and `edit_file` for a folder.

    `hidden` adds paths or globs that no tool sees, and `read_only` those that none changes.
    """
    place = Workspace(workspace, hidden, read_only)
    files = _Files(place)
    return [
        _Reader(place, files.read_file, risk="read", examples=[_READ, _READ_TABLE]),
        _Reader(place, files.list_files, risk="read", examples=[_LIST]),
        _Reader(place, files.search, risk="read", examples=[_SEARCH]),
        *_writers(place),
    ]


class _Files:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def read_file(
        self,
        context: ToolContext,
        path: str,
        start_line: int = 1,
        end_line: int = -1,
        encoding: str = "",
    ) -> ToolResponse:
        """Read a text file."""
        real = self._workspace.find(path)
        raw = read_bytes(real, path)
        decoded = as_text(raw, path, encoding)
        check_lines(decoded.text, path)
        _remember(context, real, raw)
        if not decoded.text:
            return ToolResponse.success("[The file is empty]")
        lines = decoded.text.removesuffix("\n").split("\n")
        first = start_line or 1
        first = first if first > 0 else max(1, len(lines) + first + 1)
        last = min(end_line, len(lines)) if end_line > 0 else len(lines)
        if first > last:
            message = f"{path} has lines 1 to {len(lines)}, and that range holds none of them."
            raise ToolError(ToolErrorCode.INVALID_PARAM, message)
        end, size = first, len(lines[first - 1])
        while end < last and (size := size + len(lines[end]) + 2) <= _PAGE:
            end += 1
        page = "\n".join(lines[first - 1 : end])
        if (first, end) != (1, len(lines)):
            onward = f". Next: start_line={end + 1}" if end < len(lines) else ""
            page += f"\n[Lines {first}-{end} of {len(lines)}{onward}]"
        return ToolResponse.success(page + decoded.notice)

    def list_files(self, path: str = "") -> ToolResponse:
        """List files. path: "." for the workspace, or a subfolder or glob."""
        ignored: list[str] = []
        found = list(islice(self._select(path, ignored), _MAX_ENTRIES + 1))
        shown = found[:_MAX_ENTRIES]
        implied = {entry.rstrip("/").rpartition("/")[0] + "/" for entry in shown}
        lines = sorted(set(shown) - implied)
        if len(found) > _MAX_ENTRIES:
            lines.append("[There are more. Give a folder or glob as path]")
        if all(line.endswith("/") for line in lines):
            lines = (lines or ["No files."]) + _left_out(ignored, _IGNORED)
        return ToolResponse.success("\n".join(lines))

    def search(self, pattern: str, path: str = "", encoding: str = "") -> ToolResponse:
        """Find lines in files by text or regex."""
        as_text(b"", path, encoding)  # a wrong name must fail here, or every file would be skipped
        deadline = time.monotonic() + _SEARCH_SECONDS
        matchers = _compile(pattern.replace("\xa0", " "))
        lines, footer, skipped = list[str](), [], []
        ignored, not_text = list[str](), []
        for entry in self._select(path, ignored, whole_folders=True):
            if time.monotonic() > deadline:
                footer.append(f"[Out of time at {entry}. Give a folder or glob as path]")
                break
            if entry.endswith("/"):
                continue
            real = os.path.join(self._workspace.root, entry)
            try:
                real = str(self._workspace.resolve(entry)) if os.path.islink(real) else real
                if os.path.getsize(real) > MAX_FILE_BYTES:
                    skipped.append(entry)
                    continue
                decoded = as_text(read_bytes(real, entry), entry, encoding)
            except ToolError as error:
                if (error.response.error_info or {})["code"] != ToolErrorCode.PERMISSION_DENIED:
                    not_text.append(entry)
                continue
            except OSError:
                skipped.append(entry)
                continue
            lines += (found := _matches(matchers, decoded.text, entry))
            if found and decoded.notice:
                footer.append(f"[Encoding of {entry}: {decoded.encoding}]")
            if len(lines) > _MAX_MATCHES:
                footer.append("[There are more. Narrow the pattern or path]")
                break
        footer += _left_out(skipped, "too large or unreadable, so not searched")
        if not lines:
            footer += _left_out(not_text, "not text, so not searched")
            footer += _left_out(ignored, _IGNORED)
        return ToolResponse.success("\n".join((lines[:_MAX_MATCHES] or ["No matches."]) + footer))

    def _select(self, path: str, ignored: list[str], whole_folders: bool = False) -> Iterator[str]:
        """The entries that a file, a folder or a glob stands for. Fills `ignored` as it goes."""
        workspace = self._workspace
        if not globs.SPECIAL.search(path) or os.path.exists(real := workspace.resolve(path)):
            real = workspace.find(path)
            yield from (
                workspace.walk(real, ignored) if real.is_dir() else [workspace.relative(real)]
            )
            return
        # Braces are expanded after the path is resolved, so they cannot leave what a rule allowed.
        folder = next(parent for parent in real.parents if os.path.isdir(parent))
        start = "" if folder == workspace.root else f"{workspace.relative(folder)}/"
        if os.path.isabs(path) or path.startswith(("./", ".\\")):
            start = f"/{start}"
        wanted = globs.compile_glob(start, real.relative_to(folder).as_posix())
        matched, passed_over = set[str](), list[str]()
        for entry in workspace.walk(folder, passed_over):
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


def _left_out(entries: list[str], why: str) -> list[str]:
    return [f"[{len(entries)} {why}: {', '.join(entries[:5])}]"] if entries else []


def _compile(pattern: str) -> list[Any]:
    """The pattern as a regular expression and as plain text, since models send either."""
    import regex

    # Compiling has no time limit, and unrolls counted repeats. Recursion has no memory limit.
    start = pattern[:_MAX_PATTERN]
    forms = start, re.sub(r"\s|#.*", "", start), re.sub(r"\s|(?<=[{\d\s])#.*", "", start)  # (?x)
    repeats = max(math.prod(int(n) or 1 for n in re.findall(r"\{(\d+)", form)) for form in forms)
    if not 0 < len(pattern) <= _MAX_PATTERN or repeats > _MAX_REPEATS or _RECURSION.search(start):
        message = (
            f"pattern must have 1 to {_MAX_PATTERN} characters, no recursion, and {{n}} counts "
            f"that multiply to at most {_MAX_REPEATS}."
        )
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    flags = regex.MULTILINE | regex.IGNORECASE
    literal = regex.escape(pattern, literal_spaces=True)
    try:
        return [regex.compile(form, flags) for form in dict.fromkeys((pattern, literal))]
    except (regex.error, RecursionError):
        return [regex.compile(literal, flags)]


def _matches(matchers: list[Any], text: str, entry: str) -> list[str]:
    found: dict[int, str] = {}
    text = text.replace("\xa0", " ")  # nobody can see the difference, or type it
    deadline = time.monotonic() + _SECONDS_PER_FILE + len(text) / 4e6
    for matcher in matchers:
        position, number, count = 0, 1, 0
        while position < len(text) and count <= _MAX_MATCHES:
            try:
                match = matcher.search(
                    text, position, timeout=max(deadline - time.monotonic(), 1e-3)
                )
            except (TimeoutError, MemoryError):
                message = f"The pattern takes too long on {entry}."
                advice = "Use plain text, or a pattern without nested repeats."
                raise ToolError(ToolErrorCode.TIMEOUT, message, suggestion=advice) from None
            if match is None or (start := text.rfind("\n", 0, match.start()) + 1) == len(text):
                break
            end = text.find("\n", match.start())
            end = len(text) if end < 0 else end
            number += text.count("\n", position, start)
            left = start if end - start <= _MAX_LINE else max(start, match.start() - _MAX_LINE // 4)
            right = min(end, left + _MAX_LINE)
            excerpt = "..." * (left > start) + text[left:right].strip() + "..." * (right < end)
            found[number] = f"{entry}:{number}: {excerpt}"
            position, number, count = end + 1, number + 1, count + 1
    return [found[number] for number in sorted(found)]


class _FileTool(FunctionTool[..., Any]):
    """A file tool whose `path` is normalized before permission rules match it."""

    zone = "files"

    def __init__(self, workspace: Workspace, func: Callable[..., Any], **settings: Any) -> None:
        super().__init__(func, **settings)
        self._workspace = workspace

    def meaning_of(self, arguments: dict[str, Any]) -> Any:
        meaning = super().meaning_of(arguments)
        if meaning.get("encoding") == "":  # stored logs identify a call by a hash that lacks it
            del meaning["encoding"]
        with contextlib.suppress(ToolError):  # the call itself will refuse
            meaning["path"] = self._workspace.relative(self._workspace.resolve(meaning["path"]))
        return meaning

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        values = self._prepare(arguments)
        context.note(self._target_key(values), str(self._workspace.resolve(values.get("path", ""))))
        return ""

    def _check_target(self, values: dict[str, Any], context: ToolContext) -> None:
        """Refuse an approved call whose path no longer leads where it did in the preview."""
        if shown := context.noted(key := self._target_key(values)):
            context.note(key, None)  # an approval is for one call
            if shown != str(self._workspace.resolve(path := values.get("path", ""))):
                raise _leads_elsewhere(path)

    def _target_key(self, values: dict[str, Any]) -> str:
        call = json.dumps([self.name, {k: v for k, v in values.items() if v}], sort_keys=True)
        return f"target:{_version(call.encode())}"


class _Reader(_FileTool):
    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        self._check_target(values, context)
        return await super().run_in_context(values, context)


def _leads_elsewhere(path: str) -> ToolError:
    message = f"{path} now leads to another place than the one that was shown. Nothing was done."
    advice = "Look at where it leads now, and call again only if that is what the user wants."
    return ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)


def _remember(context: ToolContext, real: Path, raw: bytes | None) -> None:
    """Note the version of a file that the model, or a person asked to approve, has seen."""
    context.note(f"file:{real}", _version(raw))


class _Writer(_FileTool):
    risk = "write"

    def __init__(self, workspace: Workspace, func: Callable[..., Any], example: ToolExample):
        super().__init__(workspace, func, examples=[example], reconcile=self._reconcile)

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        real, before = self._read(values := self._prepare(arguments), context)
        after, decoded = _apply(before, values)
        _remember(context, real, before)
        super().preview_call(arguments, context)
        return diff(self._workspace.relative(real), before, after, decoded.encoding)

    async def change(self, context: ToolContext, **values: str) -> ToolResponse:
        return await in_thread(self._write, values, context)

    def _write(self, values: dict[str, str], context: ToolContext) -> ToolResponse:
        key = context.idempotency_key if context.session else ""  # only a session can rewind
        if key:
            snapshots.begin(key)
        self._check_target(values, context)
        real, before = self._read(values, context)
        after, decoded = _apply(before, values)
        if before != after and key:
            snapshots.write(key, real, before, after)
        elif before != after:
            replace_file(real, after)
        return self._report(context, real, before, after, decoded)

    def _read(self, values: dict[str, str], context: ToolContext) -> tuple[Path, bytes | None]:
        """Return the file's location and bytes (None for a new file), if it may be written."""
        path = values["path"]
        real = self._workspace.writable(path)
        if "old" in values:
            self._workspace.find(path)
        if not os.path.lexists(real):
            if path.endswith("/") or any(os.path.isfile(folder) for folder in real.parents):
                message = f"{path} names a folder, or lies under a file."
                raise ToolError(ToolErrorCode.INVALID_PARAM, message)
            return real, None
        before = read_bytes(real, path)
        if not os.access(real, os.W_OK):
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, f"{path} is marked read-only.")
        # A path that was seen as a file of its own may have become a link to an unseen file.
        written = os.path.normpath(self._workspace.root / path)
        if context.noted(f"file:{written}") and not context.noted(f"file:{real}"):
            raise _leads_elsewhere(path)
        if context.noted(f"file:{real}") not in (None, _version(before)):
            message = f"{path} has changed since it was last read. Nothing was written."
            advice = "Call read_file on it, then try again."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        return real, before

    def _reconcile(self, context: ToolContext, **values: str) -> ToolResponse | None:
        real = self._workspace.writable(values["path"])
        changes = [c for c in snapshots.changes_of(context.idempotency_key) or () if c.path == real]
        now = read_bytes(real, values["path"]) if real.exists() else None
        if not changes or changes[-1].before.content == ("" if now is None else name_of(now)):
            return None
        before = changes[-1].before.read()
        after, decoded = _apply(before, values)
        if now != after:
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, "Something else has changed the file.")
        self._check_target(values, context)
        return self._report(context, real, before, after, decoded)

    def _report(
        self, context: ToolContext, real: Path, before: bytes | None, after: bytes, decoded: Decoded
    ) -> ToolResponse:
        path = self._workspace.relative(real)
        _remember(context, real, after)
        if before == after:
            return ToolResponse.success(f"{path} already has that text.")
        whole = diff(path, before, after, decoded.encoding)
        context.note("diff", whole[:_MAX_LOGGED_DIFF] + "[Cut]" * (len(whole) > _MAX_LOGGED_DIFF))
        verb = "Created" if before is None else "Changed"
        return ToolResponse.success(f"{verb} {path}.{decoded.notice}")


def _writers(workspace: Workspace) -> list[_FileTool]:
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

    write, edit = _Writer(workspace, write_file, _WRITE), _Writer(workspace, edit_file, _EDIT)
    return [write, edit]


def _apply(before: bytes | None, values: dict[str, str]) -> tuple[bytes, Decoded]:
    """Return the file's bytes after this call, and how its old bytes were decoded."""
    decoded = as_text(before or b"", values["path"], values.get("encoding", ""))
    new = values["new"] if "old" in values else values["content"]
    check_lines(decoded.text, values["path"])
    check_lines(new, "The new text")
    after = edited(before or b"", decoded.encoding, values.get("old"), new)
    if len(after) > MAX_FILE_BYTES:
        message = f"The file would be over the limit of {MAX_FILE_BYTES // 2**20} MiB."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    return after, decoded


def _version(raw: bytes | None) -> str:
    return "absent" if raw is None else name_of(raw)[:16]
