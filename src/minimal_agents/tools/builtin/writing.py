"""The tools that change a workspace's files."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolExample, ToolResponse
from ...threads import in_thread
from ..function import FunctionTool
from .blobs import name_of
from .disk import MAX_FILE_BYTES, as_text, read_bytes, replace_file
from .edits import diff, edited
from .snapshots import Snapshots, changes_of
from .workspace import Workspace

_MAX_LOGGED_DIFF = 20_000
# Neither follows a read, or a small model would take to writing whenever it has read.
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


class FileTool(FunctionTool[..., Any]):
    """Rules see its `path` in one spelling, however the model wrote it."""

    zone = "files"

    def __init__(self, workspace: Workspace, func: Callable[..., Any], **settings: Any) -> None:
        super().__init__(func, **settings)
        self._workspace = workspace

    def meaning_of(self, arguments: dict[str, Any]) -> Any:
        meaning = super().meaning_of(arguments)
        with contextlib.suppress(ToolError):  # the call itself will refuse
            meaning["path"] = self._workspace.relative(self._workspace.resolve(meaning["path"]))
        return meaning


def remember(context: ToolContext, real: Path, raw: bytes | None) -> None:
    """Note the version of a file that the model, or a person asked to approve, has seen."""
    context.note(f"file:{real}", _version(raw))


class _Writer(FileTool):
    risk = "write"

    def __init__(self, workspace: Workspace, func: Callable[..., Any], example: ToolExample):
        super().__init__(workspace, func, examples=[example], reconcile=self._happened)

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        real, before, after = self._plan(self._prepare(arguments), context)
        remember(context, real, before)
        return diff(self._workspace.relative(real), before, after)

    async def change(self, context: ToolContext, **values: str) -> ToolResponse:
        key = context.idempotency_key if context.session else ""  # only a session can rewind
        async with Snapshots(self._workspace).around(key, [values["path"]]):
            return await in_thread(self._write, values, context)

    def _write(self, values: dict[str, str], context: ToolContext) -> ToolResponse:
        real, before, after = self._plan(values, context)
        if before != after:
            replace_file(real, after)
        return self._report(context, real, before, after)

    def _plan(
        self, values: dict[str, str], context: ToolContext
    ) -> tuple[Path, bytes | None, bytes]:
        path = values["path"]
        real = self._workspace.writable(path)
        if "old" in values:
            self._workspace.find(path)
        if not os.path.lexists(real):
            if path.endswith("/") or any(os.path.isfile(folder) for folder in real.parents):
                message = f"{path} names a folder, or lies under a file."
                raise ToolError(ToolErrorCode.INVALID_PARAM, message)
            return real, None, _result(None, values)
        before = read_bytes(real, path)
        if not os.access(real, os.W_OK):
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, f"{path} is marked read-only.")
        if context.noted(f"file:{real}") not in (None, _version(before)):
            message = f"{path} has changed since it was last read. Nothing was written."
            advice = "Call read_file on it, then try again."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        return real, before, _result(before, values)

    def _happened(self, context: ToolContext, **values: str) -> ToolResponse | None:
        real = self._workspace.writable(values["path"])
        changes = [c for c in changes_of(context.idempotency_key) or () if c.path == real]
        if not changes:
            return None
        before, now = changes[0].before.read(), read_bytes(real, values["path"])
        if now != _result(before, values):
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, "Something else has changed the file.")
        return self._report(context, real, before, now)

    def _report(
        self, context: ToolContext, real: Path, before: bytes | None, after: bytes
    ) -> ToolResponse:
        path = self._workspace.relative(real)
        remember(context, real, after)
        if before == after:
            return ToolResponse.success(f"{path} already has that text.")
        whole = diff(path, before, after)
        context.note("diff", whole[:_MAX_LOGGED_DIFF] + "[Cut]" * (len(whole) > _MAX_LOGGED_DIFF))
        return ToolResponse.success(f"{'Created' if before is None else 'Changed'} {path}.")


def writers(workspace: Workspace) -> list[FileTool]:
    async def write_file(path: str, content: str, context: ToolContext) -> ToolResponse:
        """Create a file, or replace all of it."""
        return await write.change(context, path=path, content=content)

    async def edit_file(path: str, old: str, new: str, context: ToolContext) -> ToolResponse:
        """Replace the exact text old with new in a file."""
        return await edit.change(context, path=path, old=old, new=new)

    write, edit = (
        _Writer(workspace, write_file, _WRITE),
        _Writer(workspace, edit_file, _EDIT),
    )
    return [write, edit]


def _result(before: bytes | None, values: dict[str, str]) -> bytes:
    _, encoding = as_text(before or b"", values["path"])
    new = values["new"] if "old" in values else values["content"]
    after = edited(before or b"", encoding, values.get("old"), new)
    if len(after) > MAX_FILE_BYTES:
        message = f"The file would be over the limit of {MAX_FILE_BYTES // 2**20} MiB."
        raise ToolError(ToolErrorCode.INVALID_PARAM, message)
    return after


def _version(raw: bytes | None) -> str:
    return "absent" if raw is None else name_of(raw)[:16]
