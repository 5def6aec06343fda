"""Chooses the file and data tools that the command offers, to fit the model."""

from collections.abc import Sequence
from pathlib import Path

from ....contracts.scripts import for_script
from ....contracts.text import as_text as as_json
from ....contracts.tools import ToolContext, ToolError, ToolErrorCode, ToolResponse
from ....decoding import Decoded
from ...base import Tool
from ..data.database import IMPORT_SECONDS, database_tool
from ..data.workspace_tables import WorkspaceTables, holds_tables
from . import documents
from .disk import as_text, first_lines
from .file_tool import Reader
from .tools import Files, page_of, short_tools
from .workspace import Paths, Workspace
from .writing import Writer

_PAGE = 40_000  # characters
_MAX_CONTEXT = 20  # lines
_LARGE_TABLE = 2**20  # bytes
_TABLE_PREVIEW = 3_000  # characters of a file whose rows can be queried


def file_and_data_tools(
    workspace: str | Path,
    *,
    full: bool,
    databases: Sequence[str | Path] = (),
    hidden: Paths = (),
    read_only: Paths = (),
    extra: Paths = (),
) -> list[Tool]:
    """Make the command's file and data tools, in place of `file_tools` and `database_tool`.

    Without `full`, for a small model, they have the short schemas and plain results of those two,
    and `query_database` is among them only if there are `databases`.

    With or without it, `read_file` reads PDFs, Word documents and workbooks as text.
    `extra` names more folders that the tools may use.

    `full` is for a capable model. The five file tools get more arguments and longer descriptions,
    and lose their worked examples. `query_database` is always there and also reaches the
    workspace's CSV files and workbooks, and `save_query` writes a query's whole result to a file.
    """
    files = Files(Workspace(workspace, hidden, read_only, extra), thorough=True)
    if full:
        return _full_tools(files, databases)
    return [*short_tools(files), *([database_tool(*databases)] if databases else ())]


def _full_tools(files: Files, databases: Sequence[str | Path]) -> list[Tool]:
    place = files.workspace

    def read_file(
        context: ToolContext,
        path: str,
        start_line: int = 1,
        end_line: int = -1,
        encoding: str = "",
        page_picture: int = 0,
    ) -> object:
        """Read a text file, PDF, Word document, workbook or picture in the workspace.

        Text comes in pages. Each line starts with its number and |, which are not in the file.
        Reading a CSV file or workbook also makes its tables available to query_database.

        Args:
            start_line: A negative number counts from the end.
            encoding: Only if the guess was wrong, such as gb18030.
            page_picture: The number of a PDF's page to see as a picture, for a scan or a chart.
        """
        real = place.find(path)
        kind = "" if encoding or real.is_dir() else documents.kind_of(real)
        if kind == "picture" or (kind == "pdf" and page_picture):
            try:
                return documents.picture_of(real, page_picture if kind == "pdf" else 0)
            except ValueError as error:
                raise documents.unreadable(path, error) from None
        whole = (start_line, end_line) == (1, -1)
        if whole and holds_tables(real) and not kind and real.stat().st_size > _LARGE_TABLE:
            if for_script.get():  # its tables can be queried, even if its text is too large
                tables.open(context, real, encoding, listed=False)
                return files.text_of(context, real, path, encoding).text
            start = as_text(first_lines(real, 2**16), path, encoding)
            shown = start.text[:_TABLE_PREVIEW].rpartition("\n")[0]
            context.note(f"file:{real}", None)  # an older version must not block the next write
            listing = tables.open(context, real, encoding)
            return f"{listing}\n{shown}\n[This is the start of a large file]"
        decoded = files.text_of(context, real, path, encoding)
        listing, size = "", _PAGE
        if holds_tables(real):
            listing = tables.open(context, real, encoding, listed=whole and not for_script.get())
            if whole and len(decoded.text) > 3 * _TABLE_PREVIEW:
                size = _TABLE_PREVIEW
        return _numbered(context, decoded, path, start_line, end_line, size, listing)

    def list_files(path: str = "") -> ToolResponse:
        """List the files under a folder, or those that match a glob, shallowest first.

        Args:
            path: A folder, or a glob such as *.py or src/**/test_*.{js,ts}. By default, all.
        """
        return files.list_files(path)

    def search(
        pattern: str, path: str = "", encoding: str = "", context_lines: int = 0
    ) -> ToolResponse:
        """Find the lines that match a regular expression or plain text, ignoring case.

        Args:
            path: A file, a folder or a glob such as *.py. By default, the whole workspace.
            context_lines: How many lines to show before and after each match.
        """
        if not 0 <= context_lines <= _MAX_CONTEXT:
            message = f"context_lines must be from 0 to {_MAX_CONTEXT}."
            raise ToolError(ToolErrorCode.INVALID_PARAM, message)
        return files.find(pattern, path, encoding, context_lines)

    async def write_file(
        path: str, content: str, context: ToolContext, encoding: str = ""
    ) -> ToolResponse:
        """Create a text file and its folders, or replace all of it. For a part, use edit_file."""
        return await write.change(context, path=path, content=content, encoding=encoding)

    async def edit_file(
        path: str,
        old: str,
        new: str,
        context: ToolContext,
        encoding: str = "",
        replace_all: bool = False,
    ) -> ToolResponse:
        """Replace the text old with new in a file. The file keeps its encoding and line ends.

        Args:
            old: Exactly as in the file, without read_file's line numbers. It must occur once.
            replace_all: Replace old wherever it occurs.
        """
        return await edit.change(
            context, path=path, old=old, new=new, encoding=encoding, replace_all=replace_all
        )

    read = Reader(place, read_file, max_output=_PAGE + 500, timeout=IMPORT_SECONDS)
    write, edit = Writer(place, write_file), Writer(place, edit_file)
    tables = WorkspaceTables(place, databases, read)
    searching = Reader(place, search, max_output=_PAGE // 2)
    return [read, Reader(place, list_files), searching, write, edit, *tables.tools]


def _numbered(
    context: ToolContext, decoded: Decoded, path: str, start: int, end: int, size: int, above: str
) -> str:
    """A page that reaches the model whole, since one that was cut would lose its middle."""
    fits_window = getattr(context, "fits", bool)
    above = above and f"{above}\n"

    def fits(page: str) -> bool:
        return len(escaped := as_json([above + page])) <= _PAGE and fits_window(escaped)

    return above + page_of(decoded, path, start, end, size, numbered=True, fits=fits)
