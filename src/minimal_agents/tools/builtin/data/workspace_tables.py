"""SQL on a workspace's CSV files and workbooks, and saving a query's whole result to a file.

A file can be queried only after `read_file` has read it in the same session. So the rules and
questions that guard reading a file also guard its tables, although a query has no `path`.
"""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ....contracts.errors import ConfigError
from ....contracts.scripts import for_script
from ....contracts.text import as_text as as_json
from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ...base import Tool
from ...function import FunctionTool
from ..files.disk import as_text, hidden_error
from ..files.documents import kind_of
from ..files.file_tool import version_of
from ..files.workspace import Workspace
from ..files.writing import Outcome, Writer
from .cells import UNFIT
from .database import IMPORT_SECONDS, Database, listing_of, quoted_name, remarks_of
from .table_cache import Imported, Source, as_name, imported
from .table_import import DOUBTFUL

_SECONDS = 60.0
_MAX_LISTING = 6_000  # characters
_PURPOSE = (
    "Run one SQLite SELECT on the workspace's CSV files and workbooks, which it can join. Call "
    "read_file on each file first: that lists its tables. Use this to count and add, and heed "
    "the notes there and in file_notes. It returns up to 100 rows."
)


def holds_tables(real: Path) -> bool:
    named = real.suffix.lower() in (".csv", ".tsv", ".tab") or kind_of(real) == "workbook"
    return named and real.is_file()


class WorkspaceTables:
    """Makes `query_database` and `save_query`, over `databases` and the files that were read."""

    def __init__(self, workspace: Workspace, databases: Sequence[str | Path], reader: Tool) -> None:
        self._workspace, self._reader = workspace, reader
        self._database = Database(databases)
        # Calls that run side by side do not see each other's notes, so names are also held here.
        self._claimed: dict[tuple[str, str], str] = {}

        def query_database(sql: str, context: ToolContext) -> dict[str, Any]:
            found = self.query(sql, context)
            _mark_as_sent(context, found.get("file_notes", []))
            return found

        async def save_query(path: str, sql: str, context: ToolContext) -> ToolResponse:
            """Save all rows of a query, written as for query_database, to a .xlsx or .csv file.

            Prefer .xlsx for people: Excel changes codes and leading zeros in a CSV file.
            """
            return await save.change(context, path=path, sql=sql)

        self.querying = FunctionTool(
            query_database, self._describe, risk="read", zone="data", timeout=IMPORT_SECONDS
        )
        save = _Saver(workspace, save_query, timeout=IMPORT_SECONDS)
        save.tables = self
        self.tools: list[Tool] = [self.querying, save]

    def _describe(self) -> str:
        given = self._database.tables()
        return (
            f"{_PURPOSE} These tables are always there: {listing_of(given)}" if given else _PURPOSE
        )

    def open(self, context: ToolContext, real: Path, encoding: str, listed: bool = True) -> str:
        """Let this session query a file. If `listed`, return its tables and notes for the model."""
        path = self._workspace.relative(real)
        named = f"{real.parent.name}/{real.name}" if os.path.isabs(path) else path
        base = as_name(re.sub(r"(?i)\.(csv|xlsx)$", "", named)) or "data"
        base = f"t_{base}" if base[0].isdigit() else base  # or a query would have to quote it
        for number in count(1):
            name = f"{base}_{number}" if number > 1 else base
            try:
                tables = self._import([(path, name, encoding)]).tables
            except ConfigError as error:
                return f"[{error}]".replace(str(real), path)
            if all(self._claim(context, table.name.lower(), path) for table in tables):
                break
        lines = ["[Tables for query_database]"]
        for table in tables:
            context.note(f"table:{table.name.lower()}", [path, name, encoding])
            columns = ", ".join(f"{quoted_name(c)} {kind}" for c, kind in table.kinds.items())
            lines.append(f"{quoted_name(table.name)}({columns}), {table.rows:,} rows")
        if not listed:
            return ""
        notes = [remark for table in tables for remark in remarks_of(table).values()]
        listing = "\n".join([*lines, *notes])
        if len(listing) > _MAX_LISTING:
            names = ", ".join(quoted_name(table.name) for table in tables)
            listing = f"{listing[:_MAX_LISTING]}... All tables: {names[:_MAX_LISTING]}"
        _log_notes(context, notes)
        _mark_as_sent(context, [note for note in notes if note in listing])
        return f"{listing}\n[The file's text]"

    def _claim(self, context: ToolContext, table: str, path: str) -> bool:
        if quoted_name(table) in map(str.lower, self._database.tables()):
            return False
        owner, *_ = context.noted(f"table:{table}") or [path]
        return self._claimed.setdefault((context.session, table), owner) == path

    def _import(self, opened: Sequence[tuple[str, str, str]]) -> Imported:
        found = imported([Source(self._workspace.root / path, *rest) for path, *rest in opened])
        if any(table.holds_key for table in found.tables):
            raise hidden_error(" or ".join(path for path, *_ in opened))
        return found

    def query(self, sql: str, context: ToolContext, suffix: str = "") -> dict[str, Any]:
        words = dict.fromkeys(re.findall(r"\w+", sql.lower()))
        noted = (context.noted(f"table:{word}") for word in words)
        opened = list(dict.fromkeys(tuple(entry) for entry in noted if entry))
        for path, *_ in opened:
            self._check_reach(path, context)
        groups = [[one] for one in opened] if len(opened) <= self._database.room else [opened]
        try:
            found = self._database.query(sql, _SECONDS, [*map(self._import, groups)], suffix)
        except ConfigError as error:
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, str(error)) from None
        except ToolError as error:
            if not str(error).startswith("no such table"):
                raise
            message = f"{error}. {self._advice(context)}"  # a script sees no suggestion
            raise ToolError(ToolErrorCode.INVALID_PARAM, message) from None
        _log_notes(context, found.get("file_notes", []))
        if notes := _notes_to_send(context, found.pop("file_notes", []), found["rows"]):
            found = {"file_notes": notes, **found}
        lists_tables = words.keys() & {"sqlite_master", "sqlite_schema", "table_list"}
        return {"other_tables": self._advice(context), **found} if lists_tables else found

    def _advice(self, context: ToolContext) -> str:
        own = (table for session, table in list(self._claimed) if session == context.session)
        names = ", ".join([*map(quoted_name, own), *self._database.tables()])[:1_500]
        advice = "Call read_file on a CSV file or workbook first. That lists its tables."
        return f"{advice} So far there are: {names}" if names else advice

    def _check_reach(self, path: str, context: ToolContext) -> None:
        """Since the file was read, it may have been hidden, denied or swapped for a link."""
        real = self._workspace.find(path)
        if real != self._workspace.root / path or not real.is_file():
            message, advice = (
                f"{path} is no longer the file that was read.",
                "Call read_file on it.",
            )
            raise ToolError(ToolErrorCode.EXECUTION_ERROR, message, suggestion=advice)
        if "deny" in _actions(context, self._reader, {"path": path}):
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, f"A rule denies reading {path}.")


def _key_of(note: str) -> str:
    return f"sent:{version_of(note.encode())}"


def _log_notes(context: ToolContext, notes: list[str]) -> None:
    """Log the new notes for the person, who does not read a tool's whole result."""
    if new := [note for note in notes if not context.noted(_key_of(note))]:
        context.note("file_notes", new)


def _mark_as_sent(context: ToolContext, notes: list[str]) -> None:
    for note in () if for_script.get() else notes:  # a script may not print them
        context.note(_key_of(note), True)


def _notes_to_send(context: ToolContext, notes: list[str], rows: list[Any]) -> list[str]:
    """The notes that are new, that warn of a wrong sum, or that may explain an empty result."""
    if for_script.get() or not any(map(any, rows)):
        return notes
    return [n for n in notes if UNFIT in n or DOUBTFUL in n or not context.noted(_key_of(n))]


def _actions(context: ToolContext, tool: Tool, arguments: dict[str, Any]) -> set[str]:
    """What the run's rules would say to another call. Outside a run there are no rules."""
    agents = getattr(getattr(context, "scope", None), "agents", ())
    meaning = arguments | tool.meaning_of(arguments)
    return {agent.spec.policy.judge(tool, meaning).action for agent in agents}


class _Saver(Writer):
    """Rules about `write_file` bind it, and so do those that guard `query_database`."""

    also_called = ("write_file",)
    tables: WorkspaceTables

    def _write(self, values: dict[str, Any], context: ToolContext) -> ToolResponse:
        asks = "ask" in _actions(context, self.tables.querying, {"sql": values["sql"]})
        if asks and not context.noted(self._target_key(values)):  # nobody has seen a preview
            message = "A rule asks before this query, and nobody was asked about saving it."
            advice = "Tell the user to add the rule ask save_query, or use query_database."
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, message, suggestion=advice)
        return super()._write(values, context)

    def _apply(self, before: bytes | None, values: dict[str, Any], context: ToolContext) -> Outcome:
        real = self._workspace.writable(values["path"])
        path, suffix = self._workspace.relative(real), real.suffix.lower()
        if suffix not in (".csv", ".xlsx"):
            raise ToolError(ToolErrorCode.INVALID_PARAM, "path must end in .xlsx or .csv.")
        if "deny" in _actions(context, self.tables.querying, {"sql": values["sql"]}):
            raise ToolError(ToolErrorCode.PERMISSION_DENIED, "A rule denies this query.")
        if before and suffix == ".csv":
            as_text(before, path)  # refuses a file that write_file would not replace
        elif before and not context.noted(f"saved:{version_of(before)}"):
            message = f"{path} exists, and its sheets and formats would be lost. Nothing changed."
            raise ToolError(ToolErrorCode.INVALID_PARAM, message, suggestion="Choose a new name.")
        found = self.tables.query(values["sql"], context, suffix)
        context.note(f"saved:{version_of(found['file'])}", True)
        size = f"{found['row_count']:,} rows and a header"
        start = [found["columns"], *found["rows"]]
        shown = "\n".join(" | ".join("" if c is None else str(c) for c in row) for row in start)
        more = "\n..." * (found["row_count"] > len(found["rows"]))
        summary = f"{'Create' if before is None else 'Replace all of'} {path} with {size}:\n"
        notes = [found["warning"], *found.get("file_notes", ())]
        notice = "\n".join(
            [f" It has {size}, and starts: {as_json(start[:4])}", *filter(None, notes)]
        )
        return Outcome(found["file"], notice=notice, summary=f"{summary}{shown}{more}\n")
