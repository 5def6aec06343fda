"""The tools that change a file: each shows a preview, can be rewound, and survives a crash."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ....threads import in_thread
from . import snapshots
from .disk import (
    MAX_FILE_BYTES,
    as_text,
    check_lines,
    diff,
    edited,
    occurrences,
    read_bytes,
    replace_file,
)
from .file_tool import FileTool, leads_elsewhere, remember, version_of
from .snapshots import name_of
from .workspace import Workspace

_MAX_LOGGED_DIFF = 20_000


class Outcome(NamedTuple):
    """What a call makes of a file."""

    raw: bytes
    encoding: str = ""
    notice: str = ""  # follows "Changed the file."
    summary: str = ""  # shown in place of a diff


class Writer(FileTool):
    """A tool that changes one file. Its function passes its arguments to `change`."""

    risk = "write"

    def __init__(self, workspace: Workspace, func: Callable[..., Any], **settings: Any) -> None:
        super().__init__(workspace, func, reconcile=self._reconcile, **settings)

    def preview_call(self, arguments: dict[str, Any], context: ToolContext) -> str:
        real, before = self._read(values := self._prepare(arguments), context)
        outcome = self._apply(before, values, context)
        remember(context, real, before)
        super().preview_call(arguments, context)
        return self._shown(real, before, outcome)

    def unread_file(self, values: dict[str, Any], context: ToolContext) -> str:
        """Return the path if the call would change a file that nobody in the session has seen."""
        with contextlib.suppress(ToolError):  # the call itself will refuse
            real = self._workspace.writable(values["path"])
            if os.path.isfile(real) and not context.noted(f"file:{real}"):
                return str(values["path"])
        return ""

    async def change(self, context: ToolContext, **values: Any) -> ToolResponse:
        return await in_thread(self._write, values, context)

    def _apply(self, before: bytes | None, values: dict[str, Any], context: ToolContext) -> Outcome:
        decoded = as_text(before or b"", values["path"], values.get("encoding", ""))
        new = values["new"] if "old" in values else values["content"]
        check_lines(decoded.text, values["path"])
        check_lines(new, "The new text")
        every = self._with_defaults(values).get("replace_all")
        after = edited(before or b"", decoded.encoding, values.get("old"), new, every)
        if len(after) > MAX_FILE_BYTES:
            message = f"The file would be over the limit of {MAX_FILE_BYTES // 2**20} MiB."
            raise ToolError(ToolErrorCode.INVALID_PARAM, message)
        count = f" Places replaced: {occurrences(decoded.text, values['old'])}." if every else ""
        return Outcome(after, decoded.encoding, count + decoded.notice)

    def _shown(self, real: Path, before: bytes | None, outcome: Outcome) -> str:
        path = self._workspace.relative(real)
        return outcome.summary or diff(path, before, outcome.raw, outcome.encoding)

    def _write(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        key = context.idempotency_key if context.session else ""  # only a session can rewind
        if key:
            snapshots.begin(key)
        self._check_target(values, context)
        real, before = self._read(values, context)
        outcome = self._apply(before, values, context)
        if before != outcome.raw and key:
            snapshots.write(key, real, before, outcome.raw)
        elif before != outcome.raw:
            replace_file(real, outcome.raw)
        return self._report(context, real, before, outcome)

    def _read(self, values: dict[str, Any], context: ToolContext) -> tuple[Path, bytes | None]:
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
            raise leads_elsewhere(path)
        if context.noted(f"file:{real}") not in (None, version_of(before)):
            message = f"{path} has changed since it was last read. Nothing was written."
            advice = "Call read_file on it, then try again."
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        return real, before

    def _reconcile(self, context: ToolContext, **values: Any) -> ToolResponse | None:
        real = self._workspace.writable(values["path"])
        changes = [c for c in snapshots.changes_of(context.idempotency_key) or () if c.path == real]
        now = read_bytes(real, values["path"]) if real.exists() else None
        if not changes or changes[-1].before.content == ("" if now is None else name_of(now)):
            return None
        before = changes[-1].before.read()
        outcome = self._apply(before, values, context)
        if now != outcome.raw:
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, "Something else has changed the file.")
        self._check_target(values, context)
        return self._report(context, real, before, outcome)

    def _report(
        self, context: ToolContext, real: Path, before: bytes | None, outcome: Outcome
    ) -> ToolResponse:
        path = self._workspace.relative(real)
        remember(context, real, outcome.raw)
        if before == outcome.raw:
            return ToolResponse.success(f"{path} already has that text.")
        whole = self._shown(real, before, outcome)
        context.note("diff", whole[:_MAX_LOGGED_DIFF] + "[Cut]" * (len(whole) > _MAX_LOGGED_DIFF))
        verb = "Created" if before is None else "Changed"
        return ToolResponse.success(f"{verb} {path}.{outcome.notice}")
