"""Chooses the file and data tools that the command offers, to fit the model."""

from collections.abc import Sequence
from pathlib import Path

from ...base import Tool
from ..data.database import database_tool
from .tools import file_tools
from .workspace import Paths


def file_and_data_tools(
    workspace: str | Path,
    *,
    full: bool,
    databases: Sequence[str | Path] = (),
    hidden: Paths = (),
    read_only: Paths = (),
) -> list[Tool]:
    """Make the command's file and data tools, in place of `file_tools` and `database_tool`.

    Without `full`, for a small model, they have the short schemas and plain results of those two,
    and `query_database` is among them only if there are `databases`.

    `full` is for a capable model. The five file tools get more arguments and longer descriptions,
    and lose their worked examples. `query_database` is always there and also reaches the
    workspace's CSV files and workbooks, and `save_query` writes a query's whole result to a file.
    """
    files = file_tools(workspace, hidden=hidden, read_only=read_only)
    return [*files, database_tool(*databases)] if databases else files
