"""What every file tool shares: the path that rules see, and what an approval covers."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....contracts.tools import ToolContext, ToolError, ToolErrorCode
from ...function import FunctionTool
from .snapshots import name_of
from .workspace import Workspace


class FileTool(FunctionTool[..., Any]):
    """A file tool whose `path` is normalized before permission rules match it."""

    zone = "files"

    def __init__(self, workspace: Workspace, func: Callable[..., Any], **settings: Any) -> None:
        super().__init__(func, **settings)
        self._workspace = workspace

    def meaning_of(self, arguments: dict[str, Any]) -> Any:
        meaning = super().meaning_of(arguments)
        for name in ("encoding", "replace_all"):
            if not meaning.get(name):  # stored logs identify a call by a hash that lacks it
                meaning.pop(name, None)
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
                raise leads_elsewhere(path)

    def _target_key(self, values: dict[str, Any]) -> str:
        call = json.dumps([self.name, {k: v for k, v in values.items() if v}], sort_keys=True)
        return f"target:{version_of(call.encode())}"


class Reader(FileTool):
    """A file tool that changes nothing."""

    risk = "read"

    async def run_in_context(self, values: dict[str, Any], context: ToolContext) -> Any:
        self._check_target(values, context)
        return await super().run_in_context(values, context)


def leads_elsewhere(path: str) -> ToolError:
    message = f"{path} now leads to another place than the one that was shown. Nothing was done."
    advice = "Look at where it leads now, and call again only if that is what the user wants."
    return ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)


def remember(context: ToolContext, real: Path, raw: bytes | None) -> None:
    """Note the version of a file that the model, or a person asked to approve, has seen."""
    context.note(f"file:{real}", version_of(raw))


def version_of(raw: bytes | None) -> str:
    return "absent" if raw is None else name_of(raw)[:16]
